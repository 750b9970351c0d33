"""Finite inputs far from a model's give the right result or one that is not finite, never a wrong one."""

from dataclasses import replace

import pytest
import torch

from tests.support.ops import argument_cases
from tests.support.ops.backends import select
from tests.support.ops.kda_case import Case, K, assert_close, int32, offsets, relative_error
from tests.support.ops.situ_case import assert_int8, situ
from tests.support.ops.triton_backend import PREFILLS
from vllm_ascend_k3 import ops

KERNELS = ["ascendc-a3", "ascendc-a5", "triton"]


def activated(tokens, **sizes):
    case = Case.random(tokens, **{"heads": 1} | sizes, form="given")
    q, k, _, _, beta = case.activated()
    group = case.v.shape[1] // case.q.shape[1]
    q, k = (x[:, ::group].bfloat16() for x in (q, k))
    return replace(case, q=q, k=k, beta=beta.float(), activates=False)


GROWING = {
    "a log decay of 0.05": lambda case: replace(case, g=torch.full_like(case.g, 0.05)),
    "a log decay of 0.5": lambda case: replace(case, g=torch.full_like(case.g, 0.5)),
    "raw gates": lambda case: replace(case, g=torch.randn_like(case.g)),
    "a large beta": lambda case: replace(case, beta=10 * case.beta),
    "a negative beta": lambda case: replace(case, beta=-case.beta),
    "raw keys": lambda case: replace(case, k=11 * case.k),
}


@pytest.mark.parametrize("change", GROWING)
@pytest.mark.parametrize(
    ("name", "operator"), [("torch", "chunk"), ("torch", "recurrent"), ("ascendc-a3", "recurrent")]
)
def test_a_state_that_grows_is_right_in_float32(monkeypatch, name, operator, change):
    select(monkeypatch, name)
    case = GROWING[change](activated(70))
    pool = case.states(1)
    want, want_state = case.definition(pool[0])
    assert_close(case.through_pool(operator, pool, offsets([70]), int32([0])), want)
    assert_close(pool[0], want_state)


def test_a_state_that_grows_leaves_its_checkpoint(monkeypatch):
    select(monkeypatch, "torch")
    case = GROWING["a log decay of 0.05"](activated(70))
    pool = case.states(2)
    want = case[:64].definition(pool[0])[1]
    checkpoint = dict(checkpoint_offsets=int32([64]), checkpoint_indices=int32([1]))
    case.through_pool("chunk", pool, offsets([70]), int32([0]), **checkpoint)
    assert_close(pool[1], want)


@pytest.mark.parametrize("name", KERNELS)
def test_the_chunk_kernels_give_nan_from_a_token_that_enlarges_the_state(monkeypatch, name):
    """Token 3 of the first sequence does so in three ways, in three of four heads."""
    select(monkeypatch, name)
    case = activated(73, heads=4, key_heads=2)
    case.g[3, 0, 5] = 0.05
    case.beta[3, 1] = -0.1
    case.k[3, 1] *= 2
    case.beta[3, 2:] = torch.tensor([0.6, 0.4])
    given = [x.clone() for x in case.inputs]
    before = case.states(2)
    pool = before.clone()
    out = case.through_pool("chunk", pool, offsets([68, 5]), int32([0, 1]))

    assert out[3:68, :3].isnan().all() and pool[0, :3].isnan().any(-1).all()
    want, want_state = case[:68].definition(before[0])
    assert_close(out[:68, 3], want[:, 3])
    assert_close(pool[0, 3], want_state[3])
    assert_close(out[68:], case[68:].definition(before[1])[0])
    assert all(map(torch.equal, given, case.inputs))


@pytest.mark.parametrize("name", KERNELS)
def test_the_chunk_kernels_take_no_decay_and_a_beta_of_two(monkeypatch, name):
    select(monkeypatch, name)
    case = activated(40)
    case = replace(case, g=torch.zeros_like(case.g), beta=torch.full_like(case.beta, 2))
    assert_close(case.chunked()[0], case.definition()[0])


@pytest.mark.parametrize("fused", ["use_qk_l2norm_in_kernel", "use_beta_sigmoid_in_kernel"])
@pytest.mark.parametrize("write", [1.9, 2.1])
def test_the_limit_on_beta_counts_a_fused_activation(monkeypatch, fused, write):
    select(monkeypatch, "ascendc-a3")
    case = activated(4)
    if fused == "use_qk_l2norm_in_kernel":
        case = replace(case, k=5 * case.k, beta=torch.full_like(case.beta, write))
    else:
        case = replace(case, k=(2 * write) ** 0.5 * case.k, beta=torch.zeros_like(case.beta))
    assert case.chunked(**{fused: True})[0].isfinite().flatten().tolist() == [write < 2] * (4 * K)


@pytest.mark.parametrize("name", ["torch", *KERNELS])
@pytest.mark.parametrize("scale", [1e-12, -1e12])
def test_extreme_scales_under_the_steepest_decay(monkeypatch, name, scale):
    select(monkeypatch, name)
    case = Case.random(32, 1)
    case.g.fill_(50)
    out, _ = ops.npu_chunk_kda_fwd(*case.inputs, scale, 64, "TND", **case.options)
    assert_close(out, case.definition()[0] * scale * K**0.5)


@pytest.mark.parametrize("name", ["ascendc-a3", "triton", *PREFILLS])
@pytest.mark.parametrize(
    ("form", "argument", "size"), [("bounded", "q", 1e-10), ("bounded", "k", 1e-17), ("softplus", "k", 1e-10)]
)
def test_rows_far_below_the_epsilon_of_the_l2_norm(monkeypatch, name, form, argument, size):
    """The norm leaves them tiny. The last tokens are ordinary, and share their chunk."""
    select(monkeypatch, name)
    case = Case.random(24, 1, form)
    getattr(case, argument)[:20] *= size
    out, want = case.chunked()[0], case.definition()[0]
    assert_close(out[:20], want[:20])
    assert_close(out[20:], want[20:])


@pytest.mark.parametrize("name", ["ascendc-a3", pytest.param("triton", marks=pytest.mark.long), *PREFILLS])
@pytest.mark.parametrize("beta", [1.9, 2.0])
def test_a_repeated_key_errs_by_less_than_one_rounding_of_beta(monkeypatch, name, beta):
    """Near 2 each token reflects the state, so the recurrence itself never forgets a change."""
    select(monkeypatch, name)
    case = activated(1024)
    key, betas = case.k[:1].expand_as(case.k), torch.full_like(case.beta, beta)
    case = replace(case, k=key, g=torch.zeros_like(case.g), beta=betas)
    if name in PREFILLS:
        case = replace(case, form="bounded", g=torch.full_like(case.g, -1e4, dtype=torch.bfloat16))
    got = case.chunked(output_final_state=True, state_v_first=True)
    # Half the distance between two neighbouring bfloat16 numbers below 2.
    nearby = replace(case, beta=betas - 2**-8).definition()
    for result, other, want in zip((got[0], got[1][0]), nearby, case.definition(), strict=True):
        assert relative_error(result, want) < relative_error(other, want)


# Each norm's operator, the argument that reaches it, and the backends with a kernel for it.
NORMS = [
    ("npu_chunk_kda_fwd", "q", KERNELS),
    ("npu_recurrent_kda", "key", KERNELS),
    ("npu_kda_decode", "qkv", KERNELS),
    ("npu_kda_decode", "state_pool", KERNELS),
    ("npu_mla_prolog_v3", "token_x", KERNELS[:2]),
    ("npu_rms_norm", "x", ["triton"]),
    ("npu_attn_residual", "running_sum", ["triton"]),
    ("npu_moe_combine", "y", ["triton"]),
]


@pytest.mark.parametrize(
    ("operator", "argument", "name"),
    [(operator, argument, name) for operator, argument, kernels in NORMS for name in ("torch", *kernels)],
)
def test_a_norm_whose_squares_overflow_gives_nan(monkeypatch, seeded, operator, argument, name):
    select(monkeypatch, name)
    call = getattr(argument_cases, operator)()[0][0]
    out = getattr(ops, operator)(**call | {argument: 1e25 * call[argument]})
    assert (out[0] if isinstance(out, tuple) else out)[0].isnan().all()


@pytest.mark.parametrize("name", ["torch", "triton"])
def test_a_norm_whose_squares_underflow_without_an_epsilon_gives_nan(monkeypatch, name):
    select(monkeypatch, name)
    assert ops.npu_rms_norm(torch.full((1, 8), 5e-23), None, 0.0)[0].isnan().all()


@pytest.mark.parametrize("beta", [1 / 16, 4.0, 256.0])
def test_an_unclipped_situ_is_right_or_has_no_finite_scale(backend, beta):
    gates, ups = torch.tensor([-30, -1, 0.01, 3, 1e4]), torch.tensor([1e20, -1e25, 1e30, 1e34, -3e38])
    x = torch.cartesian_prod(gates, ups).bfloat16()
    y, scale = ops.npu_dequant_situ_quant(x, beta=beta, linear_beta=0.0)
    finite = scale.isfinite()
    assert finite[x[:, 1].abs() < 2e25].all()
    assert_int8((y[finite], scale[finite]), situ(x[finite], beta, 0.0, True))
