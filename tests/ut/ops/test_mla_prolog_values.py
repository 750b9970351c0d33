"""The MLA prolog against its float64 definition."""

import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.ops.prolog_case import K3, PAGE, SMALL, by_slot, inputs, packed, run_and_compare
from vllm_ascend_k3 import ops
from vllm_ascend_k3.bench.model import modelled

MODES = pytest.mark.parametrize("mode", [0, 1, 2], ids=["bf16", "int8-up", "int8"])


@MODES
@pytest.mark.parametrize("rope", [False, True], ids=["nope", "rope"])
@pytest.mark.parametrize("tokens", [1, 16, 37, 150])
def test_token_counts(backend, tokens, rope, mode):
    run_and_compare(inputs(tokens, mode=mode, rope=rope))


@pytest.mark.parametrize(("tokens", "mode"), [(32, 0), (3, 2)])
def test_k3s_widths(twin_backend, tokens, mode):
    run_and_compare(inputs(tokens, K3, mode=mode))


@MODES
def test_three_windows_of_tokens(backend, mode):
    run_and_compare(inputs(2051, (32, 32, 48, 1, 48, 16), mode=mode, rope=True))


def test_no_flag_can_overflow_in_seventeen_windows(twin_backend):
    arguments = packed(inputs(16 * 1024 + 1, (32, 32, 48, 1, 48, 16), mode=2))
    # A dry run is quicker, and has the same checks.
    with modelled() as timing:
        ops.npu_mla_prolog_v3(**arguments)
    (launch,) = timing.launches
    sets = [site.executions for site in launch.sites if site.call == "CrossCoreSetFlag"]
    assert min(sets) >= 17


WIDTHS = {
    "least": ((16, 16, 16, 1, 16, 16), 0),
    "odd fractals": ((1040, 208, 272, 5, 80, 48), 0),
    "odd squares": ((1056, 224, 304, 5, 80, 48), 2),
    "widest latents": ((64, 4096, 3968, 1, 32, 128), 2),
    "widest head": ((32, 32, 48, 2, 4096, 16), 1),
    "more heads than one row holds": ((32, 64, 32, 70, 64, 64), 1),
    "more heads than repeats": ((32, 32, 48, 260, 32, 16), 0),
    "deepest": ((65520, 16, 16, 1, 16, 16), 0),
    "whole registers": ((256, 256, 128, 2, 128, 64), 2),
    "more weights than L1 prefetches": ((32, 4096, 16, 1, 176, 16), 0),
}


@pytest.mark.parametrize("name", WIDTHS)
def test_widths(backend, name):
    widths, mode = WIDTHS[name]
    run_and_compare(inputs(5, widths, mode=mode, rope=True))


def test_full_tiles_on_several_cores(twin_backend):
    run_and_compare(inputs(256, (608, 288, 208, 3, 144, 32), rope=True))


@MODES
def test_each_norm_has_its_own_epsilon_and_scale(backend, mode):
    options = dict(rmsnorm_epsilon_cq=0.5, rmsnorm_epsilon_ckv=3.0, qc_qr_scale=-1.5, kc_scale=0.25)
    if mode:
        options["smooth_scales_cq"] = torch.linspace(0.2, 3, SMALL[1])[None]
    run_and_compare(inputs(9, mode=mode, rope=True, **options))


@MODES
def test_a_token_of_zeros_gives_zeros(backend, mode):
    a = inputs(3, mode=mode)
    a["token_x"][1] = 0
    assert not run_and_compare(a)[0][1].any()


@pytest.mark.parametrize("mode", [0, 1])
def test_nan_in_a_padding_token_stays_there(backend, mode):
    a = inputs(5, mode=mode)
    a["cache_index"][2] = -1
    want = run_and_compare(a)[0]
    cached = a["kv_cache"].clone()
    a["token_x"][2] = torch.nan
    got = ops.npu_mla_prolog_v3(**packed(a))[0]
    assert torch.equal(got[[0, 1, 3, 4]], want[[0, 1, 3, 4]])
    torch.testing.assert_close(a["kv_cache"], cached, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("cache_mode", ["PA_BSND", "PA_NZ"])
def test_strided_caches_are_written_at_their_slots_only(backend, cache_mode):
    slots = torch.tensor([-1, 0, 3 * PAGE - 1, 3 * PAGE, 2**32 + 1, -(2**63), 2**63 - 1, PAGE + 5])
    pools = [torch.full((11, PAGE, 1, width), torch.nan, dtype=torch.bfloat16) for width in (80, 16)]
    caches = dict(kv_cache=pools[0][1:7:2], kr_cache=pools[1][2::3])
    run_and_compare(inputs(8, rope=True, cache_mode=cache_mode, cache_index=slots, **caches))
    assert [(~pool.isnan()).sum() for pool in pools] == [3 * 80, 3 * 16]


def test_a_cache_with_one_row_for_each_token(backend):
    pool = torch.full((4, 2, 7, 1, 96), torch.nan, dtype=torch.bfloat16)
    kv, kr = pool[:, 1].split([80, 16], dim=-1)
    run_and_compare(inputs(20, kv_cache=kv, kr_cache=kr, cache_index=torch.arange(8, 28, dtype=torch.int32)))
    assert pool[:, 0].isnan().all()


@pytest.mark.parametrize("mode", [0, 2])
@pytest.mark.parametrize(("start", "stride", "step"), [(16, 200, 1), (1, 201, 1), (0, 70000, 1), (0, 400, 2)])
def test_strided_tokens(backend, mode, start, stride, step):
    a = inputs(3, mode=mode)
    x = a["token_x"]
    a["token_x"] = x.new_zeros(3, stride)[:, start::step][:, : x.shape[1]].copy_(x)
    run_and_compare(a)


@MODES
def test_batched_tokens_and_plain_weights_give_the_same(backend, mode):
    a = inputs(6, mode=mode, rope=True)
    want = run_and_compare(a)
    batched = {
        name: a[name].unflatten(0, (2, 3)) for name in ("token_x", "rope_sin", "rope_cos", "cache_index")
    }
    query, query_rope, *rest = ops.npu_mla_prolog_v3(**a | batched)
    assert torch.equal(query, want[0].unflatten(0, (2, 3)))
    assert torch.equal(query_rope, want[1].unflatten(0, (2, 3)))
    assert [x.shape for x in rest] == [(0,)] * 3


@pytest.mark.parametrize("mode", [0, 2])
@pytest.mark.parametrize("strided", [False, True], ids=["dense", "views"])
@pytest.mark.parametrize("tokens", [(1,), (21,), (0,), (1, 2), (3, 7), (2, 1), (2, 0)], ids=str)
def test_caches_without_pages_have_a_row_for_each_token(backend, tokens, strided, mode):
    a = inputs(math.prod(tokens), mode=mode, rope=True)
    want = run_and_compare(a)
    pool = torch.full((*(size + 1 for size in tokens), 1, 104), torch.nan, dtype=torch.bfloat16)
    rows = pool[tuple(slice(1, None) for _ in tokens)]
    kv, kr = (x if strided else x.contiguous() for x in (rows[..., :80], rows[..., 88:]))
    batched = {name: a[name].unflatten(0, tokens) for name in ("token_x", "rope_sin", "rope_cos")}
    caches = dict(
        kv_cache=kv, kr_cache=kr, cache_index=None, cache_mode="TND" if len(tokens) == 1 else "BSND"
    )
    got = ops.npu_mla_prolog_v3(**packed(a) | batched | caches)

    assert all(torch.equal(x, y.unflatten(0, tokens)) for x, y in zip(got[:2], want[:2], strict=True))
    for name, cache in (("kv_cache", kv), ("kr_cache", kr)):
        assert torch.equal(cache.flatten(0, -2), by_slot(a[name], "PA_BSND")[a["cache_index"]])
    assert not strided or (~pool.isnan()).sum() == kv.numel() + kr.numel()


@MODES
@pytest.mark.parametrize("tokens", [1, 19, 530])
def test_a_packed_query_has_both_parts(backend, tokens, mode):
    a = packed(inputs(tokens, (32, 32, 48, 2, 48, 16), mode=mode, rope=True))
    query, nothing, *_ = ops.npu_mla_prolog_v3(**a, pack_query=True)
    assert torch.equal(query, torch.cat(ops.npu_mla_prolog_v3(**a)[:2], dim=-1)) and nothing.shape == (0,)


def test_empty_angles_turn_rope_off(backend):
    a, empty = inputs(2), torch.empty(0, dtype=torch.bfloat16)
    got = ops.npu_mla_prolog_v3(**a | dict(rope_sin=empty, rope_cos=empty))[1]
    assert torch.equal(got, run_and_compare(a)[1])


def test_no_tokens(backend):
    a = inputs(0)
    assert ops.npu_mla_prolog_v3(**packed(a))[0].shape == (0, 2, 80)
    assert a["kv_cache"].isnan().all()


@MODES
def test_float32_runs_in_torch(monkeypatch, mode):
    monkeypatch.delenv("VLLM_ASCEND_K3_BACKEND", raising=False)
    run_and_compare(inputs(7, mode=mode, rope=True, dtype=torch.float32), tolerance=2e-6)


@pytest.mark.parametrize(("dtype", "columns"), [(torch.bfloat16, 16), (torch.int8, 32)])
def test_packing_puts_each_element_where_fractal_nz_has_it(dtype, columns):
    weight = torch.randint(-128, 128, (64, 48), generator=torch.Generator().manual_seed(0)).to(dtype).T
    nz = ops.pack_nz(weight)
    k, n = torch.meshgrid(torch.arange(48), torch.arange(64), indexing="ij")
    assert nz.is_contiguous()
    assert torch.equal(nz[n // columns, k // 16, k % 16, n % columns], weight)


@pytest.mark.parametrize(("mode", "dtype"), [(0, "bfloat16"), (2, "int8")])
def test_a_weight_that_the_first_release_packed(backend, mode, dtype):
    """The file has a matrix of each dtype, and what `pack_nz` of commit 1977995 made of it."""
    stored = load_file(Path(__file__).parents[2] / "support/stored/packed_nz_v1.safetensors")
    plain, nz = stored[f"{dtype}.plain"], stored[f"{dtype}.packed"]
    assert torch.equal(ops.pack_nz(plain), nz)
    a = inputs(3, (32, 32, 48, 1, 16, 16), mode=mode, weight_dkv_kr=plain)
    run_and_compare(a, prepare=lambda a: a | dict(weight_dkv_kr=nz))
