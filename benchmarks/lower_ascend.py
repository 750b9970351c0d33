"""Compiles each Triton kernel for Ascend as far as PyPI's tools go, and says where it stops: `make lower`.

Triton must be triton-ascend. The last step, from HIVM to a binary, needs CANN's `hivmc`.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from functools import partialmethod
from pathlib import Path
from typing import Any, NamedTuple

import ascendnpuir
from triton._C.libtriton import ir
from triton.backends.ascend import compiler
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction
from triton_launches import CHOSEN, cases_of, launch

from vllm_ascend_k3.ops.triton import settings


class Chip(NamedTuple):
    """The options are triton-ascend's defaults for it."""

    name: str
    options: dict[str, bool]
    passes: dict[str, bool]
    # What the compiler says when all that is missing is the last step.
    last_words: bytes


_BOTH = {"hfusion-compile": True, "triton-kernel-compile": True}
CHIPS = {
    "a3": Chip(
        "Ascend910_9382", {}, _BOTH | {"auto-multi-buffer": True, "hivm-compile": True},
        b"External hivmc run fails",
    ),
    "a5": Chip(
        "Ascend950DT_9582", {"compile_on_910_95": True, "enable_select_analysis": True},
        _BOTH | {"auto-multi-buffer": False, "auto-bind-sub-block": False}, b"Cannot find hivmc-a5",
    ),
}  # fmt: skip

stopped: list[JITFunction] = []


def to_linalg(chip: Chip, kernel: JITFunction, arguments: tuple[Any, ...], constants: dict[str, Any]) -> str:
    target = compiler.AscendBackend(GPUTarget("npu", chip.name, 0))
    options = target.parse_options(chip.options)
    values = {p.name: p.default for p in kernel.params if p.has_default}
    values |= dict(zip(kernel.arg_names, arguments, strict=False)) | constants
    # As in a launch, None and 1 become constants, and alignments are noted.
    attributes = target.get_attrs_descriptor(kernel.params, [values[name] for name in kernel.arg_names])
    ones = attributes.get_constants()
    fixed = {
        p.name: values[p.name]
        for p in kernel.params
        if p.is_constexpr or values[p.name] is None or p.num in ones
    }
    signature = {n: kernel._type_of(kernel._key_of(values[n])) for n in kernel.arg_names if n not in fixed}
    context, metadata = ir.context(), dict(vars(options))
    ir.load_dialects(context)
    target.load_dialects(context)
    source = ASTSource(kernel, signature, fixed, attributes)
    module = source.make_ir(options, target.get_codegen_implementation(), target.get_module_map(), context)
    module = compiler.make_ttir(module, metadata, options)
    linalg = compiler.ttir_to_linalg(module, metadata, options, named_ops=True)
    return compiler._parse_linalg_metadata(linalg, metadata)[0]


def to_hivm(chip: Chip, linalg: str) -> None:
    """The passes plan the UB, so they refuse a kernel that does not fit it."""
    tools = Path(ascendnpuir.__file__).with_name("bin")
    flags = [f"--target={chip.name}", *(f"--enable-{name}={on}" for name, on in chip.passes.items())]
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "kernel.mlir")
        source.write_text(linalg)
        command = [tools / "bishengir-compile", source, *flags, "-o", source.with_suffix("")]
        # It looks for its A5 form on the path.
        environment = os.environ | {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
        result = subprocess.run(command, env=environment, capture_output=True, check=False)
    if chip.last_words not in result.stderr:
        result.check_returncode()


def lower(
    kernel: JITFunction, chip: Chip, *arguments: Any, grid: object, warmup: bool, **constants: Any
) -> None:
    reached = "Triton IR"
    try:
        linalg = to_linalg(chip, kernel, arguments, constants)
        reached = "Linalg"
        to_hivm(chip, linalg)
        reached = "HIVM"
    except subprocess.CalledProcessError as error:
        causes = re.findall(r"(?:error: (?!Failed to run)|: (?=Assertion))(.*)", error.stderr.decode())
        reached += f", then {causes[0] if causes else error}"
        stopped.append(kernel)
    print(f"    {kernel.__name__:<16} reaches {reached}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", metavar="OPERATOR", help=f"of {', '.join(CHOSEN)}")
    parser.add_argument("--soc", choices=CHIPS, default="a3")
    args = parser.parse_args()
    if unknown := set(args.operators) - set(CHOSEN):
        parser.error(f"got {', '.join(sorted(unknown))}, expected some of {', '.join(CHOSEN)}")
    JITFunction.run = partialmethod(lower, CHIPS[args.soc])
    for case in cases_of({name: CHOSEN[name] for name in args.operators or CHOSEN}):
        print(case.op, case.name)
        launch(case, settings.NPU)
    sys.exit(bool(stopped))


if __name__ == "__main__":
    main()
