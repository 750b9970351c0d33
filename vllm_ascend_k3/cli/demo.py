"""Serve a tiny Kimi K3 on the CPU, stream a completion, and show which kernels ran."""

import argparse
import json
import re
import sys
import time
from collections import Counter
from importlib.util import find_spec

from vllm_ascend_k3 import envs
from vllm_ascend_k3.cli.argument_types import count
from vllm_ascend_k3.deploy.server import Server, serve
from vllm_ascend_k3.deploy.topology import Role, deployed
from vllm_ascend_k3.errors import CommandError
from vllm_ascend_k3.fixtures import MODEL
from vllm_ascend_k3.platforms import host
from vllm_ascend_k3.platforms.host import launch_counts

PROMPT = 'The "if" statement is used for'

SERVE_ARGUMENTS = [
    "--served-model-name",
    MODEL.name,
    "--enable-prompt-tokens-details",
    *launch_counts.SERVE_ARGUMENTS,
]
# The host platform alone, even beside vllm-ascend, torch_npu or a GPU.
ENVIRONMENT = {
    envs.PLATFORM: "host",
    "VLLM_PLUGINS": host.PLUGIN_NAME,
    "VLLM_TARGET_DEVICE": "empty",
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    "VLLM_LOGGING_LEVEL": "INFO",
}
# What the server is doing, once its log has shown this.
_STAGES = {
    "": "importing vLLM",
    "non-default args": "reading the model's config",
    "Using max model len": "starting the engine",
    "KDA backend": "loading weights",
    "Loading weights took": "starting the API server",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt", type=_text, default=PROMPT, help="default: %(default)s")
    parser.add_argument("--max-tokens", type=count, default=64, metavar="N", help="default: %(default)s")
    parser.add_argument("--keep", action="store_true", help="leave the server up until Ctrl-C")
    parser.add_argument("--pd", action="store_true", help="prefill on one server and decode on another")
    parser.add_argument(
        "--speculative", action="store_true", help="verify a DSpark draft's tokens, with replay"
    )


def run(args: argparse.Namespace) -> None:
    if find_spec("vllm") is None:
        raise CommandError("the demo needs vLLM: install this package with its [cpu] extra")
    if args.pd:
        _run_disaggregated(args)
        return
    with serve(MODEL, _serve_arguments(args), ENVIRONMENT) as server:
        print(f"Starting `vllm serve` with {MODEL.name} on {server.url}", flush=True)
        _wait_with_progress(server)
        if backend := re.search(r"Kimi K3 runs on .*", server.log()):
            print(backend[0])

        before = _launches(server)
        _complete(server, args.prompt, args.max_tokens)
        if args.speculative:
            _print_acceptance(server)
        print("Kernels launched for this completion:")
        _print_launches(_launches(server) - before)

        if args.keep:
            _keep(server)


def _run_disaggregated(args: argparse.Namespace) -> None:
    print(f"Starting a prefill server, a decode server, vllm-router and nginx with {MODEL.name},")
    print("in a network namespace that has only loopback", flush=True)
    started = time.monotonic()
    roles = [Role("prefill", _serve_arguments(args)), Role("decode", _serve_arguments(args))]
    with deployed(MODEL, roles, ENVIRONMENT) as deployment:
        [decode], router = deployment.servers["decode"], deployment.router
        assert router is not None
        print(
            f"  {time.monotonic() - started:4.0f} s  ready on {router.url}. All runs on the CPU, with no NPU."
        )
        before = _launches(decode)
        _complete(router, args.prompt, args.max_tokens)

        moved, nbytes = (decode.metric(f"vllm:k3_transfer_{name}_total") for name in ("tokens", "bytes"))
        prompt = decode.metric("vllm:prompt_tokens_total")
        print(f"{moved:.0f} of {prompt:.0f} prompt tokens came by transfer, in {nbytes:,.0f} bytes.")
        if args.speculative:
            _print_acceptance(decode)
        print("Kernels launched by the decode server:")
        _print_launches(_launches(decode) - before)
        if args.keep:
            _keep(router)


def _serve_arguments(args: argparse.Namespace) -> list[str]:
    if not args.speculative:
        return SERVE_ARGUMENTS
    draft = {
        "method": "dspark",
        "model": str(MODEL.with_name("tiny-dspark-gqa")),
        "num_speculative_tokens": 3,
    }
    return [*SERVE_ARGUMENTS, "--speculative-config", json.dumps(draft), "--use-replayssm"]


def _print_acceptance(server: Server) -> None:
    steps, drafted, accepted = (
        server.metric(f"vllm:spec_decode_num_{name}_total")
        for name in ("drafts", "draft_tokens", "accepted_tokens")
    )
    if not steps:
        print("The completion was too short for a draft.")
        return
    print(
        f"{accepted:.0f} of {drafted:.0f} draft tokens were accepted ({accepted / drafted:.0%}),"
        f" so a step gave {1 + accepted / steps:.2f} tokens."
    )


def _print_launches(launches: Counter[tuple[str, str]]) -> None:
    for (operator, name), calls in sorted(launches.items()):
        print(f"  {operator:<20} {name:<8} {calls:>5}")


def _wait_with_progress(server: Server) -> None:
    started, shown = time.monotonic(), set()

    def show() -> None:
        log = server.log()
        for marker, stage in _STAGES.items():
            if marker in log and stage not in shown:
                shown.add(stage)
                print(f"  {time.monotonic() - started:4.0f} s  {stage}", flush=True)

    server.wait_until_ready(show)
    print(f"  {time.monotonic() - started:4.0f} s  ready")


def _complete(server: Server, prompt: str, max_tokens: int) -> None:
    request = {
        "prompt": prompt,
        "max_tokens": max_tokens,
        "temperature": 0,
        "stream_options": {"include_usage": True},
    }
    bold, plain = ("\033[1m", "\033[0m") if sys.stdout.isatty() else ("", "")
    print(f"\n{prompt}", end="", flush=True)
    started, tokens = time.monotonic(), 0
    for event in server.stream("/v1/completions", request):
        for choice in event["choices"]:
            print(f"{bold}{choice['text']}{plain}", end="", flush=True)
        if event.get("usage"):
            tokens = event["usage"]["completion_tokens"]
    print(f"\n\n{tokens} tokens in {time.monotonic() - started:.2f} s, measured on this machine's CPU.")


def _launches(server: Server) -> Counter[tuple[str, str]]:
    return Counter(
        {(row["operator"], row["backend"]): row["calls"] for row in server.call(launch_counts.PATH)}
    )


def _keep(server: Server) -> None:
    print(
        f"\nThe server stays up until Ctrl-C; its log is {server.log_path}. Try:\n"
        f"  curl {server.url}/v1/completions -H 'Content-Type: application/json' \\\n"
        """    -d '{"prompt": "A class definition", "max_tokens": 64}'""",
        flush=True,
    )
    try:
        server.process.wait()
    except KeyboardInterrupt:
        return
    raise server.failure("the server stopped by itself")


def _text(value: str) -> str:
    if not value:
        raise argparse.ArgumentTypeError("must not be empty")
    return value
