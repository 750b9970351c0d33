"""FFNs on packed matrices. SiTU and the rounding for the second matmul are one launch for all of them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_ascend_k3 import ops
from vllm_ascend_k3.checkpoint.schemes.base import Activations
from vllm_ascend_k3.checkpoint.schemes.rounding import from_mx_blocks
from vllm_ascend_k3.platforms.host.layers.packed_matrix import Matrix, Rounded


class Ffn(NamedTuple):
    """All of its matrices take the same kind of activation."""

    gate_up: Sequence[Matrix]  # The two projections, apart or stacked.
    down: Matrix


def feed_forward(
    x: Tensor, ffns: Sequence[Ffn], counts: Sequence[int], beta: float, linear_beta: float | None
) -> Tensor:
    """Passes the first `counts[0]` rows of `x` through `ffns[0]`, and so on."""
    kind = ffns[0].down.scheme.activations
    inputs = Rounded.of(x, kind)
    groups = list(zip(ffns, inputs.split(counts), strict=True))
    if kind is Activations.INT8:
        values, scales = ops.npu_dequant_situ_quant(
            _grid([[matrix.sums(rows) for matrix in ffn.gate_up] for ffn, rows in groups]),
            weight_scale=_grid([[matrix.channel_scales[None] for matrix in ffn.gate_up] for ffn in ffns]),
            activation_scale=inputs.scales,
            group_index=torch.tensor(counts),
            beta=beta,
            linear_beta=linear_beta or 0.0,
        )
        activated = Rounded(values, scales[:, None])
    elif kind is Activations.MXFP8:
        # The NPU's MX matmul gives bfloat16, and the operator takes nothing else.
        gate_up = _gate_up(groups, torch.bfloat16)
        values, exponents = ops.npu_situ_mx_quant(gate_up, beta, linear_beta or 0.0, activate_left=True)
        activated = Rounded(from_mx_blocks(values, exponents.flatten(1)))
    else:
        activated = Rounded(ops.npu_situ_and_mul(_gate_up(groups, x.dtype), beta, linear_beta or 0.0))
    outputs = zip(ffns, activated.split(counts), strict=True)
    return torch.cat([ffn.down.product(rows, x.dtype) for ffn, rows in outputs])


def _gate_up(groups: list[tuple[Ffn, Rounded]], dtype: torch.dtype) -> Tensor:
    return _grid([[matrix.product(rows, dtype) for matrix in ffn.gate_up] for ffn, rows in groups])


def _grid(blocks: list[list[Tensor]]) -> Tensor:
    return torch.cat([torch.cat(row, dim=1) for row in blocks])
