"""`selftest`'s rows, and the settings that follow from them. Loads no torch."""

from dataclasses import dataclass
from statistics import geometric_mean

from vllm_ascend_k3 import envs
from vllm_ascend_k3.platforms.ascend import rules

# Relative L2. bfloat16 rounds by 0.4% at each step, and a result in 8 bits may round the other way.
TOLERANCE = 0.02
# Less than this is not worth leaving a default for.
MARGIN = 1.05
# The operators of each layer that a setting can give to either side, in groups that run in one step.
# vllm-ascend's SiTU is part of a matmul, so only a whole server can compare that layer.
_LAYER_STEPS = {
    "kda": (("causal_conv1d", "chunk_kda_fwd"), ("kda_decode",)),
    "mla_prolog": (("mla_prolog_v3",),),
    "state_copy": (("state_copy",),),
    "kda_sublayer": (("kda_sublayer",),),
    "moe_front": (("moe_front",),),
    "shared_experts": (("situ_and_mul",), ("dequant_situ_quant",)),
    "moe_tail": (("moe_tail",),),
    "attn_residual": (("attn_res_fwd",),),
    "expert_ffn": (("expert_ffn",),),
    "router": (("moe_route",),),
    "mla_decode": (("mla_decode",),),
}
LAYER_OPERATORS = {
    **{layer: tuple(op for step in steps for op in step) for layer, steps in _LAYER_STEPS.items()},
    "situ": ("dequant_situ_quant", "situ_mx_quant"),
}


@dataclass
class Row:
    op: str
    case: str
    backend: str
    error: float | None = None
    failure: str = ""
    measured_us: float | None = None
    modelled_us: float | None = None
    stock_us: float | None = None
    note: str = ""
    used: bool = True  # With the present settings.


@dataclass(frozen=True)
class Layer:
    ours: bool
    compared: bool  # With vllm-ascend's, by time.
    reason: str


def runs_on_ascend(case: str) -> bool:
    """By default. A server with replay tries that form of the decode when it starts."""
    return not case.endswith("_replay")


def default_layers(soc: str) -> tuple[str, ...]:
    return rules.default_layers(rules.Features(chip=soc.upper()))


def advise(rows: list[Row], device: str, soc: str = "a3") -> tuple[dict[str, str], dict[str, Layer]]:
    """The variables that avoid what failed and pick the faster, and on an NPU who should serve each layer.

    An operator's rows must come in the default order of its backends.
    """
    # The torch backend's time flatters it, since no graph can hold it, and it serves no layer on an NPU.
    rows = [row for row in rows if row.backend != "torch" and (device != "npu" or runs_on_ascend(row.case))]
    denied = dict.fromkeys((row.op, row.backend) for row in rows if row.failure)
    by_operator = {op: [row for row in rows if row.op == op] for op in dict.fromkeys(row.op for row in rows)}
    defaults = default_layers(soc)
    layers = {
        layer: _judge(layer, by_operator, layer in defaults)
        for layer in _LAYER_STEPS
        if device == "npu" and by_operator.keys() & LAYER_OPERATORS[layer]
    }
    if "kda_sublayer" in layers and "kda" in layers and not layers["kda"].ours:
        layers["kda_sublayer"] = Layer(False, False, rules.NEEDS_KDA)

    # Changes, and no list: a server to which a listed layer does not apply would refuse to start.
    dropped = [name for name in defaults if name in layers and not layers[name].ours]
    if "kda" in dropped and "kda_sublayer" not in dropped:
        dropped.append("kda_sublayer")
    added = [name for name, layer in layers.items() if layer.ours and name not in defaults]
    unused = {op for name in dropped for op in LAYER_OPERATORS[name]}

    priorities = [
        f"{op}={best.backend}"
        for op, its_rows in by_operator.items()
        if (best := _best(its_rows)) and op not in unused and best is not _sound(its_rows)[0]
    ]
    settings = {
        envs.DENY: ",".join(f"{op}={backend}" for op, backend in denied),
        envs.PRIORITY: ",".join(priorities),
        envs.LAYERS: ",".join([*(f"+{name}" for name in added), *(f"-{name}" for name in dropped)]),
    }
    return {variable: value for variable, value in settings.items() if value}, layers


def _sound(rows: list[Row]) -> list[Row]:
    """Of one operator: the first case, on each backend that failed no case."""
    failed = {row.backend for row in rows if row.failure}
    return [row for row in rows if row.case == rows[0].case and row.backend not in failed]


def _best(rows: list[Row]) -> Row | None:
    sound = _sound(rows)
    return min(
        sound, key=lambda row: (row.measured_us or 0) * (1 if row is sound[0] else MARGIN), default=None
    )


def _judge(layer: str, by_operator: dict[str, list[Row]], is_default: bool) -> Layer:
    ours, stock, failures = {}, {}, []
    for op in LAYER_OPERATORS[layer]:
        if op not in by_operator:
            continue
        rows = by_operator[op]
        if not (best := _best(rows)):
            return Layer(False, False, f"{op} failed")
        if _sound(rows)[0] is not rows[0]:
            failures.append(f"{op} failed on {rows[0].backend}")
        if best.measured_us and best.stock_us:
            ours[op], stock[op] = best.measured_us, best.stock_us

    # A second choice of backend has to earn its place, as an optional layer does.
    is_default = is_default and not failures
    if untimed := [op for op in LAYER_OPERATORS[layer] if op not in ours]:
        reason = f"no pair of times for {', '.join(untimed)}"
        return Layer(is_default, False, "; ".join([*failures, reason]))
    ratio = geometric_mean(
        sum(ours[op] for op in step) / sum(stock[op] for op in step) for step in _LAYER_STEPS[layer]
    )
    reason = f"ours takes {ratio:.2f} of vllm-ascend's time"
    return Layer(ratio <= MARGIN if is_default else ratio * MARGIN < 1, True, "; ".join([*failures, reason]))
