"""Triton's launches. Only the runner's bookkeeping runs, since the layers steer by its results."""

import hashlib

import torch
from triton.runtime.interpreter import InterpretedFunction

from tests.step import memory
from tests.step.launches import Launch, describe, device, is_small, note, size_of, tensors_in, unseen

# Of the kernels that follow addresses, those whose results a kernel of ours reads.
_BLOCK_TABLES = ("apply_write_kernel", "gather_block_tables_kernel")
_SLOTS = "compute_slot_mappings_kernel"


def _holds_addresses(x):
    return x.itemsize == 8 and bool((x.view(torch.int64) > 1 << 40).any())


def _digest(x):
    if not torch.is_tensor(x):
        return x
    return x.shape, x.stride(), hashlib.sha1(x.contiguous().numpy()).digest()


def _keep_books(name, run, arguments):
    """The interpreter is slow, and most calls are the same whichever layers are ours."""
    tensors = tensors_in(arguments)
    if any(map(_holds_addresses, tensors)):
        if name in _BLOCK_TABLES or (name == _SLOTS and device.listener and device.is_decoding):
            run()
        return

    def changes():
        before = [x.clone() for x in tensors]
        run()
        return {index: x.clone() for index, x in enumerate(tensors) if not torch.equal(x, before[index])}

    key = name, {key: _digest(x.float() if _is_number(x) else x) for key, x in arguments.items()}
    for index, x in memory.once(key, changes).items():
        tensors[index].copy_(x)


def _is_number(x):
    return torch.is_tensor(x) and x.is_floating_point()


def install():
    run = InterpretedFunction.run

    @unseen
    def launch(kernel, *args, **kwargs):
        """A layer's kernel reads its numbers once. The runner's may read any part, so none is counted."""
        arguments = dict(enumerate(args)) | kwargs
        name, numbers = kernel.__name__.strip("_"), list(filter(_is_number, arguments.values()))
        if not device.in_model:
            if all(map(is_small, numbers)):
                _keep_books(name, lambda: run(kernel, *args, **kwargs), arguments)
            numbers = []
        is_ours = kernel.fn.__module__.startswith("vllm_ascend_k3.")
        note(Launch(f"triton.{name}", describe(numbers), sum(map(size_of, numbers)), is_ours=is_ours))

    InterpretedFunction.run = launch
