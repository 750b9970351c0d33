"""An A5's recommended decode: FlashMLA, with the MXFP8 projections of ModelSlim's checkpoint."""

import os

import pytest
import torch

from tests.support.ascend import flash_mla
from tests.support.ascend.engine import Engine, forked
from tests.support.ascend.speculation import allow_strided_draft_cache, generate_across_a_block, speculation
from tests.support.cache_scales import add_cache_scales
from tests.support.formats import Served
from tests.support.k3_reference import ReferenceK3
from vllm_ascend_k3 import ops

pytestmark = [pytest.mark.chips("a5"), pytest.mark.usefixtures("worker_imports")]

# The mock has no products of quantised experts.
ATTENTION_IN_MXFP8 = Served("w4a8-mxfp", keep_float=r"\.(block_sparse_moe|mlp)\.")


@pytest.mark.long
@forked
def test_mxfp8_projections_with_drafts(tiny_k3, tmp_path):
    allow_strided_draft_cache()
    flash_mla.allow_heads(4)
    plain, options, _ = speculation("dspark", tiny_k3, tmp_path)
    model = ATTENTION_IN_MXFP8.write(plain, tmp_path / "mxfp8")
    options |= {"quantization": "ascend", "compilation_config": {"cudagraph_capture_sizes": [18]}}
    engine, reference = Engine(model, max_num_seqs=3, **options), ReferenceK3(model)
    generate_across_a_block(engine, reference)
    [rank] = engine.ranks()
    others = {layer for (_, layer), served_by in rank.layers.items() if served_by != "ours"}
    assert others <= {"kda_sublayer"} and rank.flash_mla == {True}  # That layer takes no MXFP8.
    assert rank.kinds >= {"prefill+drafts", "drafts+padding"} and rank.replays

    layers = engine.runner.model.language_model.model.layers
    assert layers[0].self_attn.in_proj_qkvgfab.weight.dtype == torch.float8_e4m3fn
    prolog = layers[2].self_attn.impl.prolog
    for packed, name in (
        (prolog.down_q, "q_a_proj"),
        (prolog.down_kv, "kv_a_proj_with_mqa"),
        (prolog.up_q, "q_b_proj"),
    ):
        exact = reference.w[f"model.layers.2.self_attn.{name}.weight"]
        assert torch.equal(exact.bfloat16().double(), exact)
        assert torch.equal(packed, ops.pack_nz(exact.T.bfloat16()))


@pytest.mark.long
@forked
def test_vllm_ascend_cannot_give_k3_an_fp8_cache(tiny_k3, tmp_path):
    """Presets refuse one for this reason. Its writer for K3's prompts would ignore the cache's scale too."""
    os.environ["VLLM_ASCEND_K3_LAYERS"] = "stock"
    model = add_cache_scales(ATTENTION_IN_MXFP8.write(tiny_k3, tmp_path / "mxfp8"))
    with pytest.raises(ValueError, match="Combined hybrid K/V cache requires matching K/V dtypes"):
        Engine(model, quantization="ascend", kv_cache_dtype="fp8", enforce_eager=True)
