"""`selftest` must time vllm-ascend's operators on the same work as ours."""

import json
import os
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.ascend.engine import forked, loaded_worker
from tests.support.ascend.npu.libraries import DEFINITIONS
from vllm_ascend_k3 import cli, npu_package, ops
from vllm_ascend_k3.bench.cases import expert_ffn, kda, mla_prolog, moe_front, moe_tail, situ, triton
from vllm_ascend_k3.bench.cases.work import Tensors, Work
from vllm_ascend_k3.bench.ops import measure
from vllm_ascend_k3.diagnostics.selftest import steps, stock
from vllm_ascend_k3.diagnostics.selftest.advice import Row, advise
from vllm_ascend_k3.isolated import Isolated, IsolatedError
from vllm_ascend_k3.platforms.ascend import support

pytestmark = pytest.mark.usefixtures("ascend_platform")

# Each case's maker, at small sizes.
WORKS = {
    "chunk_kda_fwd": (kda.chunk_kda_fwd_with_conv, 1, 1, 70),
    "recurrent_kda": (kda.recurrent_kda, 2, 1, 1),
    "causal_conv1d": (kda.causal_conv1d, 1, [9]),
    "kda_decode": (kda.kda_decode, 2, 1, 3, False),
    "mla_prolog_v3": (mla_prolog.work, 2, 3, True),
    "kda_sublayer": (kda.kda_sublayer, 2, 1, 3, True),
    "rms_norm": (triton._gated_norm, 2, 5),
    "attn_res_fwd": (moe_front._attn_res_fwd, 3, 2, 2),
    "attn_residual": (triton._attn_residual, 2, 3),
    "expert_ffn": (partial(expert_ffn.work, hidden=128, intermediate=64), [2, 0, 3]),
    "moe_route": (triton._route, 3),
    "moe_front": (moe_front._moe_front, 2, 1, True),
    "moe_tail": (moe_tail.work, 2, True),
    "mla_decode": (triton._mla_decode, [256, 128], 3),
    "dequant_situ_quant": (situ.dequant_situ_quant, 64, 4, 1),
    "situ_and_mul": (triton._situ, 64, 4),
    "situ_mx_quant": (situ.situ_mx_quant, 64, 4),
}


def tensors_in(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor) and x.numel()]


def assert_same(got, want):
    got = got.reshape(want.shape)
    if want.dtype in (torch.bfloat16, torch.float32):
        assert (got.float() - want.float()).norm() < 0.02 * want.float().norm()
    else:
        assert torch.equal(got.float(), want.float())


@pytest.mark.chips("a3")
@pytest.mark.parametrize("operator", sorted(stock.OPERATORS.keys() - {"state_copy"}))
def test_it_computes_what_ours_does(operator, monkeypatch):
    """Every result, and every argument, since pools and caches are updated in place."""
    monkeypatch.setenv("VLLM_ASCEND_K3_BACKEND", "torch")
    # These three have our operators' signatures and meaning, so this checks only how they are called.
    monkeypatch.setitem(DEFINITIONS, "torch_npu.npu_mla_prolog_v3", ops.npu_mla_prolog_v3)
    monkeypatch.setitem(DEFINITIONS, "_C_ascend.dequant_situ_quant", ops.npu_dequant_situ_quant)
    monkeypatch.setitem(DEFINITIONS, "cann_ops_nn.situ_mx_quant", ops.npu_situ_mx_quant)
    make, *sizes = WORKS[operator]
    torch.manual_seed(0)
    work = make(*sizes, Tensors("cpu", filled=True))
    theirs, ours = tree_map_only(torch.Tensor, torch.clone, work.arguments), work.arguments
    got, want = (tensors_in(x) for x in (stock.prepare(operator, theirs)(), work.function(**ours)))
    if operator == "mla_decode":
        got = [got[0].transpose(0, 1)]
    if operator.startswith("mla_"):
        got = [x[:, :3] for x in got]  # Less its padded head.
    if operator == "mla_prolog_v3":  # Theirs rotates by zero, which puts the even channels before the odd.
        for rope in (got[1], theirs["kr_cache"][0, : len(got[1])]):
            rope.copy_(rope.unflatten(-1, (2, -1)).mT.flatten(-2))
    # Theirs return what ours leave in an argument.
    if operator == "chunk_kda_fwd":
        theirs["state_pool"] = got[1]
    if operator == "attn_residual":
        theirs["running_sum"] = got[1]
    for pair in zip(got[: len(want)] + tensors_in(theirs), want + tensors_in(ours), strict=True):
        assert_same(*pair)


@pytest.mark.chips("a3")
def test_it_moves_the_states_that_ours_does(monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_K3_BACKEND", "torch")
    monkeypatch.setattr(kda, "KDA_LAYERS", 2)
    work = kda.state_copy(2, 1, Tensors("cpu", filled=True))
    before, theirs = (tree_map_only(torch.Tensor, torch.clone, work.arguments) for _ in range(2))
    stock.prepare("state_copy", theirs)()
    work.function(**work.arguments)
    for pools in ("conv_pools", "state_pools"):
        for old, got, want in zip(before[pools], theirs[pools], work.arguments[pools], strict=True):
            assert torch.equal(got, want) and not torch.equal(got, old)


@pytest.fixture
def run_selftest(tmp_path, monkeypatch, capsys):
    """In this process, where each row passes unless it is named, and ours take half of vllm-ascend's time."""

    def call(self, function, *arguments):
        try:
            return function(*arguments)
        except Exception as error:
            raise IsolatedError(str(error)) from error

    def run(*failing):
        monkeypatch.setattr(
            steps, "error_of", lambda op, case, backend, _: float(f"{op}={backend}" in failing)
        )
        steps.load_packages.cache_clear()
        status = cli.main(["selftest", "--report", str(tmp_path / "report.json")])
        return status, "".join(capsys.readouterr()), json.loads((tmp_path / "report.json").read_text())

    monkeypatch.setattr(Isolated, "call", call)
    monkeypatch.setattr(steps, "modelled_us", lambda *arguments: 1.0)
    monkeypatch.setattr(steps, "measured_us", lambda *arguments: 1.0)
    monkeypatch.setattr(
        steps, "_case", lambda *names: SimpleNamespace(socs=(), work=lambda new: Work(None, {}, 0, 0))
    )
    monkeypatch.setattr(stock, "prepare", lambda operator, arguments: object)
    monkeypatch.setattr(measure, "median_us", lambda run, device: 2.0)
    yield run
    steps.load_packages.cache_clear()


@pytest.mark.chips("a3")
def test_every_package_is_loaded_before_the_device_starts(run_selftest, monkeypatch, tmp_path):
    """Asking for the chip's name starts it, and CANN reads its search path then."""
    seen = []
    name = torch.npu.get_device_name()

    def start_device():
        seen.append((os.environ.get(npu_package.PATH_VARIABLE, ""), "fla_npu.ops.ascendc" in sys.modules))
        return name

    monkeypatch.setattr(torch.npu, "get_device_name", start_device)
    monkeypatch.setattr(npu_package, "VENDOR_FOLDER", tmp_path)
    monkeypatch.setenv(npu_package.PATH_VARIABLE, "")
    monkeypatch.setenv("VLLM_ASCEND_K3_LAYERS", "stock")
    monkeypatch.delitem(sys.modules, "fla_npu.ops.ascendc")
    run_selftest()
    path, has_fla_npu = seen[0]
    assert has_fla_npu and "vllm_ascend/_cann_ops_custom" in path and str(tmp_path) in path


@pytest.mark.chips("a3")
def test_the_defaults_are_approved_only_beside_stock(run_selftest, monkeypatch):
    status, printed, report = run_selftest()
    assert status == 0 and "Not compared" not in printed
    assert all(layer["compared"] and layer["ours"] for layer in report["layers"].values())

    monkeypatch.setitem(sys.modules, "fla_npu.ops.ascendc", None)
    status, printed, report = run_selftest()
    assert status == 0 and "Nothing here speaks against" not in printed
    assert (
        f"may be slower: {', '.join(support.DEFAULT_LAYERS)}" in printed
        and "fla_npu" in report["rows"][0]["note"]
    )


@pytest.mark.chips("a3")
@pytest.mark.parametrize(
    ("failing", "settings", "status"),
    [
        ("kda_decode=ascendc", {}, 1),
        ("rms_norm=triton", {}, 0),
        ("kda_decode=triton", {}, 0),
        ("kda_decode=triton", {"PRIORITY": "triton"}, 1),
        ("kda_decode=ascendc", {"DENY": "kda_decode=ascendc", "LAYERS": "-kda,-kda_sublayer"}, 0),
        ("recurrent_kda=ascendc", {}, 0),
        ("moe_route=triton", {}, 0),
        ("moe_route=triton", {"LAYERS": "router"}, 1),
    ],
)
def test_only_a_failure_that_a_server_would_meet_fails_it(
    run_selftest, monkeypatch, failing, settings, status
):
    for name, value in settings.items():
        monkeypatch.setenv(f"VLLM_ASCEND_K3_{name}", value)
    got, printed, _ = run_selftest(failing)
    assert got == status and failing.replace("=", " on ") in printed


@pytest.mark.chips("a3")
@pytest.mark.usefixtures("worker_imports")
@forked
def test_the_advice_after_a_failed_kernel_gives_its_layer_to_stock(tiny_k3):
    rows = [Row("kda_decode", "case", "ascendc", failure="wrong"), Row("kda_decode", "case", "triton")]
    rows += [Row("chunk_kda_fwd", "case", backend) for backend in ("ascendc", "triton")]
    # As on an NPU, where Triton is the second choice.
    os.environ.update(advise(rows, "npu")[0], VLLM_ASCEND_K3_PRIORITY="kda_decode=ascendc,kda_decode=triton")
    layers = loaded_worker(tiny_k3).model_runner.model.model.layers
    assert type(layers[0].self_attn).__module__.startswith("vllm_ascend.")
    assert type(layers[2].self_attn.impl).__module__.startswith("vllm_ascend_k3.")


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
