"""New weights for a running engine, whose graphs hold the addresses of the old ones."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.support.ascend.engine import AS_RELEASED, Engine, errors, forked, loaded_worker
from tests.support.ascend.npu.graph import Graph
from tests.support.formats import quantized
from tests.support.k3_reference import ReferenceK3
from tests.support.published import MEAN_ERROR
from tests.support.reloading import scrambled
from vllm_ascend_k3.cli.demo import PROMPT
from vllm_ascend_k3.fixtures import MODEL, drafts
from vllm_ascend_k3.fixtures.multimodal import write_multimodal_checkpoint

pytestmark = pytest.mark.usefixtures("worker_imports")


def lose_what_a_deep_sleep_discards(worker):
    """A sleep keeps every address. At level 1 it keeps the values too, and at level 2 all but these."""
    lost = worker._discardable_parameters(worker.model_runner.model)
    for parameter in worker._get_sleep_parameters(worker.model_runner.model).values():
        if parameter.untyped_storage().data_ptr() in lost:
            parameter.untyped_storage().fill_(0x7F)


def derived_tensors(worker):
    layers = worker.model_runner.model.language_model.model.layers
    delta, latent = layers[0].self_attn, layers[2].self_attn.impl
    draft = worker.get_draft_model()
    scales = {
        f"{layer}.{name}": value
        for layer, module in layers.named_modules()
        for name, value in (vars(module) | module._parameters).items()
        if name.endswith("_fp32")
    }
    tensors = (
        vars(latent.prolog)
        | scales
        | {
            "gate": latent.gate_weight,
            "conv_taps": delta.conv_taps,
            "norm_weight": delta.norm_weight,
            "draft's embedding": draft.model.embed_tokens.weight,
            "draft's head": draft.lm_head.weight,
        }
    )
    return {name: tensor for name, tensor in tensors.items() if isinstance(tensor, torch.Tensor)}


@pytest.mark.parametrize(
    "format",
    [
        pytest.param("w4a8", marks=pytest.mark.chips("a3")),
        pytest.param("w8a8", marks=[pytest.mark.chips("a3"), pytest.mark.long]),
        pytest.param("bf16", marks=[pytest.mark.chips("a5"), pytest.mark.long]),
    ],
)
@forked
def test_derived_tensors_follow_in_place(tmp_path, format):
    released = write_multimodal_checkpoint(tmp_path / "released", MODEL)
    model = quantized(released, tmp_path / "rotated", format, rotate=True)
    worker = loaded_worker(
        model,
        speculative_config={"method": "dspark", "num_speculative_tokens": 5, "model": str(drafts.DSPARK_MLA)},
        quantization="ascend",
        sleep_preserve_parameter_names=["draft.*"],
        **AS_RELEASED,
    )
    captured = derived_tensors(worker)
    first = {name: (tensor.data_ptr(), tensor.clone()) for name, tensor in captured.items()}

    def unchanged():
        now = derived_tensors(worker)
        assert all(now[name].data_ptr() == address for name, (address, _) in first.items())
        return {name for name, (_, values) in first.items() if torch.equal(now[name], values)}

    worker.reload_weights(weights_path=str(scrambled(model, tmp_path / "other")))
    assert unchanged() <= {"q_gamma", "kv_gamma"}  # QuaRot has made these all ones.
    lose_what_a_deep_sleep_discards(worker)
    worker.reload_weights(weights_path=str(model))
    assert unchanged() == first.keys()


class Trainer:
    """A weight transfer engine that reloads as vllm-ascend's do, and reads a file for each chunk."""

    def __init__(self, worker):
        self.model, self.config, self.device = worker.get_model(), worker.model_config, worker.device

    def start_weight_update(self):
        from vllm.model_executor.model_loader.reload import start_reload

        start_reload(self.model)

    def update_weights(self, chunk):
        self.model.load_weights(load_file(chunk["file"]).items())

    def finish_weight_update(self):
        from vllm.model_executor.model_loader.reload import finish_reload

        finish_reload(self.model, self.config, self.device)

    def reset_weight_update_target(self):
        pass


@pytest.mark.chips("a3")
@forked
def test_scales_follow_a_trainers_update_and_a_reload_in_kernel_format(tmp_path):
    folder = quantized(MODEL, tmp_path / "k3", "w4a8")
    worker = loaded_worker(folder, quantization="ascend", additional_config={"weight_nz_mode": 0})
    model = worker.get_model()
    parameters = [(name, value.detach().clone()) for name, value in model.named_parameters()]

    def scales():
        modules, prolog = model.named_modules(), model.model.layers[2].self_attn.impl.prolog
        found = {name: x.weight_scale_fp32 for name, x in modules if hasattr(x, "weight_scale_fp32")}
        return found | {"prolog": prolog.up_q_scales}

    captured = scales()
    first = {name: tensor.clone() for name, tensor in captured.items()}

    def unchanged():
        assert all(tensor is captured[name] for name, tensor in scales().items())
        return {name for name, tensor in captured.items() if torch.equal(tensor, first[name])}

    worker.weight_transfer_engine = Trainer(worker)
    worker.start_weight_update()
    worker.update_weights({"file": scrambled(folder, tmp_path / "other") / "quant_model_weights.safetensors"})
    worker.finish_weight_update()
    assert len(first) > 1 and not unchanged()
    with torch.no_grad():
        worker.reload_weights(iter(parameters), is_checkpoint_format=False)
    assert unchanged() == first.keys()


@pytest.mark.chips("a5")
@forked
def test_mx_weights_are_refused_before_any_is_touched(tmp_path):
    worker = loaded_worker(quantized(MODEL, tmp_path / "mx", "w4a8-mxfp"), quantization="ascend")
    before = dict(worker.get_model().named_parameters())
    with pytest.raises(ValueError, match=r"cannot reload MXFP. weights, which model\.layers\.0"):
        worker.reload_weights()
    assert all(tensor is before[name] for name, tensor in worker.get_model().named_parameters())


@pytest.mark.long
@pytest.mark.parametrize("mode", ["layerwise", "direct"])
@forked
def test_graphs_and_the_prefix_cache_give_the_new_outputs(tiny_k3, tmp_path, monkeypatch, mode):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    served = scrambled(tiny_k3, tmp_path / "served")
    engine = Engine(served, compilation_config={"cudagraph_capture_sizes": [2]}, max_num_seqs=2)
    prompts = [PROMPT.encode(), (PROMPT.encode() * 20)[: engine.runner.cache_config.mamba_block_size + 9]]
    engine.generate(prompts, 1)

    shutil.copytree(tiny_k3, served, dirs_exist_ok=True)
    engine.llm.collective_rpc(lose_what_a_deep_sleep_discards)
    engine.llm.collective_rpc("reload_weights")
    replays, results = Graph.replays, engine.generate(prompts, 8)
    assert max(errors(result, ReferenceK3(tiny_k3)).mean() for result in results) < MEAN_ERROR
    assert Graph.replays > replays and not results[1].num_cached_tokens
