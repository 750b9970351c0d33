"""What turns raw projections into the recurrence's decay, beta, queries and keys."""

import triton
import triton.language as tl
from triton.language import tensor

from vllm_ascend_k3.ops.kda import operands
from vllm_ascend_k3.ops.triton.numbers import LOG2_E, inverse_root

BOUNDED = tl.constexpr(operands.GateForm.BOUNDED.value)
_GIVEN = tl.constexpr(operands.GateForm.GIVEN.value)
L2_NORM_EPSILON = tl.constexpr(operands.L2_NORM_EPSILON)
# Below this sum of squares, the L2 norm leaves a row shorter than a tenth.
_TINY = tl.constexpr(operands.L2_NORM_EPSILON / 100)


@triton.jit
def gate_weights(A_log: tensor, dt_bias: tensor, head: tensor, channels: tensor, K: tl.constexpr) -> tuple:
    """A head's entries of both, or zeros."""
    log_rate = 0.0 if A_log is None else tl.load(A_log + head)
    return log_rate, 0.0 if dt_bias is None else tl.load(dt_bias + head * K + channels)


@triton.jit
def log2_decay(x: tensor, log_rate: tensor, bias: tensor, lower_bound: tensor, GATE: tl.constexpr) -> tensor:
    """The gate of one head's inputs `x`, [..., K]."""
    x = x.to(tl.float32)
    if GATE == _GIVEN:
        g = (x + bias) * LOG2_E
    else:
        rate = tl.exp(log_rate) * -LOG2_E
        if GATE == BOUNDED:
            root = tl.rsqrt(1 + tl.exp2(rate * x + rate * bias))  # squared, it is cheaper than a division
            g = (lower_bound * LOG2_E) * root * root
        else:
            x += bias
            # Where 1 + e would lose e's digits, the logarithm's series takes over.
            e = tl.exp(-tl.abs(x))
            g = rate * (tl.where(x < 0, 0.0, x) + tl.where(e < 0.01, e - 0.5 * e * e, tl.log(1 + e)))
    return g


@triton.jit
def write_strength(beta: tensor, beta_scale: tensor, SIGMOID: tl.constexpr) -> tensor:
    beta = beta.to(tl.float32)
    if SIGMOID:
        root = tl.rsqrt(1 + tl.exp2(beta * -LOG2_E))
        beta = beta_scale * root * root
    return beta


@triton.jit
def unit_length(squares: tensor, L2_NORM: tl.constexpr) -> tuple:
    """Each row's factor, and the rest of its L2 norm's factor, which is 1 unless the row is tiny."""
    tiny = (squares > 0) & (squares < _TINY)
    factor = inverse_root(squares + (tl.where(tiny, 1e-36, L2_NORM_EPSILON) if L2_NORM else 1e-36))
    return factor, tl.where(tiny, tl.rsqrt(factor * factor * L2_NORM_EPSILON + 1), 1.0)
