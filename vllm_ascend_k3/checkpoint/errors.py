class CheckpointError(ValueError):
    """A fault in a checkpoint. The message names the file or the tensor."""
