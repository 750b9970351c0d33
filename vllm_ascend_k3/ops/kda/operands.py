"""What KDA's backends receive: checked arguments in one canonical form, whatever the caller's was."""

from dataclasses import dataclass
from enum import IntEnum

from torch import Tensor

from vllm_ascend_k3.ops.layer_tensors import LayerTensors

L2_NORM_EPSILON = 1e-6
# The steepest bounded gate: sixteen tokens then decay by e^-80, which bfloat16 still holds.
STEEPEST_BOUND = -5.0


class GateForm(IntEnum):
    """How a gate input x becomes a log decay. The values are those of `csrc/common/kda_arguments.h`."""

    GIVEN = 0  # x
    BOUNDED = 1  # lower_bound * sigmoid(exp(A_log) * (x + dt_bias))
    SOFTPLUS = 2  # -exp(A_log) * softplus(x + dt_bias)


@dataclass(slots=True)
class Gate:
    x: Tensor  # [B, T, HV, K]
    form: GateForm
    A_log: Tensor | None  # [HV]
    dt_bias: Tensor | None  # [HV * K]
    lower_bound: float


@dataclass(slots=True)
class GatedNorm:
    """RMSNorm(o) * weight * sigmoid(gate)"""

    gate: Tensor  # [B, T, HV, V]
    weight: Tensor  # [V]
    epsilon: float


@dataclass(slots=True)
class Conv:
    """The convolution and SiLU of q, k and v, whose channels follow each other in that order."""

    weight: Tensor  # [W, C]
    states: Tensor  # [slots, W - 1 or more, C], with the slots of the recurrent states


@dataclass(slots=True)
class Tokens:
    """The per-token inputs of KDA, as views with any strides."""

    q: Tensor  # [B, T, H, K]
    k: Tensor  # [B, T, H, K]
    v: Tensor  # [B, T, HV, V]
    gate: Gate
    beta: Tensor  # [B, T, HV]
    scale: float
    l2_norm: bool
    beta_sigmoid: bool
    beta_scale: float
    cu_seqlens: Tensor | None  # [N + 1] with B = 1; None makes each batch row a sequence
    norm: GatedNorm | None = None  # of the chunk operator's output
    conv: Conv | None = None  # of its inputs


@dataclass(slots=True)
class StatePool:
    states: Tensor  # [slots, HV, V, K], or conv states [slots, tokens, C]; updated in place
    slots: Tensor | None  # None gives sequence n slot n
    null_slot: int = -1
    # After how many tokens each sequence leaves a copy of its state, and in which slot.
    checkpoints: tuple[Tensor, Tensor] | None = None

    def holds(self, slot: int) -> bool:
        return 0 <= slot < self.states.shape[0] and slot != self.null_slot


@dataclass(slots=True)
class DecodeStep:
    qkv: Tensor  # [T, 3 * H * D]
    gate: Gate
    beta: Tensor  # [T, H]
    output_gate: Tensor  # [T, H, D]
    conv_weight: Tensor  # [W, 3 * H * D]
    norm_weight: Tensor  # [D]
    epsilon: float
    cu_seqlens: Tensor
    accepted: Tensor | None
    steps: int  # the most tokens in a sequence
    conv_pool: Tensor  # [slots, W - 2 + steps or more, 3 * H * D]
    records: Tensor | None  # [slots, H, 3, steps, D]: keys, updates and decays
    # For a commit of several layers: the conv pools, state pools and records of all, with the first's above.
    layers: tuple[LayerTensors, LayerTensors, LayerTensors] | None = None


@dataclass(slots=True)
class Projections:
    """A layer's weights around its decode, as [outputs, inputs]."""

    qkv: Tensor  # With scales: int8 [inputs, outputs], or `pack_nz` of that
    qkv_scales: Tensor | None
    g: Tensor
    f_a: Tensor
    f_b: Tensor
    b: Tensor
    o: Tensor
