"""A KDA layer's decode step with its projections, from the layer's input to its output."""

import torch
from torch import Tensor

from vllm_ascend_k3.ops import checks, dispatch
from vllm_ascend_k3.ops.kda.decode import checked_step
from vllm_ascend_k3.ops.kda.operands import Projections
from vllm_ascend_k3.ops.library import has_values, operator
from vllm_ascend_k3.ops.mla.fractal_nz import matrix_shape


@operator(backends=("ascendc",), mutates=("conv_pool", "state_pool"))
def npu_kda_sublayer(
    x: Tensor,
    qkv_weight: Tensor,
    g_weight: Tensor,
    f_a_weight: Tensor,
    f_b_weight: Tensor,
    b_weight: Tensor,
    o_weight: Tensor,
    conv_weight: Tensor,
    norm_weight: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    conv_pool: Tensor,
    state_pool: Tensor,
    cu_seqlens: Tensor,
    state_indices: Tensor,
    *,
    qkv_scales: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    lower_bound: float | None = -5.0,
    epsilon: float = 1e-5,
    null_slot: int = -1,
) -> Tensor:
    """A KDA layer's input projections, `npu_kda_decode` and the output projection, for the H heads of a rank.

    Each projection's result is rounded to the dtype of `x`. The weights have that dtype, and the names and
    shapes of the checkpoint's `q_proj`, `g_proj` and so on. It has no replay form.

    Args:
        x: bfloat16, float16 or float32 [T, C], the layer's input after its norm.
        qkv_weight: [3 * H * D, C], the rows of q, then k, then v. With `qkv_scales`, it is int8
            [C, 3 * H * D] as vllm-ascend keeps it, or `pack_nz` of that. Then `x` is quantised too, with a
            scale for each token.
        g_weight: [H * D, C], for the output gate.
        f_a_weight: [D, C], the first factor of the gate's projection.
        f_b_weight: [H * D, D], its second factor.
        b_weight: [H, C], for beta.
        o_weight: [C, H * D], the output projection.
        conv_weight: float32 [W, 3 * H * D], with the oldest tap first.
        norm_weight: float32 [D].
        A_log: float32 [H], the log of each head's rate.
        dt_bias: float32 [H * D] or [H, D], added to the gate.
        conv_pool: bfloat16, float16 or float32 [slots, W - 2 + steps or more, 3 * H * D]. Updated in place.
        state_pool: float32 or bfloat16 [slots, H, D, D], as [V, K]. Updated in place.
        cu_seqlens: int32 or int64 [N + 1], where each sequence starts.
        state_indices: int32 or int64. [N] gives each sequence one slot, and [N, steps] one for each token.
        qkv_scales: float32 [3 * H * D], the scale of each column of an int8 `qkv_weight`.
        num_accepted_tokens: int32 or int64 [N], how many tokens of the call before were kept.
        lower_bound: The bounded gate's lowest log decay, in [-5, 0). None selects the softplus gate.
        epsilon: That of the RMSNorm.
        null_slot: A slot that is never read or written.

    Returns:
        [T, C] in the dtype of `x`, this rank's term of the layer's output. Padding gives zeros.
    """
    checks.float_rows("x", x, "T C")
    checks.float_rows("b_weight", b_weight, "H C")
    checks.float_rows("f_b_weight", f_b_weight, "channels D")
    (tokens, hidden), heads, dim = x.shape, max(len(b_weight), 1), f_b_weight.shape[1]
    weights = Projections(qkv_weight, qkv_scales, g_weight, f_a_weight, f_b_weight, b_weight, o_weight)
    _check_weights(weights, x, heads, dim)

    # Until a backend has computed the projections, the step has only their shapes.
    gate = x[:, :1, None].expand(tokens, heads, dim)
    step, pool, spec = checked_step(
        x[:, :1].expand(tokens, 3 * heads * dim), gate, gate[..., 0], gate, conv_weight, norm_weight, A_log,
        dt_bias, conv_pool, state_pool, cu_seqlens, state_indices, num_accepted_tokens, None,
        lower_bound, epsilon, null_slot,
    )  # fmt: skip
    y = x.new_empty(x.shape)
    if has_values(y):
        spec |= {"tokens": tokens, "hidden": hidden, "heads": heads}
        dispatch.launch("kda_sublayer", x.device, spec, x, weights, step, pool, y)
    return y


def _check_weights(weights: Projections, x: Tensor, heads: int, dim: int) -> None:
    hidden, channels = x.shape[1], heads * dim
    shapes = {
        "b": (heads, hidden),
        "f_b": (channels, dim),
        "f_a": (dim, hidden),
        "g": (channels, hidden),
        "o": (hidden, channels),
    }
    for name, shape in shapes.items():
        checks.tensor(f"{name}_weight", getattr(weights, name), (x.dtype,), x.device, shape)
    if weights.qkv_scales is None:
        if weights.qkv.dtype == torch.int8:
            raise checks.invalid("qkv_scales", None, f"float32 [{3 * channels}] with an int8 qkv_weight")
        checks.tensor("qkv_weight", weights.qkv, (x.dtype,), x.device, (3 * channels, hidden))
        return
    checks.tensor("qkv_weight", weights.qkv, (torch.int8,), x.device)
    checks.tensor("qkv_scales", weights.qkv_scales, checks.FLOAT32, x.device, (3 * channels,))
    if (shape := matrix_shape("qkv_weight", weights.qkv)) != (hidden, 3 * channels):
        raise checks.invalid(
            "qkv_weight", f"a matrix of {list(shape)}", f"[{hidden}, {3 * channels}] in int8"
        )
