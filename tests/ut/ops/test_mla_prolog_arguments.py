"""What the MLA prolog refuses, and how torch's dispatcher and compiler see it."""

import pytest
import torch

from tests.support.ops.prolog_case import PAGE, inputs, packed, run_and_compare
from vllm_ascend_k3 import ops
from vllm_ascend_k3.ops.mla import ascendc


def bf16(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


PACKED_CACHE = bf16(2, PAGE, 1, 96)
# The weight mode, the argument that the error must name, its value, and any others.
BAD = [
    (0, "cache_mode", "PA_BLK_NZ"),
    (0, "cache_index", torch.arange(4), ("cache_mode", "TND")),
    (0, "kv_cache", bf16(5, 1, 80), ("cache_mode", "TND"), ("cache_index", None)),
    (0, "kv_cache", bf16(1, 1, 80).expand(4, -1, -1), ("cache_mode", "TND"), ("cache_index", None)),
    (0, "token_x", bf16(4, 160), ("cache_mode", "BSND"), ("cache_index", None)),
    (0, "weight_quant_mode", 3),
    (0, "weight_quant_mode", -1),
    (2, "kv_cache_quant_mode", 1),
    (2, "query_quant_mode", 1),
    (0, "ckvkr_repo_mode", 1),
    (0, "quant_scale_repo_mode", 1),
    (0, "tile_size", 64),
    (0, "rmsnorm_epsilon_cq", 1e-50),
    (0, "rmsnorm_epsilon_cq", 1e39),
    (0, "kr_cache", PACKED_CACHE[..., :16], ("kv_cache", PACKED_CACHE[..., 8:88])),
    (0, "kr_cache", PACKED_CACHE[..., 64:80], ("kv_cache", PACKED_CACHE[..., :80])),
    (0, "quant_scale_ckv", torch.ones(1)),
    (0, "quant_scale_ckr", torch.ones(1)),
    (0, "actual_seq_len", torch.ones(1)),
    (0, "k_nope_clip_alpha", torch.ones(1)),
    (0, "token_x", bf16(4, 176)),
    (0, "token_x", bf16(160)),
    (0, "token_x", torch.zeros(4, 160)),
    (2, "token_x", bf16(4, 160)),
    (0, "weight_dq", bf16(6, 10, 256)),
    (0, "weight_dq", bf16(160, 96).to("meta")),
    (1, "weight_uq_qr", bf16(96, 128)),
    (0, "weight_uq_qr", ops.pack_nz(bf16(128, 96))),
    (0, "weight_uk", bf16(96, 80)),
    (0, "weight_uk", bf16(2, 48, 80).double()),
    (0, "weight_dkv_kr", bf16(160, 80)),
    (0, "weight_dkv_kr", bf16(144, 96)),
    (0, "rmsnorm_gamma_cq", bf16(80)),
    (0, "rmsnorm_gamma_ckv", torch.ones(80)),
    (0, "rmsnorm_epsilon_cq", 0.0),
    (0, "rmsnorm_epsilon_ckv", torch.nan),
    (0, "qc_qr_scale", torch.inf),
    (0, "kc_scale", torch.nan),
    (0, "rope_sin", None),
    (0, "rope_cos", bf16(4, 8)),
    (0, "kv_cache", bf16(2, PAGE, 80)),
    (0, "kv_cache", bf16(0, PAGE, 1, 80)),
    (0, "kv_cache", bf16(1, PAGE, 1, 80).expand(2, -1, -1, -1)),
    (0, "kv_cache", bf16(2, PAGE, 1, 160)[..., ::2]),
    (0, "kr_cache", bf16(1, PAGE, 1, 16)),
    (0, "kr_cache", bf16(2, PAGE, 1, 32)[..., :16], ("cache_mode", "PA_NZ")),
    (0, "cache_index", None),
    (0, "cache_index", torch.arange(3)),
    (0, "cache_index", torch.zeros(4)),
    (1, "dequant_scale_x", torch.ones(4, 1)),
    (2, "dequant_scale_x", None),
    (2, "dequant_scale_x", torch.ones(1)),
    (2, "dequant_scale_w_dq", None),
    (1, "dequant_scale_w_uq_qr", torch.ones(1, 96)),
    (0, "dequant_scale_w_dkv_kr", torch.ones(1, 96)),
    (0, "smooth_scales_cq", torch.ones(96)),
    (1, "smooth_scales_cq", bf16(96)),
]


@pytest.mark.parametrize("bad", BAD, ids=lambda bad: bad[1])
def test_a_bad_argument_is_named_and_nothing_is_written(bad):
    mode, name, value, *others = bad
    a = packed(inputs(4, mode=mode, rope=True))
    with pytest.raises(ValueError, match=f"^{name}.*: got .*, expected "):
        ops.npu_mla_prolog_v3(**a | {name: value} | dict(others))
    assert a["kv_cache"].isnan().all() and a["kr_cache"].isnan().all()


@pytest.mark.parametrize("weight", [bf16(24, 16), bf16(16, 24), bf16(16, 16).char(), bf16(1, 1, 16, 16)])
def test_only_whole_fractals_are_packed(weight):
    with pytest.raises(ValueError, match=r"^weight: got shape"):
        ops.pack_nz(weight)


BEYOND_THE_KERNEL = [
    ((72, 32, 32, 1, 32, 32), 0, "the hidden width is 72"),
    ((65536, 16, 16, 1, 16, 16), 0, "the hidden width is 65536"),
    ((48, 32, 32, 1, 32, 32), 2, "the hidden width is 48"),
    ((32, 48, 32, 1, 32, 32), 1, "the query's rank is 48"),
    ((32, 4112, 32, 1, 32, 32), 0, "the query's rank is 4112"),
    ((32, 32, 24, 1, 32, 32), 0, "a token's cached width is 56"),
    ((32, 32, 4096, 1, 32, 32), 0, "a token's cached width is 4128"),
    ((32, 32, 32, 1, 20, 32), 0, "a head's absorbed width is 20"),
    ((32, 32, 32, 1, 32, 144), 0, "a head's RoPE width is 144"),
    ((32, 32, 32, 3, 32, 16), 1, "the width of all heads is 144"),
    ((32, 32, 32, 1024, 32, 32), 0, "the width of all heads is 65536"),
]


@pytest.mark.parametrize(("widths", "mode", "reason"), BEYOND_THE_KERNEL)
def test_other_widths_go_to_torch_unless_ascendc_is_named(monkeypatch, widths, mode, reason):
    a = inputs(2, widths, mode=mode)
    monkeypatch.setenv("VLLM_ASCEND_K3_BACKEND", "ascendc")
    with pytest.raises(ValueError, match=reason):
        ops.npu_mla_prolog_v3(**a)
    monkeypatch.delenv("VLLM_ASCEND_K3_BACKEND")
    run_and_compare(a, prepare=dict)


@pytest.mark.parametrize(("widths", "mode", "reason"), BEYOND_THE_KERNEL)
@pytest.mark.parametrize("twin_backend", ["ascendc-a3"], indirect=True)
def test_the_tiling_refuses_those_widths_too(twin_backend, monkeypatch, widths, mode, reason):
    """As a caller of the aclnn function would meet it."""
    monkeypatch.setattr(ascendc, "mla_prolog_v3_unsupported_reason", lambda **_: None)
    monkeypatch.setattr(ascendc, "pack_nz", torch.clone)
    with pytest.raises(RuntimeError, match="sizes: expected"):
        ops.npu_mla_prolog_v3(**inputs(2, widths, mode=mode))


@pytest.mark.parametrize(("mode", "cache_mode"), [(0, "PA_BSND"), (2, "PA_BSND"), (0, "TND")])
@pytest.mark.parametrize("backend", ["ascendc-a3", "torch"], indirect=True)
def test_opcheck(backend, mode, cache_mode):
    a = packed(inputs(3, mode=mode, rope=mode == 2, query_norm_flag=mode == 2, cache_mode=cache_mode))
    if cache_mode == "TND":
        a |= dict(kv_cache=bf16(3, 1, 80), kr_cache=bf16(3, 1, 16), cache_index=None)
    a["kv_cache"].zero_(), a["kr_cache"].zero_()
    results = torch.library.opcheck(torch.ops.vllm_ascend_k3.npu_mla_prolog_v3, (), a)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["ascendc-a3"], indirect=True)
def test_a_compiled_function_writes_both_parts_of_one_cache(backend):
    a = packed(inputs(3))

    def step(cache):
        return ops.npu_mla_prolog_v3(**a | dict(kv_cache=cache[..., :80], kr_cache=cache[..., 80:]))[0]

    got, want = bf16(2, PAGE, 1, 96), bf16(2, PAGE, 1, 96)
    assert torch.equal(torch.compile(step, backend="aot_eager", fullgraph=True)(got), step(want))
    assert torch.equal(got, want) and got.any(-1).sum() == 3


def test_a_million_tokens_need_the_workspace_of_two_windows(twin_backend, monkeypatch):
    class Asked(Exception):
        pass

    def allocate(size, **options):
        raise Asked(size)

    def workspace(tokens):
        a = inputs(1, (16, 16, 16, 1, 16, 16), token_x=bf16(tokens, 16), cache_index=torch.arange(tokens))
        with pytest.raises(Asked) as asked:
            ops.npu_mla_prolog_v3(**a)
        return asked.value.args[0]

    # The launcher asks for its workspace between tiling and launch.
    monkeypatch.setattr(torch, "empty", allocate)
    assert workspace(64) < workspace(2048) == workspace(2**20)
