"""`MlaProlog` hands each weight, scale and angle to the right operand."""

import pytest

from tests.support.ops import prolog_case
from vllm_ascend_k3.layers.mla_prolog import MlaProlog

WEIGHTS = ("dq", "dkv_kr", "uq_qr")


# With int8, the query's latent is rounded to 8 bits on the way.
@pytest.mark.parametrize(("mode", "tolerance"), [(0, prolog_case.QUERY_TOLERANCE), (2, 0.02)])
def test_a_rotating_layer(mode, tolerance):
    a = prolog_case.inputs(5, mode=mode, rope=True)
    prolog = MlaProlog.pack(
        *(a[f"weight_{name}"].T for name in WEIGHTS),
        *(a[name] for name in ("weight_uk", "rmsnorm_gamma_cq", "rmsnorm_gamma_ckv")),
        1e-5,
        *(a[f"dequant_scale_w_{name}"] for name in WEIGHTS if mode),
    )
    queries = prolog(
        *(a[name] for name in ("token_x", "kv_cache", "kr_cache", "cache_index")),
        hidden_scales=a.get("dequant_scale_x"),
        sin=a["rope_sin"],
        cos=a["rope_cos"],
    )
    latent, *keys = prolog_case.latents(a)
    for got, want in zip(queries, prolog_case.queries(a, latent), strict=True):
        prolog_case.assert_rows_close(got, want, tolerance)
    for name, want in zip(("kv_cache", "kr_cache"), keys, strict=True):
        got = prolog_case.by_slot(a[name], "PA_BSND")[a["cache_index"]]
        prolog_case.assert_rows_close(got, want, prolog_case.ONE_ROUNDING)
