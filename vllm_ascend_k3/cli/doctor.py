"""Check the versions, CANN, the chip, the operators and Mooncake, and say how to fix each problem."""

import argparse
import json
import textwrap

from vllm_ascend_k3.errors import CommandError

_TOPIC_WIDTH = 28


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--require", choices=["npu"], help="fail unless our operators would run on an NPU")
    parser.add_argument("--json", action="store_true", help="print all that a bug report needs, as JSON")


def run(args: argparse.Namespace) -> None:
    from vllm_ascend_k3.diagnostics import doctor

    findings = []
    for finding in doctor.examine(require_npu=args.require == "npu"):
        findings.append(finding)
        if not args.json:
            start = f"{'PROBLEM' if finding.fix else 'ok':<8}{finding.topic:<{_TOPIC_WIDTH}} "
            text = finding.found + (finding.fix and f"\nFix: {finding.fix}")
            print(start + textwrap.indent(text, " " * len(start)).lstrip(), flush=True)
    if args.json:
        print(json.dumps(doctor.report(findings), indent=2))
    if problems := [finding.topic for finding in findings if finding.fix]:
        raise CommandError(f"problems with {', '.join(problems)}")
