"""Refuses indexing that is cheap on a CPU, and copies a whole cache on a device.

CANN's operators, such as aclnnInplaceIndexFill and aclnnIndexSelect, first make a strided tensor contiguous,
and those that write then copy all of it back. A layer's pools are strided views of gigabytes. A number or a
slice as the index only makes a view, and is fine.
"""

import functools
import warnings

import torch

from tests.support.ascend.npu.graph import called_by_us

OPERATORS = (
    "_index_put_impl_ gather index.Tensor index_add_ index_copy_ index_fill_.int_Scalar index_select"
    " masked_fill_.Scalar masked_scatter_ masked_select scatter_.src scatter_.value scatter_add_ take"
)
# Between the first and the last byte. More than any slot or page of the tests' models, less than their pools.
MAX_SPAN = 1 << 20
_ATEN = torch.library.Library("aten", "IMPL")


def _span(x):
    return sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)) * x.itemsize


def _checked(name, kernel, keys, x, *args, **kwargs):
    if not x.is_contiguous() and _span(x) > MAX_SPAN and called_by_us():
        raise RuntimeError(f"{name} would copy all of a strided tensor of shape {list(x.shape)} on a device")
    return kernel.call_boxed(keys, x, *args, **kwargs)


def install():
    with warnings.catch_warnings(action="ignore"):  # Of replacing torch's own kernels.
        for name in OPERATORS.split():
            kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
            _ATEN.impl(name, functools.partial(_checked, name, kernel), "CPU", with_keyset=True)
