"""KDA's depthwise causal convolution and SiLU, for prefill."""

from torch import Tensor

from vllm_ascend_k3.ops import checks, dispatch
from vllm_ascend_k3.ops.kda import checks as kda_checks
from vllm_ascend_k3.ops.library import has_values, operator


@operator(backends=("ascendc", "triton"), mutates=("conv_pool",))
def npu_causal_conv1d(
    x: Tensor,
    weight: Tensor,
    conv_pool: Tensor,
    cu_seqlens: Tensor,
    state_indices: Tensor,
    *,
    has_initial_state: Tensor | None = None,
    null_slot: int = -1,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_indices: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """SiLU of a depthwise causal convolution, over packed sequences of any length.

    Args:
        x: bfloat16, float16 or float32 [T, C].
        weight: float32 [W, C], with the oldest tap first.
        conv_pool: bfloat16, float16 or float32 [slots, W - 1 or more, C]. The first W - 1 rows of a slot hold
            a sequence's last inputs, oldest first. Updated in place.
        cu_seqlens: int32 or int64 [N + 1], where each sequence starts.
        state_indices: int32 or int64 [N], each sequence's slot. A sequence whose slot is negative, outside
            the pool or `null_slot` gives zeros.
        has_initial_state: bool [N]. Where it is false, the sequence starts from zeros. None means all true.
        null_slot: A slot that is never read or written.
        checkpoint_offsets: int32 or int64 [N]. The conv state after so many tokens is stored too.
        checkpoint_indices: int32 or int64 [N], the slots for those states.
        out: A contiguous buffer for the result, in its shape and dtype. It may overlap no other argument.

    Returns:
        [T, C], in the dtype of `x`.
    """
    spec = kda_checks.convolution(("x", "weight"), x, weight, conv_pool, 1)
    sequences = kda_checks.sequence_count(cu_seqlens, 1, x.device)
    pool = kda_checks.prefill_pool(
        conv_pool,
        sequences,
        state_indices,
        has_initial_state,
        checkpoint_offsets,
        checkpoint_indices,
        null_slot,
    )
    out = checks.output(out, x, x.shape)
    if has_values(out):
        dispatch.launch("causal_conv1d", x.device, spec, x, weight, cu_seqlens, pool, has_initial_state, out)
    return out
