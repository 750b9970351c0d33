"""The AscendC operators. Tensors on the CPU go to the twin."""

import torch

from vllm_ascend_k3.ops.backends.ascendc import npu, twin
from vllm_ascend_k3.ops.backends.ascendc.kda import (
    causal_conv1d,
    chunk_kda_fwd,
    kda_decode,
    kda_gate_cumsum,
    kda_layout_swap12,
    kda_refusal,
    recurrent_kda,
)
from vllm_ascend_k3.ops.backends.ascendc.mla_prolog import mla_prolog_v3
from vllm_ascend_k3.ops.backends.ascendc.situ import dequant_situ_quant, situ_mx_quant, situ_refusal
from vllm_ascend_k3.ops.mla_operands import PrologNeeds
from vllm_ascend_k3.ops.operands import ConvNeeds, DecodeNeeds, KdaNeeds, SituNeeds

__all__ = [
    "causal_conv1d",
    "chunk_kda_fwd",
    "dequant_situ_quant",
    "kda_decode",
    "kda_gate_cumsum",
    "kda_layout_swap12",
    "mla_prolog_v3",
    "recurrent_kda",
    "situ_mx_quant",
]

DEVICES = ("npu", "cpu")


def refusal(device: str, needs: object) -> str:
    if device == "npu" and npu.refusal():
        return npu.refusal()
    if device == "cpu" and not twin.is_built(twin.soc()):
        return twin.NOT_BUILT
    match needs:
        case KdaNeeds() | ConvNeeds() | DecodeNeeds():
            return kda_refusal(needs)
        case PrologNeeds(dtype, _, _) if dtype != torch.bfloat16:
            return f"the caches are {dtype}, and its kernel takes torch.bfloat16"
        case PrologNeeds(_, widths, weight_quant_mode):
            return widths.refusal(weight_quant_mode)
        case SituNeeds():
            return situ_refusal(device, needs)
    return ""


def describe(device: str) -> str:
    if device == "npu":
        return f"the AscendC kernels on an {npu.chip()}"
    return f"the AscendC kernels on the CPU twin of an {twin.soc().upper()}, not on an NPU"
