import json
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from tests.step import depth, page, routing
from vllm_ascend_k3.bench import model
from vllm_ascend_k3.bench.step import pricing, records
from vllm_ascend_k3.bench.step.records import Kernel, Layer, Step
from vllm_ascend_k3.bench.step.report import report
from vllm_ascend_k3.cli import main
from vllm_ascend_k3.recipes import loading, released

# A launch takes 2 µs, and a microsecond moves 1,000 bytes or makes 100,000 operations.
EMPTY = Step("made-up", None, "both", "decode", 16, "a3", (2, 1e3, 1e5), Counter(), Counter(), {})
PRODUCT = Kernel("MoE tail", "aten.mm", "", 8000, 3_000_000, 0, None)
NORM = Kernel("MoE tail", "torch_npu.npu_rms_norm", "", 8000, 0, 0, None)
TAIL = Kernel("MoE tail", "npu_moe_tail", "", 0, 0, 0, 35.0)
RECURRENCE = Kernel("KDA core", "fla_npu.recurrent_kda", "", 18_000, 0, 0, 50.0)
DECODE = Kernel("KDA core", "npu_kda_decode", "", 0, 0, 0, 30.0)
GATHER = Kernel("KDA core", "hccl.allgather", "", 0, 0, 4096, None)
MEGA_MOE = Kernel("Routed experts", "cann_ops_transformer.mega_moe", "", 0, 800_000, 512, None)
SHARED = Counter({GATHER: 5, MEGA_MOE: 1})
MADE_UP = replace(
    EMPTY,
    stock=Counter({PRODUCT: 3, NORM: 3, RECURRENCE: 2}) + SHARED,
    ours=Counter({PRODUCT: 3, NORM: 3, DECODE: 2}) + SHARED,
    layers={
        "kda": Layer(True, Counter({PRODUCT: 3, NORM: 3, RECURRENCE: 2}) + SHARED),
        "moe_tail": Layer(False, Counter({TAIL: 3, DECODE: 2}) + SHARED),
        "router": Layer(False, "it runs on Triton"),
    },
)


def bench(capsys, *arguments):
    assert main(["bench", "step", *arguments]) == 0
    return capsys.readouterr().out


def test_a_step_is_summed_by_hand():
    figures = report(MADE_UP)
    assert (figures["stock_us"], figures["ours_us"]) == (3 * 42 + 2 * 50 + 10, 3 * 42 + 2 * 30 + 10)
    assert figures["older_at_limit"] == {"stock_us": 3 * 42 + 2 * 20 + 10, "ours_us": 3 * 42 + 2 * 30 + 10}
    assert [(row["group"], row["stock_priced_by"], row["ours_priced_by"]) for row in figures["rows"]] == [
        ("KDA core", {"twin, older version": 100}, {"twin": 60}),
        ("Routed experts", {"limit": 10}, {"limit": 10}),
        ("MoE tail", {"limit": 126}, {"limit": 126}),
    ]
    assert [(x["ours_launches"], x["bytes"]) for x in figures["collectives"]] == [(5, 4096), (1, 512)]
    assert [(x["saves_us"], x["saves_us_older_at_limit"], x["note"]) for x in figures["layers"]] == [
        (40, -20, ""),
        (21, 21, ""),
        (None, None, "it runs on Triton"),
    ]


@pytest.mark.parametrize(
    ("share", "bytes_per_us", "expected"),
    [
        (0.25, 1e9, (62.9 / 4, "published, older version")),
        (3, 1e9, (62.9, "published, older version")),
        (1, 1e6, (129.8, "limit")),
    ],
)
def test_a_published_time_is_only_scaled_down_and_never_beats_the_limit(share, bytes_per_us, expected):
    measured = pricing.PUBLISHED["a5", RECURRENCE.operator].amount
    kernel = RECURRENCE._replace(bytes=share * measured, twin_us=None)
    step = replace(EMPTY, chip="a5", peaks=(2, bytes_per_us, 1))
    assert pricing.price(kernel, step) == (pytest.approx(expected[0], abs=0.1), expected[1])
    assert pricing.price(kernel, replace(step, chip="a3")).source == "limit"


def test_records_come_back_as_they_were_written():
    steps = [MADE_UP, replace(MADE_UP, size=4, ours=Counter({TAIL: 1}), layers={})]
    text = records.text_of(steps)
    assert records.parse("made-up", text) == steps
    with pytest.raises(ValueError, match="have version 2, expected 1"):
        records.parse("made-up", text.replace('"version": 1', '"version": 2'))


@pytest.mark.parametrize("preset", loading.shipped())
def test_every_server_of_a_preset_has_records_of_all_layers_of_the_model(preset):
    steps, shipped = records.read(preset), loading.read(preset)
    expected = {(point, phase) for point in shipped.points or [None] for phase in ("prefill", "decode")}
    assert {(step.point, step.phase) for step in steps if step.layers} == expected, "run `make steps`"
    for step in steps:
        assert step.peaks == model.peaks(shipped.at().chip), "run `make steps`"
        stock = Counter()
        for kernel, count in step.stock.items():
            stock[kernel.operator.removesuffix("_with_expert_add")] += count * (kernel.group != "Draft")
        assert stock["fla_npu.chunk_kda_fwd" if step.phase == "prefill" else "fla_npu.recurrent_kda"] == 69
        assert stock["torch_npu.npu_moe_gating_top_k"] == 92
        assert stock["vllm_ascend.attn_res_fwd"] in (2 * 93 + 1, 2 * 93 + 6)  # The GQA draft has five mixes.
        assert not any(operator.startswith("npu_") for operator in stock)
        assert all(kernel.twin_us for kernel in step.ours if kernel.operator.startswith("npu_"))


def test_the_json_adds_up(capsys):
    figures = json.loads(bench(capsys, "a3-8node-pd", "--point=1m", "--phase=decode", "--batch=4", "--json"))
    named = [figures[name] for name in ("version", "point", "role", "batch", "kind")]
    assert named == [1, "1m", "decode", 4, "modelled"]
    for side in ("ours", "stock"):
        kernels = [kernel for row in figures["rows"] for kernel in row["kernels"]]
        assert figures[f"{side}_us"] == pytest.approx(
            sum(row[f"{side}_us"] for row in figures["rows"]), abs=1
        )
        priced = sum(kernel["each_us"] * kernel[f"{side}_launches"] for kernel in kernels)
        assert figures[f"{side}_us"] == pytest.approx(priced, rel=1e-3)
    assert not any(kernel["operator"].startswith("hccl.") for kernel in kernels)
    assert "hccl.allgather" in {each["operator"] for each in figures["collectives"]}


def test_the_table_says_how_each_kernel_is_priced(capsys):
    lines = bench(capsys, "a3-4node", "--phase=prefill", "--tokens=2048", "--kernels").splitlines()
    assert lines[0] == "a3-4node: prefill of 2,048 tokens" and "modelled, and not measured" in lines[1]
    (chunk,) = (line for line in lines if "fla_npu.chunk_kda_fwd" in line)
    assert chunk.split()[1:3] == ["69", "0"] and "twin, older version  bf16[1,2048,6,128]" in chunk


def test_the_plot_has_two_bars_for_each_group_and_replaces_only_a_plot(capsys, tmp_path):
    arguments = "a5-4node", "--phase=decode", "--json", f"--plot={(path := tmp_path / 'step.svg')}"
    bench(capsys, *arguments)
    rows = json.loads(bench(capsys, *arguments))["rows"]
    bars = [float(x.get("width")) for x in ElementTree.parse(path).iterfind("{*}rect")]
    stock, ours = bars[2 : 2 + len(rows)], bars[3 + len(rows) :]
    times = [row[side] for side in ("stock_us", "ours_us") for row in rows]
    assert stock + ours == pytest.approx([time * max(stock + ours) / max(times) for time in times], abs=0.1)

    path.write_text("<svg/>")
    assert main(["bench", "step", *arguments]) == 1
    assert "is never overwritten" in capsys.readouterr().err and path.read_text() == "<svg/>"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            "../site.yaml --phase decode",
            "the preset: got '../site.yaml', and there are records only for a3-1node",
        ),
        ("a3-4node --phase decode --batch 5", "--batch: got 5, and there are records only for 4, 16\n"),
        (
            "a3-4node --phase prefill --tokens 9",
            "--tokens: got 9, and there are records only for 2048, 8192\n",
        ),
        ("a3-4node --phase decode --tokens 8192", "--tokens is for --phase prefill; decode takes --batch"),
        ("a3-4node --phase prefill --batch 16", "--batch is for --phase decode; prefill takes --tokens"),
        ("a3-4node --phase decode --point 1m", "a3-4node has no operating points"),
        (
            "a3-8node-pd --phase decode --point 2m",
            "--point: got '2m', and there are records only for 256k, 1m",
        ),
        ("a3-4node --phase decode --batch 4 --layers", "recorded alone only at --batch 16"),
        ("a3-4node --phase decode --plot /absent/step.svg", "--plot: cannot write /absent/step.svg"),
    ],
)
def test_bad_input_is_refused_with_its_cause(arguments, message, capsys):
    assert main(["bench", "step", *arguments.split()]) == 1
    output = capsys.readouterr()
    assert message in output.err and not output.out


@pytest.mark.slow
def test_the_command_loads_neither_torch_nor_vllm():
    program = (
        "import sys; sys.modules.update(torch=None, vllm=None); from vllm_ascend_k3.cli import main;"
        "sys.exit(main('bench step a3-4node --phase prefill --layers'.split()))"
    )
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.returncode == 0 and "Routed experts" in run.stdout, run.stderr


def test_the_page_has_the_records_figures():
    assert all(path.read_text() == text for path, text in page.regenerated().items()), "run `make steps`"


@pytest.mark.parametrize("has_taps", [False, True])
def test_the_layers_that_run_stand_for_all_layers_and_their_blocks(has_taps):
    text = released.target()["text_config"]

    def totals(counts):
        sums = Counter()
        for layer, count in counts.items():
            kind = layer + 1 in text["linear_attn_config"]["kda_layers"], layer % 12 == 0
            sums.update({(kind, "layers"): count, (kind, "blocks"): count * -(-layer // 12)})
        return sums

    assert totals(depth.representatives(text, has_taps)) == totals(dict.fromkeys(range(93), 1))


def test_few_tokens_hit_only_some_experts():
    assert routing.rows_by_expert(512, 16, 896, 14) == [10] * 2 + [9] * 12
    few = routing.rows_by_expert(64, 16, 896, 28)
    assert (sum(few), few.count(0)) == (32, 9)
