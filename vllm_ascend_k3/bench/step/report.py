"""A step's figures, as `bench step --json` prints them."""

from typing import Any

from vllm_ascend_k3.bench.step import pricing
from vllm_ascend_k3.bench.step.pricing import total_us
from vllm_ascend_k3.bench.step.records import CONTEXT, Kernel, Launches, Layer, Step

VERSION = 1
# In the order of a step.
GROUPS = (
    "Inputs and states",
    "Attention residual",
    "KDA projections",
    "KDA core",
    "MLA projections",
    "MLA attention",
    "Dense MLP",
    "MoE front",
    "Sorting tokens by expert",
    "Routed experts",
    "Shared experts",
    "MoE tail",
    "Embedding, head and sampling",
    "Draft",
)

Report = dict[str, Any]


def report(step: Step) -> Report:
    size = {"tokens": step.size} if step.phase == "prefill" else {"batch": step.size, "context": CONTEXT}
    kernels = {**step.stock, **step.ours}
    groups = {kernel.group for kernel in kernels if not pricing.is_collective(kernel)}
    return {
        "version": VERSION,
        **{name: getattr(step, name) for name in ("preset", "point", "role", "chip", "phase")},
        **size,
        "kind": "modelled",
        **_totals(step.ours, step.stock, step),
        "older_at_limit": _totals(step.ours, step.stock, step, older_at_limit=True),
        "rows": [_row(group, step) for group in sorted(groups, key=GROUPS.index)],
        "collectives": [_counted(kernel, step) | {"bytes": kernel.sent} for kernel in kernels if kernel.sent],
        "layers": [_layer(name, layer, step) for name, layer in step.layers.items()],
    }


def gain(totals: Report) -> float:
    """How much less kernel time ours takes, as a share of stock's."""
    return float(1 - totals["ours_us"] / totals["stock_us"])


def _totals(ours: Launches, stock: Launches, step: Step, older_at_limit: bool = False) -> Report:
    return {
        f"{side}_us": round(total_us(launches, step, older_at_limit=older_at_limit), 1)
        for side, launches in (("ours", ours), ("stock", stock))
    }


def _row(group: str, step: Step) -> Report:
    ours, stock = pricing.of_group(step.ours, group), pricing.of_group(step.stock, group)
    sources = {
        f"{side}_priced_by": {
            source: round(time, 1) for source, time in pricing.by_source(each, step).items()
        }
        for side, each in (("ours", ours), ("stock", stock))
    }
    kernels = []
    for kernel in {**stock, **ours}:
        if not pricing.is_collective(kernel):
            time_us, source = pricing.price(kernel, step)
            kernels.append(_counted(kernel, step) | {"each_us": round(time_us, 2), "priced_by": source})
    return {"group": group, **_totals(ours, stock, step), **sources, "kernels": kernels}


def _counted(kernel: Kernel, step: Step) -> Report:
    launches = {"ours_launches": step.ours[kernel], "stock_launches": step.stock[kernel]}
    return {"operator": kernel.operator, "operands": kernel.operands, **launches}


def _layer(name: str, layer: Layer, step: Step) -> Report:
    """What the layer saves while the others are at their defaults."""
    is_on, switched = layer
    if isinstance(switched, str):
        return {
            "name": name,
            "on": is_on,
            "saves_us": None,
            "saves_us_older_at_limit": None,
            "note": switched,
        }
    with_it, without = (step.ours, switched) if is_on else (switched, step.ours)
    usual, at_limit = (
        round(total_us(without, step, older_at_limit=each) - total_us(with_it, step, older_at_limit=each), 1)
        for each in (False, True)
    )
    note = "it changes no launch of this step" * (with_it == without)
    return {"name": name, "on": is_on, "saves_us": usual, "saves_us_older_at_limit": at_limit, "note": note}
