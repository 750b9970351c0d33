"""The attention residual as vllm-ascend calls it, which leaves the running sum as it is."""

from typing import NamedTuple

from torch import Tensor

from vllm_ascend_k3.ops import checks, dispatch
from vllm_ascend_k3.ops.library import has_values, operator
from vllm_ascend_k3.ops.norm.operators import Norm, checked_norm


class ResidualInputs(NamedTuple):
    running_sum: Tensor
    addends: tuple[Tensor, ...]
    bank: Tensor
    blocks: int
    write_index: int
    norm: Norm
    proj_weight: Tensor
    out_norm: Norm


@operator(backends=("ascendc",), mutates=("block_residual",))
def npu_attn_res_fwd(
    prefix_sum: Tensor,
    addend: Tensor | None,
    block_residual: Tensor,
    proj_weight: Tensor,
    norm_weight: Tensor,
    norm_eps: float,
    num_valid_blocks: int,
    output_norm_weight: Tensor | None = None,
    output_norm_eps: float = 1e-5,
    block_write_idx: int = -1,
    *,
    second_addend: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """What `npu_attn_residual` computes, with the arguments and the results of vllm-ascend's `attn_res_fwd`.

    Args:
        prefix_sum: bfloat16, float16 or float32 [T, D], the running sum. All tensors have its dtype.
        addend: [T, D], the last layer's output, or None.
        block_residual: [T, entries, D], the bank. Updated in place if there is a `block_write_idx`.
        proj_weight: [1, D].
        norm_weight: [D], that of the norm in the scores.
        norm_eps: That of the norm in the scores.
        num_valid_blocks: How many of the bank's first entries take part.
        output_norm_weight: [D]. With it, the mix goes through a second RMSNorm before it is rounded.
        output_norm_eps: That of the second norm.
        block_write_idx: The entry of the bank, from `num_valid_blocks` on, that gets the new sum. -1 is none.
        second_addend: [T, D]. It is added to `addend` first, as the routed experts are to the shared ones.

    Returns:
        The mix and the new running sum, each [T, D].
    """
    x, bank, blocks = prefix_sum, block_residual, num_valid_blocks
    checks.float_rows("prefix_sum", x, "T, D")
    checks.float_rows("block_residual", bank, "T, entries, D")
    (tokens, width), entries = x.shape, bank.shape[1]
    for name, given, shape in (
        ("addend", addend, x.shape),
        ("second_addend", second_addend, x.shape),
        ("block_residual", bank, (tokens, entries, width)),
        ("proj_weight", proj_weight, (1, width)),
        ("norm_weight", norm_weight, (width,)),
        ("output_norm_weight", output_norm_weight, (width,)),
    ):
        if given is not None:
            checks.tensor(name, given, (x.dtype,), x.device, shape)
    norm = checked_norm(("norm_weight", "norm_eps"), norm_weight, norm_eps, x)
    out_norm = checked_norm(("output_norm_weight", "output_norm_eps"), output_norm_weight, output_norm_eps, x)
    if output_norm_weight is None:
        checks.unused("output_norm_eps", output_norm_eps, 1e-5, "without output_norm_weight")
    if not 0 <= blocks <= entries:
        raise checks.invalid("num_valid_blocks", blocks, f"0 to the bank's {entries} entries")
    if block_write_idx != -1:
        if not blocks <= block_write_idx < entries:
            accepted = f"-1, or an unread entry in [{blocks}, {entries})"
            raise checks.invalid("block_write_idx", block_write_idx, accepted)
        checks.writable_rows("block_residual", bank)

    out, total = x.new_empty(x.shape), x.new_empty(x.shape)
    if has_values(out):
        addends = tuple(each for each in (addend, second_addend) if each is not None)
        inputs = ResidualInputs(x, addends, bank, blocks, block_write_idx, norm, proj_weight, out_norm)
        spec = {"dtype": x.dtype, "width": width, "bank_entries": entries}
        dispatch.launch("attn_res_fwd", x.device, spec, inputs, total, out)
    return out, total
