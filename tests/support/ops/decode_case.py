"""A KDA layer's weights and pools for the fused decode step, and that step's float64 definition."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from tests.support.ops.conv_case import definition as convolve
from tests.support.ops.kda_case import Case, K, int32, offsets
from vllm_ascend_k3 import ops

EPSILON = 1e-5


class Layer:
    def __init__(self, heads, slots, steps=1, replay=False, form="bounded", dtype=torch.float32):
        self.case = Case.random(1, heads, form)
        self.heads, self.width = heads, heads * K
        self.conv_weight, self.norm_weight = 0.5 * torch.randn(4, 3 * self.width), torch.randn(K)
        # Slots are strided, and all that no step has written is NaN.
        self.conv_states = torch.full((slots, steps + 3, 3 * self.width), torch.nan).bfloat16()[:, 1:]
        self.conv_states[:, :3].normal_()
        self.states = self.case.states(2 * slots, dtype)[::2]
        self.records = torch.full((slots, heads, 4, steps, K), torch.nan)[:, :, 1:] if replay else None

    def project(self, tokens):
        return torch.randn(tokens, 5 * self.width + self.heads + 3).bfloat16()

    def split(self, projected):
        qkv, output_gate, gate, beta, _ = projected.split(
            [3 * self.width, self.width, self.width, self.heads, 3], 1
        )
        return qkv, gate.unflatten(1, (-1, K)), beta, output_gate.unflatten(1, (-1, K))

    def arguments(self, projected, lengths, slots):
        weights = (self.conv_weight, self.norm_weight, self.case.A_log, self.case.dt_bias)
        return *self.split(projected), *weights, self.conv_states, self.states, offsets(lengths), int32(slots)

    def decode(self, projected, lengths, slots, accepted=None, **options):
        return ops.npu_kda_decode(
            *self.arguments(projected, lengths, slots),
            num_accepted_tokens=None if accepted is None else int32(accepted),
            record_pool=self.records,
            lower_bound=-5.0 if self.case.form == "bounded" else None,
            **dict(epsilon=EPSILON) | options,
        )

    def pools(self):
        return [x.clone() for x in (self.conv_states, self.states, self.records) if x is not None]


class Request:
    """The definition: a conv state and a recurrent state, which only accepted tokens enter."""

    def __init__(self, layer, slot):
        self.layer, self.conv_state, self.state = (
            layer,
            layer.conv_states[slot, :3].clone(),
            layer.states[slot].clone(),
        )

    def step(self, projected, accepted):
        qkv, gate, beta, output_gate = self.layer.split(projected)
        tape = torch.cat([self.conv_state, qkv])
        q, k, v = convolve(tape, self.layer.conv_weight).unflatten(1, (3, -1, K)).unbind(1)
        case = replace(self.layer.case, q=q, k=k, v=v, g=gate, beta=beta)
        o, _ = case.definition(self.state)
        self.conv_state, self.state = tape[accepted : accepted + 3], case[:accepted].definition(self.state)[1]
        return F.rms_norm(o, (K,), self.layer.norm_weight.double(), EPSILON) * output_gate.double().sigmoid()
