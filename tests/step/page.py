"""Rewrites the generated parts of docs/source/bench-step.md from the records."""

import contextlib
import io
import re
import shlex
from pathlib import Path
from typing import NamedTuple

from vllm_ascend_k3.bench.step import plot, pricing, records
from vllm_ascend_k3.bench.step.report import gain, report
from vllm_ascend_k3.cli import bench_step, main

PAGE = Path(__file__).parents[2] / "docs/source/bench-step.md"
TABLE = re.compile(r"(<!-- generated: (.+) -->\n)(?s:.*?)(?=<!-- end -->)")
BLOCK = re.compile(r"^(```text\n\$ vllm-ascend-k3 (bench step .*)\n)(?s:.*?)^```$", re.MULTILINE)
HEADLINES = (("a3-4node", "prefill"), ("a3-4node-mla", "decode"), ("a5-4node", "decode"))
# The share of a published step's wall time in which a kernel ran that is in our totals.
COMPUTING = {"prefill": 0.592, "decode": 0.894 * (1 - 0.069)}


class Timing(NamedTuple):
    """A kernel's time in a published trace, and the recorded launches that stand beside it."""

    name: str
    time_us: float
    operator: str
    operands: str = ""
    per_step: bool = False


# By a trace's name, the nearest recorded step, and the ratio of their tokens.
TRACES = {
    ("Prefill on A3", "a3-4node", "prefill", 6700 / 8192): (
        Timing("`ChunkKdaFwd`", 3087, "fla_npu.chunk_kda_fwd"),
        Timing("`QuantBatchMatmulV3`, a whole step's", 156_250, "torch_npu.npu_quant_matmul", per_step=True),
        Timing("`MatMulV2` and `V3`, a whole step's", 108_100, "aten.mm", per_step=True),
        Timing("`DynamicQuant`", 224, "torch_npu.npu_dynamic_quant"),
        Timing("`MoeInitRoutingV3`", 135, "torch_npu.npu_moe_init_routing_v2"),
        Timing("`MoeTokenUnpermute`", 72.8, "torch_npu.npu_moe_token_unpermute"),
    ),
    ("Decode on A5", "a5-4node", "decode", 1): (
        Timing("`GroupedMatmulSituQuant`", 113, "vllm_ascend.grouped_matmul_situ_quant"),
        Timing("`GroupedMatmul`", 60.1, "torch_npu.npu_grouped_matmul"),
        Timing("`RecurrentKda`", 26.3, "fla_npu.recurrent_kda"),
        Timing("`AttnResFwd`", 8.9, "vllm_ascend.attn_res_fwd"),
    ),
    ("One layer on A5", "a5-8node-pd", "decode", 1): (
        Timing("`MatMulV3`, output gate", 24.6, "aten.mm", "bf16[128,7168] bf16[7168,1536]"),
        Timing("`MatMulV3`, output projection", 26.1, "aten.mm", "bf16[128,1536] bf16[1536,7168]"),
        Timing("Gated norm", 5.2, "triton.layer_norm_gated_fwd_kernel"),
        Timing("`Sigmoid` of beta", 2.8, "aten.sigmoid", "float32[128,12]"),
    ),
}


def default_steps():
    return [step for preset in records.presets() for step in records.read(preset) if step.layers]


def default_step(preset, phase):
    return next(step for step in records.read(preset) if step.layers and step.phase == phase)


def line(*cells):
    return f"| {' | '.join(cells)} |\n"


def names(step):
    preset = f"`{step.preset}`" + (f", `{step.point}`" if step.point else "")
    return preset, f"Prefill of {step.size:,}" if step.phase == "prefill" else f"Decode of {step.size}"


def headlines():
    headings = "Saved, modelled ms", "Less kernel time", "Less wall time, at most"
    yield line("Preset", "Step", *headings) + line("---", "---", "--:", "--:", "--:")
    for step in (default_step(*where) for where in HEADLINES):
        figures = report(step)
        saved, share = (figures["stock_us"] - figures["ours_us"]) / 1000, gain(figures)
        yield line(*names(step), f"{saved:,.1f}", f"{share:.1%}", f"{share * COMPUTING[step.phase]:.1%}")


def totals():
    headings = (
        "Stock, modelled ms",
        "Ours, modelled ms",
        "Less kernel time",
        "With older versions at their limits",
    )
    yield line("Preset", "Step", *headings) + line("---", "---", *["--:"] * 4)
    for step in default_steps():
        figures = report(step)
        times = (f"{figures[side] / 1000:,.1f}" for side in ("stock_us", "ours_us"))
        yield line(*names(step), *times, f"{gain(figures):.1%}", f"{gain(figures['older_at_limit']):.1%}")


def layers():
    reports = [(step, report(step)) for step in default_steps()]
    shown = dict.fromkeys(x["name"] for _, figures in reports for x in figures["layers"] if not x["note"])

    def cell(figures, name):
        layer = next(x for x in figures["layers"] if x["name"] == name)
        if layer["note"]:
            return ""
        share = f"{100 * layer['saves_us'] / figures['stock_us']:z.1f}"
        if layer["saves_us"] != layer["saves_us_older_at_limit"]:
            share += (
                f" / {100 * layer['saves_us_older_at_limit'] / figures['older_at_limit']['stock_us']:z.1f}"
            )
        return share if layer["on"] else f"({share})"

    yield line("Preset", "Step", *(f"`{name}`" for name in shown)) + line("---", "---", *["--:"] * len(shown))
    for step, figures in reports:
        yield line(*names(step), *(cell(figures, name) for name in shown))


def traces():
    yield line("Trace", "Kernel", "Measured µs", "Our price, µs", "Ratio", "Priced by")
    yield line("---", "---", "--:", "--:", "--:", "---")
    for (trace, preset, phase, scale), timings in TRACES.items():
        step = default_step(preset, phase)
        for timing in timings:
            launches = {
                kernel: count
                for kernel, count in step.stock.items()
                if kernel.operator.startswith(timing.operator) and kernel.operands.startswith(timing.operands)
            }
            calls, sources = (
                1 if timing.per_step else sum(launches.values()),
                pricing.by_source(launches, step),
            )
            price = scale * sum(sources.values()) / calls
            digits = int(price < 100)
            times = f"{timing.time_us:,.{digits}f}", f"{price:,.{digits}f}", f"{price / timing.time_us:.2f}"
            yield line(trace, timing.name, *times, next(iter(sources)))


def output_of(command):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(shlex.split(command)) == 0, command
    return output.getvalue()


def regenerated():
    """By file."""
    tables = {table.__name__: table for table in (headlines, totals, layers, traces)}
    text = TABLE.sub(lambda marker: marker[1] + "".join(tables[marker[2]]()), PAGE.read_text())
    files = {PAGE: BLOCK.sub(lambda block: f"{block[1]}{output_of(block[2])}```", text)}
    step = default_step(*HEADLINES[0])
    return files | {PAGE.with_suffix(".svg"): plot.svg(report(step), bench_step.title(step)) + "\n"}


def rewrite():
    for path, text in regenerated().items():
        path.write_text(text)
