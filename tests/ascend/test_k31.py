"""K3.1 has K3's KDA layers, and an indexer that chooses the keys of each MLA query.

The demo model gets a random indexer that may choose more keys than there are, so that its MLA stays dense.
"""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.ascend.engine import AS_RELEASED, Engine, forked, loaded_worker, our_log
from tests.support.ascend.speculation import generate_across_a_block, speculation
from tests.support.k3_reference import ReferenceK3
from vllm_ascend_k3.fixtures.multimodal import write_multimodal_checkpoint

pytestmark = [pytest.mark.chips("a3"), pytest.mark.usefixtures("worker_imports")]

HEADS, DIM = 32, 128
INDEXER = {"dsa_layers": [3], "index_topk": 2048, "index_num_heads": HEADS, "index_head_dim": DIM}


def add_indexer(folder):
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["KimiK31ForConditionalGeneration"], "model_type": "kimi_k31"}
    (text := config["text_config"])["dsa_config"] = INDEXER | {"index_k_norm_type": "layernorm"}
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {
        "wq_b.weight": (HEADS * DIM, text["q_lora_rank"]),
        "wk.weight": (DIM, text["hidden_size"]),
        "weights_proj.weight": (HEADS, text["hidden_size"]),
        "k_norm.weight": (DIM,),
        "k_norm.bias": (DIM,),
    }
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    torch.manual_seed(0)
    for name, shape in shapes.items():
        tensors[f"language_model.model.layers.2.self_attn.indexer.{name}"] = torch.randn(shape).bfloat16()
    # With an unquantised cache, vllm-ascend's sparse MLA passes the last 64 channels of each key through its
    # rotary operator, and not those of the query. A query with zeros there is right whatever the key has.
    up = tensors["language_model.model.layers.2.self_attn.q_b_proj.weight"]
    up.unflatten(0, (text["num_attention_heads"], -1))[:, text["qk_nope_head_dim"] :] = 0
    save_file(tensors, folder / "model.safetensors")


@forked
def test_its_kda_layers_are_ours_and_its_mla_is_not(tiny_k3, tmp_path):
    add_indexer(model := write_multimodal_checkpoint(tmp_path, tiny_k3))
    log = our_log()
    text = loaded_worker(model, **AS_RELEASED).model_runner.model.language_model
    outcomes = dict(line.split(" of K3ForCausalLM: ") for line in log)
    assert outcomes["kda"] == outcomes["state_copy"] == "ours" and "this is K3.1" in outcomes["mla_prolog"]
    assert text.model.layers[2].self_attn.kv_a_layernorm.variance_epsilon == text.config.rms_norm_eps


@pytest.mark.long
@pytest.mark.parametrize("ranks", [1, 2])
@forked
def test_steps_with_drafts(tiny_k3, tmp_path, ranks):
    model, options, _ = speculation("dspark", tiny_k3, tmp_path)
    add_indexer(model)
    options |= {"tensor_parallel_size": ranks, "enable_expert_parallel": ranks > 1}
    if ranks > 1:  # The long prompt is then not cut. It must miss the first step, and fit beside the drafts.
        options["max_num_batched_tokens"] = 144
    engine = Engine(model, compilation_config={"cudagraph_capture_sizes": [18]}, max_num_seqs=3, **options)
    generate_across_a_block(engine, ReferenceK3(model))
    for rank in engine.ranks():
        assert rank.kinds >= {"prefill+drafts", "drafts+padding"} and rank.replays
        assert rank.operators >= {"chunk_kda_fwd", "kda_decode", "state_copy"}
        assert "mla_prolog_v3" not in rank.operators
