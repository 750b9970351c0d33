"""The `vllm-ascend-k3` command. Each subcommand is a module with `add_arguments` and `run`.

`run` may return an exit status.
"""

import argparse
import signal
import sys
from collections.abc import Sequence

from vllm_ascend_k3.cli import bench, checkpoint, compare, demo, doctor, recipe, selftest
from vllm_ascend_k3.errors import CommandError

SUBCOMMANDS = {
    "demo": demo,
    "doctor": doctor,
    "selftest": selftest,
    "compare": compare,
    "bench": bench,
    "checkpoint": checkpoint,
    "recipe": recipe,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="vllm-ascend-k3", description="Kimi K3 on Ascend NPUs, with vLLM.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, module in SUBCOMMANDS.items():
        module.add_arguments(subparsers.add_parser(name, help=module.__doc__, description=module.__doc__))
    args = parser.parse_args(argv)

    # Unwind as on Ctrl-C, so that no server outlives the command.
    for signum in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signum, signal.default_int_handler)
    try:
        return SUBCOMMANDS[args.command].run(args) or 0
    except CommandError as error:
        print(f"\n{parser.prog}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nStopped.", file=sys.stderr)
        return 128 + signal.SIGINT
