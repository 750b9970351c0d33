"""`selftest` must time vllm-ascend's operators on the same work as ours."""

import json

import pytest
import torch
from torch.utils._pytree import tree_map_only

from tests.ascend.npu.libraries import DEFINITIONS
from vllm_ascend_k3 import cli, ops
from vllm_ascend_k3.bench import cases, measure, stock, triton_cases
from vllm_ascend_k3.bench.work import Tensors
from vllm_ascend_k3.deploy.isolated import Isolated

pytestmark = pytest.mark.usefixtures("ascend_platform")

# Each case's maker, at small sizes.
WORKS = {
    "chunk_kda_fwd": (cases._chunk_kda_fwd, 1, 70),
    "recurrent_kda": (cases._recurrent_kda, 2, 1, 1),
    "causal_conv1d": (cases._causal_conv1d, 1, 9),
    "kda_decode": (cases._kda_decode, 2, 1, 3, False),
    "mla_prolog_v3": (cases._mla_prolog_v3, 2, 3, True),
    "attn_residual": (triton_cases._attn_residual, 2, 3),
    "moe_route": (triton_cases._route, 3),
    "mla_decode": (triton_cases._mla_decode, [256, 128], 3),
    "dequant_situ_quant": (cases._dequant_situ_quant, 64, 4, 1),
    "situ_mx_quant": (cases._situ_mx_quant, 64, 4),
}


@pytest.mark.chips("a3")
@pytest.mark.parametrize("operator", stock._STOCK)
def test_it_computes_what_ours_does(operator, monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_K3_BACKEND", "torch")
    # These three have our operators' signatures and meaning, so this checks only how they are called.
    monkeypatch.setitem(DEFINITIONS, "torch_npu.npu_mla_prolog_v3", ops.npu_mla_prolog_v3)
    monkeypatch.setitem(DEFINITIONS, "_C_ascend.dequant_situ_quant", ops.npu_dequant_situ_quant)
    monkeypatch.setitem(DEFINITIONS, "cann_ops_nn.situ_mx_quant", ops.npu_situ_mx_quant)
    make, *sizes = WORKS[operator]
    torch.manual_seed(0)
    work = make(*sizes, Tensors("cpu", filled=True))
    theirs = stock.prepare(operator, tree_map_only(torch.Tensor, torch.clone, work.arguments))()
    got, want = (x[0] if isinstance(x, tuple) else x for x in (theirs, work.function(**work.arguments)))
    got = got.transpose(0, 1) if operator == "mla_decode" else got
    got = got[:, :3] if operator.startswith("mla_") else got.reshape(want.shape)  # Less its padded head.
    assert (got.float() - want.float()).norm() < 0.02 * want.float().norm()


@pytest.mark.chips("a5")
def test_on_an_npu_a_row_has_all_three_times(tmp_path, monkeypatch):
    """The mock has no clock, so a call's time is the number of our launches in it, plus one."""

    def launches(run, device, **options):
        before = sum(ops.launch_counts().values())
        run()
        return 1.0 + sum(ops.launch_counts().values()) - before

    monkeypatch.setattr(Isolated, "call", lambda self, function, *arguments: function(*arguments))
    monkeypatch.setattr(measure, "median_us", launches)
    monkeypatch.setattr(measure, "peaks", lambda device, calls: (1, 1, 1))
    monkeypatch.setitem(DEFINITIONS, "cann_ops_nn.situ_mx_quant", lambda **arguments: None)
    assert cli.main(["selftest", "--op", "situ_mx_quant", "--report", str(tmp_path / "report.json")]) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["device"], report["soc"]) == ("npu", "a5")
    ours, definition = report["rows"]
    assert (ours["backend"], ours["measured_us"], ours["stock_us"]) == ("ascendc", 2, 1) and ours[
        "modelled_us"
    ]
    assert (definition["backend"], definition["modelled_us"]) == ("torch", None)
