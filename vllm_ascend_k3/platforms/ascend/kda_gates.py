"""KDA's bfloat16 projections beside quantised q, k and v, with the gate's in its two factors.

vllm-ascend keeps one weight of the rows [b, f_b f_a, g], and the factors beside it. With 6 heads the product
has 768 rows where f_a has 128, so the rows [g, f_a, b] take 40% less time.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear


class GateFactors:
    def __init__(self, projection: Any, heads: int) -> None:
        """Moves the weight and f_a into one buffer, so that only the few rows of b are held twice."""
        weight, f_a = projection.weight, projection.f_a_weight
        self.projection, self.widths = projection, [len(projection.f_b_weight), len(f_a), heads]
        buffer = torch.cat([weight.data, f_a.data, weight.data[:heads]])
        weight.data, f_a.data, _ = buffer.split([len(weight), len(f_a), heads])
        self.rows = buffer[-sum(self.widths) :]

    def refill(self) -> None:
        """After a reload, which may have filled other tensors first."""
        weight, (channels, _, heads) = self.projection.weight.data, self.widths
        self.rows.copy_(torch.cat([weight[-channels:], self.projection.f_a_weight.data, weight[:heads]]))

    def project(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self.rows)

    def split(self, projected: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Beta, the gate and the output gate."""
        output_gate, low_rank, beta = projected.split(self.widths, dim=-1)
        return beta, linear(low_rank, self.projection.f_b_weight), output_gate
