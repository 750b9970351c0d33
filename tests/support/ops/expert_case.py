"""Routed experts as ModelSlim stores them in W4A8, and what they compute in float64."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_ascend_k3 import ops


def stored(integers):
    """[..., N, K] as a checkpoint has it: two outputs in a byte, the even one in its low bits."""
    return integers[..., 0::2, :] & 15 | integers[..., 1::2, :] << 4


@dataclass
class Matrices:
    integers: Tensor  # [E, N, K]
    scale: Tensor  # [E, N]

    @classmethod
    def random(cls, experts, outputs, inputs):
        integers = torch.randint(-8, 8, (experts, outputs, inputs), dtype=torch.int8)
        return cls(integers, (0.5 + torch.rand(experts, outputs)) * 0.4 / inputs**0.5)

    def arguments(self, name):
        return {
            name: ops.pack_int4(stored(self.integers)),
            f"{name}_scale": self.scale,
            f"{name}_scale_bias": 8 * self.integers.sum(-1, dtype=torch.int32) * self.scale,
        }

    def times(self, x, expert):
        return x @ self.integers[expert].double().T * self.scale[expert].double()


@dataclass
class Case:
    x: Tensor
    x_scale: Tensor
    counts: list[int]
    w13: Matrices
    w2: Matrices
    beta: float = 4.0
    linear_beta: float = 25.0

    @classmethod
    def random(cls, counts, hidden=128, intermediate=64, spare=0):
        """`spare` rows follow the last expert's."""
        tokens, experts = sum(counts) + spare, len(counts)
        x = torch.randint(-128, 128, (tokens, hidden), dtype=torch.int8)
        w13 = Matrices.random(experts, 2 * intermediate, hidden)
        w2 = Matrices.random(experts, hidden, intermediate)
        return cls(x, (0.5 + torch.rand(tokens)) / 64, counts, w13, w2)

    def arguments(self):
        rows = {"x": self.x, "x_scale": self.x_scale, "group_list": torch.tensor(self.counts)}
        clips = {"beta": self.beta, "linear_beta": self.linear_beta}
        return rows | self.w13.arguments("w13") | self.w2.arguments("w2") | clips

    def expected(self):
        """The experts' rows of y, and how far each may be off because an int8 lies at a rounding boundary.

        It knows neither the halves of int4 nor the scale biases.
        """
        rows, slack, live = [], [], sum(self.counts)
        x = (self.x.double() * self.x_scale.double()[:, None])[:live]
        for expert, tokens in enumerate(x.split(self.counts)):
            gate, up = self.w13.times(tokens, expert).chunk(2, dim=1)
            if self.linear_beta > 0:
                up = self.linear_beta * torch.tanh(up / self.linear_beta)
            h = self.beta * torch.tanh(gate / self.beta) * gate.sigmoid() * up
            scale = h.abs().amax(1, keepdim=True) / 127
            steps = h / scale
            rows.append(self.w2.times(steps.round() * scale, expert))
            # SiTU is good to 1.2e-4, in a value and in the maximum that it is divided by.
            in_doubt = (steps.abs().frac() - 0.5).abs() <= 2.4e-4 * steps.abs() + 1e-4
            slack.append(Matrices(self.w2.integers.abs(), self.w2.scale).times(in_doubt * scale, expert))
        return torch.cat(rows), torch.cat(slack)

    def check(self, y):
        expected, slack = self.expected()
        # One rounding to bfloat16, the error of h's scale, and float32's in the sum with the bias.
        allowed = (
            slack * 1.01 + (2**-8 + 1.2e-4) * expected.abs() + 1e-5 * expected.abs().amax(1, keepdim=True)
        )
        excess = (y[: len(expected)].double() - expected).abs() - allowed
        assert (excess <= 0).all(), f"rows {(~(excess <= 0)).any(1).nonzero().flatten().tolist()} are wrong"
