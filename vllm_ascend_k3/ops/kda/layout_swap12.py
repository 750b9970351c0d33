"""Token-major to head-major, and back."""

from torch import Tensor

from vllm_ascend_k3.ops import checks, dispatch
from vllm_ascend_k3.ops.library import has_values, operator


@operator(backends=("ascendc",))
def npu_kda_layout_swap12(
    x: Tensor, *, dependency: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """Turns a token-major tensor into a head-major one, or back.

    Args:
        x: bfloat16, float16 or float32 [B, T, H, ...] or [T, H, D].
        dependency: A float tensor in the result's shape. It is not read, and only orders this call after its
            producer in a compiled graph.
        out: A contiguous buffer for the result, in its shape and dtype. It may overlap no other argument.

    Returns:
        A contiguous copy of `x` with axes 1 and 2 swapped, or axes 0 and 1 if it has three.
    """
    checks.tensor("x", x, checks.FLOATS, x.device)
    if x.dim() < 3:
        raise checks.invalid("x", f"shape {list(x.shape)}", "three axes or more")
    axis = 0 if x.dim() == 3 else 1
    shape = x.transpose(axis, axis + 1).shape
    if dependency is not None:
        checks.tensor("dependency", dependency, checks.FLOATS, x.device, shape)

    out = checks.output(out, x, shape)
    if has_values(out):
        batch, rows, columns = x.shape[:3] if axis else (1, *x.shape[:2])
        operands = (x.reshape(batch, rows, columns, -1), out.view(batch, columns, rows, -1))
        dispatch.launch("kda_layout_swap12", x.device, None, *operands)
    return out
