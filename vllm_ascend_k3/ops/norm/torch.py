"""RMSNorm and the attention residual in plain PyTorch. Nothing is read back to the host."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_ascend_k3.ops.norm.attn_res_fwd import ResidualInputs
from vllm_ascend_k3.ops.norm.operators import Norm

_FLOAT32 = torch.finfo(torch.float32)


def inverse_root(squares: Tensor) -> Tensor:
    """Squares that left float32's range give NaN, and not a row of zeros or of wrong digits."""
    return squares.rsqrt().masked_fill_(squares != squares.clamp(_FLOAT32.tiny, _FLOAT32.max), torch.nan)


def normalised(x: Tensor, norm: Norm) -> Tensor:
    """`x` is float32."""
    y = x * inverse_root(x.square().mean(-1, keepdim=True).add_(norm.epsilon))
    return y if norm.weight is None else y.mul_(norm.weight)


def rms_norm(
    x: Tensor, residual: Tensor | None, norm: Norm, gate: Tensor | None, silu: bool, total: Tensor | None,
    out: Tensor,
) -> None:  # fmt: skip
    x = x.float() if residual is None else x.float() + residual
    if total is not None:
        total.copy_(x)
    y = normalised(x, norm)
    if gate is not None:
        y *= F.silu(gate.float()) if silu else gate.float().sigmoid()
    out.copy_(y)


def attn_residual(
    total: Tensor, delta: Tensor | None, bank: Tensor, blocks: int, deposit: Tensor | None, norm: Norm,
    proj_weight: Tensor, after: Norm, out: Tensor,
) -> None:  # fmt: skip
    if delta is not None:
        total += delta
    z = torch.cat([bank[:, :blocks], total[:, None]], dim=1).float()
    if deposit is not None:
        deposit.copy_(total)
    scores = (normalised(z, norm) * proj_weight).sum(-1, keepdim=True)
    mixed = (scores.softmax(dim=1) * z).sum(dim=1)
    out.copy_(mixed if after.weight is None else normalised(mixed, after))


def attn_res_fwd(x: ResidualInputs, total: Tensor, out: Tensor) -> None:
    delta = x.addends[0] + x.addends[1] if len(x.addends) == 2 else next(iter(x.addends), None)
    deposit = x.bank[:, x.write_index] if x.write_index >= 0 else None
    attn_residual(
        total.copy_(x.running_sum), delta, x.bank, x.blocks, deposit, x.norm, x.proj_weight, x.out_norm, out
    )
