"""vllm-ascend's own kernels, unmodified, as its source distributions have them."""

import functools
import logging
import os
import re
import subprocess
import tempfile
import venv
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from vllm_ascend_k3.envs import cache_folder
from vllm_ascend_k3.twin.programs import Operator

# The last release with KDA kernels of its own, and the one that the plugin works with.
KDA_VERSION, VERSION = "0.27.1rc1", "0.35.0rc1"
SHA256 = {
    KDA_VERSION: "6fa8b357b624df4c8810c445da24082a9147009d8fe1db33eff815c8ab9805f0",
    VERSION: "d83ef6f6948033cbe43ea1ef6db078c6ef0a507b3cf662b541634b66416ac48e",
    "0.21.0rc1": "9c0a2e432a2135f46c753c9f5f3718a95ef86872f041ad331028dadfced3e06c",
}
_CATLASS = "third_party/catlass/include"
# The chunk kernel breaks three rules that would stop a launch. See docs/source/against-vllm-ascend.md.
EXEMPTIONS = {
    "two TPipes": ("-DTWIN_NESTED_PIPES",),
    "events 6 and 7": ("-DTWIN_RESERVED_EVENTS",),
    "an uninitialised event id": ("-ftrivial-auto-var-init=zero", "-fno-lifetime-dse"),
}
# It is too large to inline whole. The twin's calls still are, so that each has a line of the kernel's.
_INLINE_ONLY_CALLS = "-DTWIN_NO_FLATTEN", "--param=early-inlining-insns=200"


class Build(NamedTuple):
    """What an operator's CMakeLists.txt says. Paths are inside `csrc`."""

    version: str
    folder: str
    include: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    auto_sync: bool = False


BUILDS = {
    "RecurrentKda": Build(KDA_VERSION, "attention/recurrent_kda"),
    "KdaGateCumsum": Build(KDA_VERSION, "attention/kda_gate_cumsum"),
    "KdaLayoutSwap12": Build(KDA_VERSION, "attention/kda_layout_swap12"),
    "ChunkKdaFwd": Build(
        KDA_VERSION,
        "attention/chunk_kda_fwd",
        include=(_CATLASS, "moe/common", "moe/chunk_gated_delta_rule_fwd_h/op_kernel"),
    ),
    "AttnResFwd": Build(VERSION, "attention/attn_res_fwd"),
    "AttnResFwdWithExpertAdd": Build(
        VERSION,
        "attention/attn_res_fwd_with_expert_add",
        sources=("attention/attn_res_fwd/op_host/attn_res_fwd_tiling.cpp",),
    ),
    "AddRmsNormBias": Build(VERSION, "moe/add_rms_norm_bias"),
    "CausalConv1dUpdatePackedQkvBeta": Build(VERSION, "attention/causal_conv1d_update_packed_qkv_beta"),
    "DequantSituQuant": Build(VERSION, "moe/dequant_situ_quant", auto_sync=True),
    "FusedTransposeGatedRmsnorm": Build(VERSION, "attention/fused_transpose_gated_rmsnorm"),
    "RmsNormDynamicQuant": Build(VERSION, "attention/rms_norm_dynamic_quant"),
    # K3 does not use it. Its published times calibrate the cost model.
    "FusedGdnGating": Build("0.21.0rc1", "attention/fused_gdn_gating", auto_sync=True),
}

logger = logging.getLogger(__name__)


@functools.cache
def operator(operator_type: str, *, checks: bool = True) -> Operator:
    """For an A3. On an A5 these operators take more of the register API than the twin runs."""
    build = BUILDS[operator_type]
    csrc, mixed = sources(build.version), _CATLASS in build.include
    return Operator(
        csrc / build.folder,
        operator_type,
        include=[csrc / folder for folder in ("common/include", "utils/inc", *build.include)],
        sources=[csrc / path for path in build.sources],
        defines=catlass_defines(csrc / _CATLASS, "block_mmad_pingpong_tla") if mixed else None,
        split_cores=mixed,
        flags=(*_INLINE_ONLY_CALLS, *chain(*EXEMPTIONS.values())) if mixed else (),
        checks=checks,
        check_cpp=checks and not mixed,
        auto_sync=build.auto_sync,
    )


def catlass_defines(include: Path, *blocks: str) -> dict[str, int]:
    """For an A3. Its casts and its other blocks need more of AscendC, so their guards leave them out."""
    patterns = "gemm/block/block_mmad_*", "gemm/tile/cast_*", "epilogue/block/block_epilogue_*"
    others = [
        path for each in patterns for path in include.glob(f"catlass/{each}") if path.stem not in blocks
    ]
    guards = sorted(re.findall(r"#ifndef (\w+)", path.read_text())[0] for path in others)
    return dict.fromkeys(guards, 1) | {"CATLASS_ARCH": 2201}


def sources(version: str) -> Path:
    """The distribution's `csrc`, which is downloaded to the cache on first use."""
    target = cache_folder() / f"vllm-ascend-{version}"
    if not target.is_dir():
        logger.info("Downloading the sources of vllm-ascend %s to %s", version, target)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            unpacked = _download(version, Path(scratch))
            try:
                unpacked.rename(target)
            except OSError:
                if not target.is_dir():  # unless another process came first
                    raise
    return target


def _download(version: str, scratch: Path) -> Path:
    # pip checks the hash, unpacks, and would then run setup.py for the metadata. In an empty environment
    # it stops just before that, at the missing build requirements, and --no-clean leaves the files.
    venv.create(scratch / "empty", with_pip=True, symlinks=True)
    (wanted := scratch / "wanted.txt").write_text(f"vllm-ascend=={version} --hash=sha256:{SHA256[version]}\n")
    options = "--no-deps --no-binary :all: --no-build-isolation --check-build-dependencies --no-clean"
    pip = subprocess.run(
        [scratch / "empty/bin/python", "-I", "-m", "pip", "download", *options.split(), "-r", wanted],
        cwd=scratch,
        env={**os.environ, "TMPDIR": str(scratch)},
        capture_output=True,
        text=True,
        check=False,
    )
    found = list(scratch.glob("pip-download-*/*/csrc"))
    if not found or "build dependencies" not in pip.stderr:
        raise RuntimeError(f"pip could not download vllm-ascend {version}:\n{pip.stderr.strip()}")
    return found[0]
