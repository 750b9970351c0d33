"""List deployments, print their commands and their memory, or rehearse them on the CPU."""

import argparse
import json
import sys
from dataclasses import asdict, fields
from importlib.util import find_spec
from typing import TYPE_CHECKING

from vllm_ascend_k3.cli import demo
from vllm_ascend_k3.errors import CommandError

# These import pydantic, which `--help` should not wait for.
if TYPE_CHECKING:
    from vllm_ascend_k3.deploy.arguments import Kind
    from vllm_ascend_k3.recipes.fit import Fit
    from vllm_ascend_k3.recipes.remedies import Load
    from vllm_ascend_k3.recipes.schema import Recipe
    from vllm_ascend_k3.recipes.sizes import Sizes

# The options of `render` that only some formats take.
_FORMATS_OF = {
    "json": ["shell"],
    "node": ["shell", "compose"],
    **{name: ["compose", "kubernetes"] for name in ("image", "name", "mount")},
    "npu_resource": ["kubernetes"],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("list", help="Show the shipped presets.")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        action = actions.add_parser(name, help=summary, description=summary)
        action.add_argument("preset", metavar="PRESET", help="a shipped preset's name, or a YAML file")
        action.add_argument("--point", metavar="NAME", help="an operating point; by default the first")
        action.add_argument(
            "--set", action="append", default=[], metavar="FIELD=VALUE", help="change a field"
        )
        return action

    render = add("render", "Print each node's commands.")
    render.add_argument("--node", type=int, metavar="N", help="only this node's, counting from 0")
    _add_format_arguments(render)
    fit = add("fit", "Work out what each NPU holds, and how many requests fit.")
    fit.add_argument("--context", type=int, metavar="TOKENS", help="of a request; by default max_model_len")
    for action in (render, fit):
        action.add_argument("--json", action="store_true", help="print JSON")
    add("rehearse", "Run the same roles and features, scaled down, on the CPU, and check the outputs.")


def _add_format_arguments(render: argparse.ArgumentParser) -> None:
    formats = ("shell", "compose", "kubernetes")
    render.add_argument("--format", choices=formats, default="shell", help="by default shell")
    group = render.add_argument_group("for compose and kubernetes")
    group.add_argument("--image", help="built from the Dockerfile; by default vllm-ascend-k3:a3 or :a5")
    group.add_argument("--name", help="of the project, or the start of the objects' names; by default k3")
    group.add_argument("--mount", action="append", metavar="PATH", help="a further path that servers read")
    group.add_argument("--npu-resource", metavar="NAME", help="the device plugin's name for an NPU")


def run(args: argparse.Namespace) -> None:
    if args.action == "rehearse" and find_spec("vllm") is None:
        raise CommandError("a rehearsal needs vLLM: install this package with its [cpu] extra")
    if args.action == "list":
        return _list()

    from vllm_ascend_k3.recipes import loading

    preset, overrides = loading.read(args.preset), list(map(loading.override, args.set))

    def load(settings: list[str]) -> "Recipe":
        return preset.at(args.point, [*overrides, *map(loading.override, settings)])

    with preset.naming_the_line(args.point, overrides):
        _act(load([]), load, args)


def _act(recipe: "Recipe", load: "Load", args: argparse.Namespace) -> None:
    from vllm_ascend_k3.recipes import placement
    from vllm_ascend_k3.recipes.sizes import sizes_of

    if (context := getattr(args, "context", None)) is not None and context < 1:
        raise CommandError(f"--context: it must be at least 1; got {context}")
    sizes = sizes_of(recipe)
    placement.addresses(recipe)  # Raises unless the cluster has the nodes.
    fits = _fits(recipe, sizes, context, load)
    if args.action == "render":
        _render(recipe, args)
    elif args.action == "rehearse":
        _rehearse(recipe)
    else:
        _report(recipe, sizes, fits, args.json)


def _fits(recipe: "Recipe", sizes: "Sizes", context: int | None, load: "Load") -> "dict[Kind, Fit]":
    from vllm_ascend_k3.recipes.fit import OutOfMemoryError, fit
    from vllm_ascend_k3.recipes.remedies import advice

    try:
        fits = {kind: fit(recipe, kind, sizes, context) for kind in recipe.roles}
    except OutOfMemoryError as error:
        raise OutOfMemoryError(error.field, f"{error.problem}. {advice(load, sizes)}") from None
    if warnings := [found.warning for found in fits.values() if found.warning]:
        print(f"warning: {'. '.join(warnings)}. {advice(load, sizes)}", file=sys.stderr)
    return fits


def _report(recipe: "Recipe", sizes: "Sizes", fits: "dict[Kind, Fit]", as_json: bool) -> None:
    from vllm_ascend_k3.recipes.fit import requests_without_draft
    from vllm_ascend_k3.recipes.layers import layers_of

    undrafted = {kind: requests_without_draft(recipe, kind, sizes, found) for kind, found in fits.items()}
    layers = {kind: layers_of(recipe, kind, sizes) for kind in fits}
    if as_json:
        roles = {kind: asdict(found) | {"requests": found.requests} for kind, found in fits.items()}
        for kind, role in roles.items():
            role["requests_without_draft"] = undrafted[kind]
            role["layers"] = {
                name: {"served_by": x.label, "reason": x.reason} for name, x in layers[kind].items()
            }
        print(json.dumps({"version": 1, "sizes": sizes.source, "roles": roles}, indent=2))
        return
    print(f"Calculated from the sizes of {sizes.source}, not measured.")
    for kind, found in fits.items():
        _print_fit(recipe, kind, found)
        if without := undrafted[kind]:
            cost = 1 - found.requests / without
            print(f"The draft costs {cost:.0%} of the capacity: without it, {without:.2f} fit.")
        for name, outcome in layers[kind].items():
            print(f"{name}: {outcome}")


def _list() -> None:
    from vllm_ascend_k3.recipes import loading, placement

    for name in loading.shipped():
        preset = loading.read(name)
        for point in preset.points or [None]:
            recipe = preset.at(point)
            label = f"{name} --point {point}" if point else name
            nodes = placement.node_count(recipe)
            print(f"{label:28}{nodes:3} {'node ' if nodes == 1 else 'nodes'}  {recipe.summary}")


def _render(recipe: "Recipe", args: argparse.Namespace) -> None:
    from vllm_ascend_k3.recipes import commands, placement

    _check_format(args)
    everything, nodes, node = commands.processes(recipe), placement.node_count(recipe), args.node
    if node is not None and not 0 <= node < nodes:
        raise CommandError(f"--node: the nodes are 0 to {nodes - 1}; got {node}")
    chosen = [process for process in everything if node in (None, process.node)]
    url = f"http://{everything[0].address}:{recipe.cluster.port}"
    examples = "The addresses are examples: set cluster.addresses and cluster.interface."
    warnings = [examples] * (nodes > 1 and not recipe.cluster.addresses)
    if args.json:
        print(json.dumps({"version": 1, "url": url, "processes": list(map(asdict, chosen))}, indent=2))
    elif args.format == "shell":
        for comment in (
            recipe.summary,
            f"Clients call {url}. Each command needs a shell of its own.",
            *warnings,
        ):
            print(f"# {comment}")
        for process in chosen:
            print(f"\n# Node {process.node} ({process.address}): {process.name}\n{process.shell()}")
    else:
        print(_containers(recipe, args, [recipe.summary, f"Clients call {url}.", *warnings]), end="")


def _check_format(args: argparse.Namespace) -> None:
    for name, formats in _FORMATS_OF.items():
        value = getattr(args, name)
        if value is not None and value is not False and args.format not in formats:
            raise CommandError(f"--{name.replace('_', '-')}: it needs --format {' or '.join(formats)}")


def _containers(recipe: "Recipe", args: argparse.Namespace, comments: list[str]) -> str:
    from vllm_ascend_k3.recipes.containers import compose, kubernetes
    from vllm_ascend_k3.recipes.containers.settings import Settings

    given = {field.name: getattr(args, field.name) for field in fields(Settings)}
    settings = Settings(**{name: value for name, value in given.items() if value is not None})
    if args.format == "compose":
        return compose.render(recipe, settings, comments, args.node)
    return kubernetes.render(recipe, settings, comments)


def _print_fit(recipe: "Recipe", kind: "Kind", fit: "Fit") -> None:
    role = recipe.roles[kind]
    rows = {
        "memory for vLLM": fit.memory,
        **{f"  {name}": count for name, count in sorted(fit.weights.items(), key=lambda row: -row[1])},
        f"  reserve ({'all that is left' if fit.warning else 'an allowance'})": fit.reserve,
        f"  cache: {fit.blocks:,} blocks of {fit.block_tokens:,} tokens": fit.blocks * fit.block_bytes,
        f"a request of {fit.context:,} tokens": (fit.state_blocks + fit.attention_blocks) * fit.block_bytes,
        "  KDA state": fit.state_blocks * fit.block_bytes,
        "  KV pages": fit.attention_blocks * fit.block_bytes,
    }
    print(f"\n{f'{kind}: {_shape(recipe, kind)} on {recipe.chip.upper()}':42}{'GiB per NPU':>12}")
    for label, count in rows.items():
        print(f"{label:42}{count / (1 << 30):12.3f}")
    if role.pp > 1:
        print("That is the stage with room for the fewest blocks, and every stage gets that number:")
        for number, stage in enumerate(fit.stages):
            held = f"{stage.layers} layers, {sum(stage.weights.values()) / (1 << 30):.1f} GiB of weights"
            print(f"  stage {number}: {held}, room for {stage.blocks:,} blocks")
    running = min(int(fit.requests), role.options.max_num_seqs or int(fit.requests))
    total = running * role.dp * role.count
    limit = f", and max_num_seqs admits {running}" * (running < int(fit.requests))
    print(f"{fit.requests:.2f} such requests fit in an engine{limit}: {total:,} in all.")


def _rehearse(recipe: "Recipe") -> None:
    from vllm_ascend_k3.recipes.rehearsal import rehearsal
    from vllm_ascend_k3.recipes.scale_down import left_out

    print(f"{recipe.summary}\nStarting a scaled-down copy with tiny-k3 on the CPU. No NPU is involved.")
    print(f"Left out: {', '.join(['the environment', *left_out(recipe)])}.", flush=True)
    with rehearsal(recipe, demo.ENVIRONMENT) as stage:
        for kind in recipe.roles:
            print(f"  {kind}: {_shape(recipe, kind)} runs as {_shape(stage.recipe, kind)}")
        failed = []
        for check in stage.checks():
            print(f"  {'ok' if check.passed else 'FAILED':7}{check.subject:15}{check.finding}", flush=True)
            failed += [check.subject] * (not check.passed)
        if failed:
            logs = ", ".join(str(server.log_path) for server in stage.servers)
            raise CommandError(f"the rehearsal failed at: {', '.join(failed)}. The servers' logs are {logs}")
    print("The rehearsal passed.")


def _shape(recipe: "Recipe", kind: "Kind") -> str:
    role = recipe.roles[kind]
    sizes = {"DP": role.dp, "PP": role.pp, "TP": role.tp, "DCP": role.dcp}
    parts = [f"{name}{size}" for name, size in sizes.items() if size > 1 or name == "TP"]
    parts += [f"EP{role.expert_npus}"] * role.expert_parallel
    return f"{role.count} x " * (role.count > 1) + "/".join(parts)
