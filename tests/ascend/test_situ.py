"""Our SiTU in vllm-ascend's routed experts, against its own unfused steps."""

import os
from types import SimpleNamespace

import pytest
import torch

from tests.support.ascend.engine import forked, loaded_worker, our_log
from tests.support.ascend.npu.libraries import DEFINITIONS
from tests.support.formats import quantized
from vllm_ascend_k3 import ops

pytestmark = pytest.mark.usefixtures("worker_imports")


@forked
def test_when_chosen_it_follows_the_first_matmul(chip, tiny_k3, tmp_path):
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm_ascend.ops.fused_moe import moe_mlp

    os.environ["VLLM_ASCEND_K3_LAYERS"] = "situ"
    folder = quantized(tiny_k3, tmp_path / "k3", {"a3": "w4a8", "a5": "w4a8-mxfp"}[chip])
    log = our_log()
    worker = loaded_worker(folder, quantization="ascend")
    assert log == ["situ of K3ForCausalLM: ours"]

    # Here the first matmul gives known values, and the second hands its input back.
    gate_up = 8 * torch.randn(7, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
    DEFINITIONS["torch_npu.npu_grouped_matmul"] = lambda **arguments: [gate_up]
    experts = worker.model_runner.model.model.layers[1].mlp.experts.routed_experts
    scheme = experts.quant_method.quant_method
    scheme.apply_gmm2 = lambda work, values, scales: (values, scales)
    rows = torch.zeros(7, 128, dtype=torch.int8 if chip == "a3" else torch.float8_e4m3fn)
    work = SimpleNamespace(
        layer=experts,
        hidden_states=rows,
        dynamic_scale=torch.ones(7) if chip == "a3" else torch.ones(7, 2, 2, dtype=torch.uint8),
        group_list=torch.tensor([2, 0, 4, 0, 0, 0, 0, 1]),
        group_list_type=1,
        activation=MoEActivation.SITU,
        activation_situ_beta=4.0,
        activation_situ_linear_beta=25.0,
        quant=SimpleNamespace(is_quant=True),
        lora_context=None,
    )
    (values, scales), _ = moe_mlp.apply_moe_mlp(work, scheme)

    want = moe_mlp._apply_situ(gate_up.float(), beta=4.0, linear_beta=25.0)
    blocks = values.float().view(7, scales[0].numel(), -1) * scales.float().view(7, -1, 1)
    # Half a step of int8; or for E4M3, the eighth that its largest value may be cut by.
    bound = want.abs().amax(1, keepdim=True) * (0.501 / 127 if chip == "a3" else 1 / 8)
    assert ((blocks.flatten(1) - want).abs() <= bound).all()
    assert [backend for _, backend in ops.launch_counts()] == ["ascendc"]
