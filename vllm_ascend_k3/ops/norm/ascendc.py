"""The attention residual: the limits of its AscendC kernel, and its launch."""

import torch
from torch import Tensor

from vllm_ascend_k3.ops.ascendc import aclnn, weights
from vllm_ascend_k3.ops.norm.attn_res_fwd import ResidualInputs

# Those of `k3::ResidualArguments`.
_WIDTH_UNIT, _MAX_WIDTH, _MAX_BANK_ENTRIES = 256, 7168, 15


def attn_res_fwd_unsupported_reason(dtype: torch.dtype, width: int, bank_entries: int) -> str | None:
    if dtype != torch.bfloat16:
        return f"the tokens are {dtype}, and its kernel takes torch.bfloat16"
    if width % _WIDTH_UNIT or width > _MAX_WIDTH:
        return (
            f"the hidden width is {width}, and the kernel takes multiples of {_WIDTH_UNIT} up to {_MAX_WIDTH}"
        )
    if not 0 < bank_entries <= _MAX_BANK_ENTRIES:
        return f"the bank has {bank_entries} entries, and the kernel takes 1 to {_MAX_BANK_ENTRIES}"
    return None


def attn_res_fwd(x: ResidualInputs, total: Tensor, out: Tensor) -> None:
    bank, addends = x.bank.contiguous(), (*x.addends, None, None)[:2]
    aclnn.call(
        "AttnResFwdK3",
        out.device,
        *map(
            aclnn.dense,
            (x.running_sum, bank, x.norm.weight, weights.by_rows(x.proj_weight), x.out_norm.weight),
        ),
        *map(aclnn.dense, addends),
        tuple(bank.shape),
        x.blocks,
        x.write_index,
        x.norm.epsilon,
        x.out_norm.epsilon,
        out,
        total,
    )
    if bank is not x.bank and x.write_index >= 0:
        x.bank[:, x.write_index] = total
