"""A KDA layer with its projections, and their float64 definition around that of the decode."""

import torch

from tests.support.ops.decode_case import EPSILON, Layer, Request
from tests.support.ops.kda_case import K, int32, offsets
from vllm_ascend_k3 import ops


def _linear(outputs, inputs):
    return (torch.randn(outputs, inputs) * inputs**-0.5).bfloat16()


class Sublayer(Layer):
    """`qkv` is "bfloat16", "int8" or "int8 nz"."""

    def __init__(self, hidden, heads, slots, steps=1, qkv="bfloat16", **options):
        super().__init__(heads, slots, steps, **options)
        self.hidden, width = hidden, self.width
        # As in vLLM, these are parts of one matrix. What lies behind the last must not count.
        packed = _linear(4 * width + K + heads + 2, hidden)
        packed[-2:] = torch.nan
        self.qkv, self.g, self.f_a, self.b, _ = packed.split([3 * width, width, K, heads, 2])
        self.f_b, self.o = _linear(width, K), _linear(hidden, width)
        self.scales, self.stored_qkv = None, self.qkv
        if qkv != "bfloat16":
            self.qkv = torch.randint(-127, 128, (3 * width, hidden), dtype=torch.int8)
            self.scales = (0.5 + torch.rand(3 * width)) * hidden**-0.5 / 73
            self.stored_qkv = ops.pack_nz(self.qkv.T) if qkv == "int8 nz" else self.qkv.T.contiguous()

    def tokens(self, count):
        """Each with a size of its own, so that a token cannot pass with another's scale."""
        return (torch.randn(count, self.hidden) * (0.5 + torch.rand(count, 1))).bfloat16()

    def call(self, x, lengths, slots, accepted=None, **options):
        weights = dict(qkv=self.stored_qkv, g=self.g, f_a=self.f_a, f_b=self.f_b, b=self.b, o=self.o)
        weights |= dict(conv=self.conv_weight, norm=self.norm_weight)
        return {
            "x": x,
            **{f"{name}_weight": weight for name, weight in weights.items()},
            **dict(A_log=self.case.A_log, dt_bias=self.case.dt_bias, qkv_scales=self.scales, epsilon=EPSILON),
            **dict(conv_pool=self.conv_states, state_pool=self.states),
            **dict(cu_seqlens=offsets(lengths), state_indices=int32(slots)),
            "num_accepted_tokens": None if accepted is None else int32(accepted),
            "lower_bound": -5.0 if self.case.form == "bounded" else None,
            **options,
        }

    def run(self, *arguments, **options):
        return ops.npu_kda_sublayer(**self.call(*arguments, **options))

    def projected(self, x):
        """In the order of `Layer.split`, and rounded nowhere but to the int8 that the checkpoint asks for."""
        x = x.double()
        if self.scales is None:
            qkv = x @ self.qkv.double().T
        else:
            # In float32, since bfloat16 values often fall on a tie.
            scale = x.float().abs().amax(1, keepdim=True) / 127
            qkv = ((x.float() / scale).round().double() * scale) @ self.qkv.double().T * self.scales.double()
        gate = x @ self.f_a.double().T @ self.f_b.double().T
        return torch.cat([qkv, x @ self.g.double().T, gate, x @ self.b.double().T, x[:, :3]], dim=1)


class SublayerRequest(Request):
    def step(self, x, accepted):
        return super().step(self.layer.projected(x), accepted).flatten(1) @ self.layer.o.double().T
