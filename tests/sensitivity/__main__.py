"""Prints what `compare` makes of rounding and of faults: the tables of docs/source/tutorials/checking.md."""

import argparse
import os
import re
import sys
import tempfile
from pathlib import Path

from tests.sensitivity.servers import FAULTS, ON_DEEP_MODEL, ROUNDING, Variant, deep_model
from tests.support.serving import CHECKS
from vllm_ascend_k3.diagnostics.compare import record, recording
from vllm_ascend_k3.diagnostics.compare.differences import compare
from vllm_ascend_k3.fixtures import MODEL

VARIANTS = {"base": Variant(), **ROUNDING, **FAULTS}


def table(title, model, names, prefix_tokens, folder):
    def recorded(name):
        path = folder / (re.sub(r"[^\w.]+", "-", f"{title} {name}").strip("-") + ".json")
        if not path.exists():
            with (
                tempfile.TemporaryDirectory() as scratch,
                VARIANTS[name].serving(model, Path(scratch)) as server,
            ):
                path.write_text(recording.record(server.url, prefix_tokens=prefix_tokens).model_dump_json())
        return record.load(path)

    base = recorded("base")
    yield f"\n| B, on the {title} model | Limit | prefill | decode | batch | prefix | Exit |\n{'|---' * 7}|"
    for name in names:
        result = compare(base, recorded(name))
        cells = [cell(part) for part in result.parts]
        status = 1 if result.start else 2 if result.gaps else 0
        yield f"| {name} | {result.limit:.2f} | {' | '.join(cells)} | {status} |"


def cell(part):
    text = f"{part.median:.3f}" + (f" ({part.outliers})" if part.outliers else "")
    return f"**{text}**" if part.start else text


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sensitivity", description=__doc__)
    parser.add_argument("--records", type=Path, help="keep the records here, and reuse those that are there")
    kept = parser.parse_args().records
    os.environ.setdefault(CHECKS, "0")
    with tempfile.TemporaryDirectory() as scratch:
        (folder := kept or Path(scratch, "records")).mkdir(parents=True, exist_ok=True)
        for lines in (
            table("tiny", MODEL, [*ROUNDING, *FAULTS], None, folder),
            table("deep", deep_model(Path(scratch)), ON_DEEP_MODEL, 384, folder),
        ):
            for line in lines:
                sys.stdout.write(f"{line}\n")
                sys.stdout.flush()


if __name__ == "__main__":
    main()
