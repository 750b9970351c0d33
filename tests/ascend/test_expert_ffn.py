"""The layer `expert_ffn` in vllm-ascend's runner, on a rotated W4A8 checkpoint, against the float64 model."""

import json
import os
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.ascend.engine import TEXT, Engine, errors, forked, loaded_worker, our_log
from tests.support.formats import quantized
from tests.support.k3_reference import ReferenceK3
from tests.support.reloading import scrambled
from vllm_ascend_k3.fixtures import MODEL

pytestmark = [pytest.mark.usefixtures("worker_imports"), pytest.mark.chips("a3")]

OPTIONS = {"compilation_config": {"cudagraph_capture_sizes": [4]}, "max_num_batched_tokens": 32}
# Three decodes leave a row of padding. Under expert parallelism, the long prompt takes the all-to-all.
PROMPTS, TOKENS = [TEXT[:3], TEXT[:30], TEXT[:5]], [5, 4, 5]


def serve(folder, ranks=1, expert_ranks=1, **options):
    os.environ["VLLM_ASCEND_K3_LAYERS"] = "kda,expert_ffn"
    engine = Engine(folder, quantization="ascend", tensor_parallel_size=ranks, **OPTIONS | options)
    reference = ReferenceK3(folder, ranks=ranks, expert_ranks=expert_ranks)
    assert torch.cat([errors(x, reference) for x in engine.generate(PROMPTS, TOKENS)]).mean() < 0.03
    for rank in engine.ranks():
        assert rank.layers["K3ForCausalLM", "expert_ffn"] == "ours" and "expert_ffn" in rank.operators
        assert "decode+padding" in rank.kinds and rank.replays
    return engine


@pytest.mark.long
@forked
def test_expert_and_sequence_parallelism(tmp_path, monkeypatch):
    """With both ways to dispatch the tokens."""
    from vllm_ascend.ops.fused_moe import token_dispatcher

    def noting(kind):
        dispatch = kind.token_dispatch

        def noted(self, token_dispatch_input):
            (tmp_path / kind.__name__).touch()
            return dispatch(self, token_dispatch_input)

        monkeypatch.setattr(kind, "token_dispatch", noted)

    noting(token_dispatcher.TokenDispatcherWithMC2)
    noting(token_dispatcher.TokenDispatcherWithAll2AllV)
    serve(quantized(MODEL, tmp_path / "k3", "w4a8", rotate=True), 2, enable_expert_parallel=True)
    assert len(list(tmp_path.glob("TokenDispatcher*"))) == 2


def with_wider_experts(source, folder):
    """The same function from experts of twice the width, whose two halves differ."""
    tensors = {name: x for path in source.glob("*.safetensors") for name, x in load_file(path).items()}
    for name, x in tensors.items():
        if name.endswith((".w1.weight", ".w3.weight")):
            tensors[name] = torch.cat([x, x.flip(0)])
        if name.endswith(".w2.weight"):
            tensors[name] = torch.cat([x / 4, x.flip(1) * 3 / 4], dim=1)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"moe_intermediate_size": 128, "num_shared_experts": 1})
    )
    for path in source.glob("tokenizer*"):
        shutil.copy(path, folder)
    return folder


@pytest.mark.long
@forked
def test_tensor_parallelism_splits_each_expert_and_its_bias(tiny_k3, tmp_path):
    serve(quantized(with_wider_experts(tiny_k3, tmp_path), tmp_path / "k3", "w4a8", rotate=True), 2, 2)


def routed_experts(worker):
    return worker.get_model().model.layers[1].mlp.experts.routed_experts


@forked
def test_it_gives_what_stock_does_and_follows_a_reload_in_place(tmp_path):
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm_ascend.ops.fused_moe.dataclass.moe_mlp import MoEMlpComputeInput
    from vllm_ascend.ops.fused_moe.dataclass.moe_quant import MoEQuantParams
    from vllm_ascend.ops.fused_moe.moe_mlp import apply_moe_mlp

    from vllm_ascend_k3.platforms.ascend.expert_ffn import FusedExperts

    os.environ["VLLM_ASCEND_K3_LAYERS"] = "situ,expert_ffn"
    folder, log = quantized(MODEL, tmp_path / "k3", "w4a8", rotate=True), our_log()
    stock, pack = torch.nn.Module(), FusedExperts.process_weights_after_loading

    def pack_both(scheme, layer):
        """The first layer's weights also go through vllm-ascend's own packing."""
        if not list(stock.parameters()):
            for name, value in layer.named_parameters(recurse=False):
                setattr(stock, name, torch.nn.Parameter(value.clone(), requires_grad=False))
            super(FusedExperts, scheme).process_weights_after_loading(stock)
        address = layer.w13_weight.data_ptr()
        pack(scheme, layer)
        assert layer.w13_weight.data_ptr() == address

    FusedExperts.process_weights_after_loading = pack_both
    worker = loaded_worker(folder, quantization="ascend")
    assert sorted(log) == [
        "expert_ffn of K3ForCausalLM: ours",
        "situ of K3ForCausalLM: unused, because expert_ffn includes it",
    ]
    ours = routed_experts(worker)
    scheme = ours.quant_method.quant_method
    theirs = object.__new__(FusedExperts.__base__)
    vars(theirs).update(vars(scheme))

    x = torch.randn(7, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
    counts = torch.tensor([2, 0, 4, 0, 0, 0, 0, 1])
    work = MoEMlpComputeInput(
        x, counts, 1, None, None, None, MoEQuantParams(), False, ours, MoEActivation.SITU
    )
    work = replace(work, activation_situ_beta=4.0, activation_situ_linear_beta=25.0)

    def run(method, **changes):
        return apply_moe_mlp(replace(work, hidden_states=x.clone(), **changes), method)[0].float()

    first, want = run(scheme), run(theirs, layer=stock)
    assert (first - want).norm() < 0.005 * want.norm()
    assert torch.equal(run(scheme, group_list=counts.cumsum(0), group_list_type=0), first)

    addresses = {name: value.data_ptr() for name, value in ours.named_parameters()}
    worker.reload_weights(weights_path=str(scrambled(folder, tmp_path / "other")))
    assert not torch.equal(run(scheme), first)
    worker.reload_weights(weights_path=str(folder))
    assert torch.equal(run(scheme), first)
    assert addresses == {name: value.data_ptr() for name, value in ours.named_parameters()}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        pytest.param({"tensor_parallel_size": 2}, "128 by 32", marks=pytest.mark.long),
        pytest.param(
            {"tensor_parallel_size": 2, "enable_expert_parallel": True, "enable_eplb": True},
            "EPLB",
            marks=pytest.mark.long,
        ),
        pytest.param(
            {
                "tensor_parallel_size": 2,
                "enable_expert_parallel": True,
                "additional_config": {"enable_fused_mc2": 1},
            },
            "enable_fused_mc2",
            marks=pytest.mark.long,
        ),
    ],
)
@forked
def test_a_server_that_it_cannot_serve_stops_before_it_reads_a_weight(tmp_path, options, reason):
    os.environ["VLLM_ASCEND_K3_LAYERS"] = "expert_ffn"
    with pytest.raises(ValueError, match=f"names expert_ffn, .*{reason}"):
        loaded_worker(quantized(MODEL, tmp_path / "k3", "w4a8"), quantization="ascend", **options)
