"""Check the versions, CANN, the chip, the operators and Mooncake, and say how to fix each problem."""

import argparse

from vllm_ascend_k3.errors import CommandError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> None:
    from vllm_ascend_k3.diagnostics.doctor import examine

    problems = []
    for topic, found, fix in examine():
        print(f"{'PROBLEM' if fix else 'ok':<8}{topic:<20}{found}", flush=True)
        if fix:
            print(f"{'':<28}Fix: {fix}")
            problems.append(topic)
    if problems:
        raise CommandError(f"problems with {', '.join(problems)}")
