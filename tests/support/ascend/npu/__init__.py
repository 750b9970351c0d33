"""A mocked NPU. Its tensors lie on the CPU, where our AscendC operators run on the twin.

`device` is `torch.npu`. `libraries` stands in for torch_npu, fla_npu and CANN's Python packages, whose
operators raise until `libraries.define` gives them a definition in torch, as `operators` and `attention`
do. Triton kernels run in `interpreter`. `indexing` refuses what would copy a whole cache on a device.
"""


def install():
    """Called at the end of `import torch`."""
    from tests.support.ascend.environment import is_pinned
    from tests.support.ascend.npu import device, device_checks, indexing, interpreter, libraries, pinned

    if is_pinned():
        pinned.install()
    libraries.install()
    device.install()
    device_checks.install()
    indexing.install()
    interpreter.install()
