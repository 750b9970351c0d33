"""The attention residual, from the last layer's output to the next one's normalised input."""

from torch import Tensor

from vllm_ascend_k3.ops import checks, dispatch, library
from vllm_ascend_k3.ops.operands import RowNeeds


def _body(
    run: bool,
    running_sum: Tensor,
    bank: Tensor,
    blocks: int,
    norm_weight: Tensor | None,
    proj_weight: Tensor,
    epsilon: float,
    delta: Tensor | None = None,
    write_index: int = -1,
    out_weight: Tensor | None = None,
    out_epsilon: float = 1e-5,
) -> Tensor:
    checks.float_rows("running_sum", running_sum, "T, D")
    checks.float_rows("bank", bank, "T, entries, D")
    (tokens, width), entries, device = running_sum.shape, bank.shape[1], running_sum.device
    checks.tensor("bank", bank, checks.FLOATS, device, (tokens, entries, width))
    checks.tensor("proj_weight", proj_weight, checks.FLOATS, device, (width,))
    norm = checks.norm(("norm_weight", "epsilon"), norm_weight, epsilon, running_sum)
    after = checks.norm(("out_weight", "out_epsilon"), out_weight, out_epsilon, running_sum)
    if out_weight is None and out_epsilon:  # vLLM passes 0 where there is no second norm.
        checks.unused("out_epsilon", out_epsilon, 1e-5, "or 0 without out_weight, which turns that norm on")
    if not 0 <= blocks <= entries:
        raise checks.refuse("blocks", blocks, f"0 to the bank's {entries} entries")
    if delta is not None:
        checks.tensor("delta", delta, checks.FLOATS, device, running_sum.shape)
        checks.writable_rows("running_sum", running_sum)
    if write_index != -1:
        if not blocks <= write_index < entries:
            raise checks.refuse(
                "write_index", write_index, f"-1, or an unread entry in [{blocks}, {entries})"
            )
        checks.writable_rows("bank", bank)

    out = running_sum.new_empty(running_sum.shape)
    if run and tokens:
        deposit = None if write_index == -1 else bank[:, write_index]
        operands = (running_sum, delta, bank, blocks, deposit, norm, proj_weight, after, out)
        dispatch.launch("attn_residual", device, RowNeeds(width), *operands)
    return out


_operator = library.define(
    "npu_attn_residual(Tensor(a!) running_sum, Tensor(b!) bank, int blocks, Tensor? norm_weight,"
    " Tensor proj_weight, float epsilon, Tensor? delta=None, int write_index=-1, Tensor? out_weight=None,"
    " float out_epsilon=1e-05) -> Tensor",
    _body,
)


def npu_attn_residual(
    running_sum: Tensor,
    bank: Tensor,
    blocks: int,
    norm_weight: Tensor | None,
    proj_weight: Tensor,
    epsilon: float,
    *,
    delta: Tensor | None = None,
    write_index: int = -1,
    out_weight: Tensor | None = None,
    out_epsilon: float = 1e-5,
) -> Tensor:
    """`Σ softmaxᵢ(⟨proj_weight, RMSNorm(zᵢ)⟩) zᵢ` over `bank[:, :blocks]` and `running_sum`, [T, D].

    First `delta` is added to the running sum in place, and the sum is copied to `bank[:, write_index]`.
    With `out_weight`, the mix goes through a second RMSNorm before it is rounded.
    """
    return _operator(
        running_sum,
        bank,
        blocks,
        norm_weight,
        proj_weight,
        epsilon,
        delta,
        write_index,
        out_weight,
        out_epsilon,
    )
