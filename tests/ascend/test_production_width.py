"""KDA, MLA and MoE layers at hidden size 7168 and a TP16 rank's six MLA heads, through the real runner.

Only at such widths does vllm-ascend give a draft its strided cache.
"""

import json
import os
import shutil

import pytest
import torch
from torch.nn.functional import rms_norm

from tests.support.ascend.engine import AS_RELEASED, Engine, errors, forked
from tests.support.ascend.environment import mocked_chip
from tests.support.ascend.npu.attention import rotate
from tests.support.formats import quantized
from tests.support.k3_reference import ReferenceK3
from tests.support.ops.prolog_case import QUERY_TOLERANCE, assert_rows_close
from tests.support.random_k3 import TP16_MLA, write_checkpoint
from vllm_ascend_k3 import ops
from vllm_ascend_k3.fixtures.drafts import DSPARK_MLA
from vllm_ascend_k3.fixtures.multimodal import write_multimodal_checkpoint
from vllm_ascend_k3.platforms.ascend import support

pytestmark = pytest.mark.usefixtures("worker_imports")

KDA = {"num_heads": 2, "short_conv_kernel_size": 4, "kda_layers": [1], "full_attn_layers": [2]}
# With 16 tokens a step, the last prompt is still being read while the others decode.
PROMPTS = [range(3), range(10, 15), range(20, 40)]
OPTIONS = {"max_num_batched_tokens": 16, "max_model_len": 256, "enable_prefix_caching": False}


@pytest.fixture
def wide(tmp_path):
    fields = {"num_hidden_layers": 2, "intermediate_size": 64}
    return write_checkpoint(tmp_path, mxfp4=False, kda=KDA, **fields, **TP16_MLA)


def assert_right(results, folder, bound):
    reference = ReferenceK3(folder)
    mean = torch.cat([errors(result, reference) for result in results]).mean()
    assert mean < bound
    launched = {operator for operator, backend in ops.launch_counts() if backend == "ascendc"}
    assert launched >= {"chunk_kda_fwd", "kda_decode", "mla_prolog_v3"}
    assert ("kda_sublayer" in launched) == (mocked_chip() == "a3")


@pytest.mark.chips("a3")
@forked
def test_int8_projections_as_in_the_w4a8_checkpoint(wide, tmp_path_factory):
    folder = quantized(wide, tmp_path_factory.mktemp("wide") / "w4a8", "w4a8")
    graphs = {"cudagraph_capture_sizes": [4]}
    engine = Engine(folder, quantization="ascend", compilation_config=graphs, **OPTIONS)
    layers = engine.runner.model.model.layers
    assert (
        layers[0].self_attn.uses_mixed_projection and layers[1].self_attn.impl.prolog.up_q.dtype == torch.int8
    )
    assert_right(engine.generate(PROMPTS, [4, 4, 3]), folder, 0.03)
    assert engine.kinds >= {"prefill", "prefill+decode", "decode+padding"}


def with_experts(folder, mxfp4):
    """The released latent and a TP16 rank's KDA heads, with few and narrow experts."""
    fields = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "attn_res_block_size": 1}
    fields |= {"routed_expert_hidden_size": 3584, "moe_intermediate_size": 192, "intermediate_size": 64}
    fields |= {"num_experts": 8, "num_experts_per_token": 4, "num_shared_experts": 2}
    fields |= {"activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0, "routed_scaling_factor": 1.0}
    return write_checkpoint(folder, mxfp4=mxfp4, kda=KDA | {"num_heads": 6}, **fields, **TP16_MLA)


class Reference(ReferenceK3):
    def moe(self, at, x):
        """Notes by how much each token's last expert beats the next one."""
        scores = self.linear(f"{at}.gate", x).sigmoid() + self.w[f"{at}.gate.e_score_correction_bias"]
        best = scores.topk(self.config["num_experts_per_token"] + 1).values
        self.margins = best[:, -2] - best[:, -1]
        return super().moe(at, x)


def assert_all_layers_right(folder, reference, layers, operators, **options):
    os.environ["VLLM_ASCEND_K3_LAYERS"] = ",".join(layers)
    engine = Engine(folder, compilation_config={"cudagraph_capture_sizes": [4]}, **OPTIONS | options)
    found = []
    for result in engine.generate(PROMPTS, [4, 4, 3]):
        error = errors(result, reference)
        # With a near tie, bfloat16 may choose the other expert. In the last layer, that affects one token.
        found += error[reference.margins[-len(error) :] > 2**-8].tolist()
    assert len(found) >= 9 and sum(found) / len(found) < 0.03
    (rank,) = engine.ranks()
    # Prefix caching would copy no state, since these prompts fill no block.
    assert rank.layers == {("K3ForCausalLM", x): "unused" if x == "state_copy" else "ours" for x in layers}
    launched = {operator for operator, backend in ops.launch_counts() if backend == "ascendc"}
    attention = {"chunk_kda_fwd", "kda_decode", "kda_sublayer", "mla_prolog_v3"}
    assert launched >= attention | {"attn_res_fwd", "moe_front", "moe_tail", *operators}
    assert engine.kinds >= {"prefill", "prefill+decode", "decode+padding"} and rank.replays


@pytest.mark.long
@pytest.mark.chips("a3")
@forked
def test_all_layers_together_in_w4a8_with_quarot(tmp_path):
    folder = quantized(with_experts(tmp_path, mxfp4=False), tmp_path / "w4a8", "w4a8", rotate=True)
    layers, operators = [*support.DEFAULT_LAYERS, "expert_ffn"], {"expert_ffn", "dequant_situ_quant"}
    assert_all_layers_right(folder, Reference(folder), layers, operators, quantization="ascend")
    shutil.rmtree(tmp_path)  # pytest would keep its hundreds of megabytes.


@pytest.mark.long
@pytest.mark.chips("a5")
@forked
def test_all_layers_together_in_mxfp4(tmp_path):
    folder = with_experts(tmp_path, mxfp4=True)
    layers, operators = [*support.DEFAULT_LAYERS, "situ"], {"situ_mx_quant", "situ_and_mul"}
    assert_all_layers_right(folder, Reference(folder, mxfp8_activations=True), layers, operators)
    shutil.rmtree(tmp_path)


def watch_prolog(attention, seen):
    """Holds each call of a draft's prolog against its layer's weights."""
    impl, absorb = attention.impl, attention.impl.absorb
    down, up, up_kv = (x.weight.float() for x in (impl.fused_qkv_a_proj, impl.q_proj, impl.kv_b_proj))

    def normed(x, norm):
        return rms_norm(x, norm.weight.shape, norm.weight.float(), norm.variance_epsilon)

    def watched(hidden, angles, cache, slots):
        query, query_rope = absorb(hidden, angles, cache, slots)
        sin, cos = (x.view(-1, 1, 64)[: len(hidden)].float() for x in angles)
        latent, key, rope = (hidden.float() @ down.T).split([1536, 512, 64], dim=-1)
        latent = normed(latent, impl.q_a_layernorm).bfloat16().float()
        nope, q_rope = (latent @ up.T).view(-1, 6, 192).split([128, 64], dim=-1)
        up_k = up_kv.view(6, 256, 512)[:, :128]
        assert_rows_close(query, torch.einsum("thd,hdl->thl", nope, up_k).double(), QUERY_TOLERANCE)
        assert_rows_close(query_rope, rotate(q_rope, cos, sin).double(), QUERY_TOLERANCE)
        live = slots[: len(hidden)] >= 0
        keys = normed(key, impl.kv_a_layernorm)[:, None], rotate(rope[:, None], cos, sin)
        for pages, want in zip(cache, keys, strict=True):
            at = slots[: len(hidden)][live].long()
            assert_rows_close(
                pages[at // pages.shape[1], at % pages.shape[1]], want[live].double(), QUERY_TOLERANCE
            )
        seen.append((cache[0].is_contiguous(), int(live.sum())))
        return query, query_rope

    impl.absorb = watched


@pytest.mark.chips("a5")
@forked
def test_plain_weights_with_a_rotating_draft_on_the_strided_cache(wide, tmp_path_factory):
    draft = tmp_path_factory.mktemp("draft")
    config = json.loads((DSPARK_MLA / "config.json").read_text()) | TP16_MLA
    config |= {"num_hidden_layers": 1, "vocab_size": 300, "draft_vocab_size": 300, "target_layer_ids": [0]}
    config |= {"target_hidden_size": 7168, "target_num_hidden_layers": 2, "num_target_layers": 1}
    (draft / "config.json").write_text(json.dumps(config))
    speculation = {"method": "dspark", "num_speculative_tokens": 2, "model": str(draft)}
    speculation["draft_load_config"] = {"load_format": "dummy"}
    model = write_multimodal_checkpoint(tmp_path_factory.mktemp("released"), wide)
    engine = Engine(model, speculative_config=speculation, enforce_eager=True, **OPTIONS, **AS_RELEASED)
    seen = []
    watch_prolog(engine.runner.speculator.model.model.layers[0].self_attn, seen)
    assert_right(engine.generate(PROMPTS, [3, 3, 2]), wide, 0.03)
    assert seen and not any(dense for dense, _ in seen)
    assert engine.kinds >= {"prefill", "prefill+drafts", "drafts"}
