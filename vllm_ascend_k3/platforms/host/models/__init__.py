"""Subclasses of vLLM's portable K3 models that call the cores in `layers`."""
