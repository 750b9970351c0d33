"""How each kind of device divides the work. Only CUDA's settings are measured, on Hopper."""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(frozen=True)
class Settings:
    """Each dictionary holds a kernel's tile sizes and the compiler's options for it."""

    recur: dict[str, Any]
    prepare: dict[str, Any]
    scan: dict[str, Any]
    # For more programs than `processors`: the same ROWS, in less shared memory.
    crowded_scan: dict[str, Any]
    # For long sequences, if one has that many: more ROWS, so that fewer programs read each chunk.
    wide_scan: dict[str, Any]
    decode: dict[str, Any]
    # With drafts, a program has several tokens' work for each row that it reads.
    verify: dict[str, Any]
    replay: dict[str, Any]
    conv: dict[str, Any]
    group: dict[str, Any]
    # For more pairs than one block holds.
    group_blocks: dict[str, Any]
    # `workers` is the number of programs among which MLA's decode shares out the cache.
    attend: dict[str, Any]
    merge: dict[str, Any]
    # For more queries and heads in a request than `attend` has ROWS.
    merge_wide: dict[str, Any]
    copy: dict[str, Any]
    # The programs of a state copy.
    copiers: int
    # The elements of a program that takes several rows, or part of one.
    tile: int
    # By operator, the elements of a tile that one warp takes.
    per_warp: dict[str, int] = field(default_factory=dict)
    route: dict[str, Any] = field(default_factory=dict)
    # For a kernel that writes as much as it reads, which Hopper runs faster if its writes leave L2 first.
    eviction: str = ""
    # Whether tiles may be fetched through tensor descriptors, which triton-ascend lacks.
    descriptors: bool = False
    # Whether tiles are arranged for the registers of Hopper's matrix products.
    warpgroup: bool = False
    # Whether it runs the kernels that are written in Gluon, for Hopper alone.
    hopper: bool = False
    # Sequences are cut into segments while their programs fit these, and while each keeps so many chunks.
    processors: int = 0
    segment_chunks: int = 16
    # Each segment applies the summaries of all before it, so that more of them stop paying.
    most_segments: int = 11
    most_programs: int = 2**31 - 1


# Half a state is 32 KiB, which leaves the UB room for its temporaries.
NPU = Settings(
    recur=dict(ROWS=64),
    prepare={},
    scan=dict(ROWS=64, STAGES=1),
    crowded_scan=dict(ROWS=64, STAGES=1),
    wide_scan=dict(ROWS=64, STAGES=1),
    decode=dict(ROWS=32),
    verify=dict(ROWS=32, STRIPS=1),
    replay=dict(ROWS=32, STRIPS=1),
    conv=dict(CHUNK=16, BLOCK=256),
    group=dict(TILE=8),
    group_blocks=dict(BLOCK=64, TILE=16),
    # A5's compiler crashes on a tile of scores that is one 16 × 16 fractal.
    attend=dict(ROWS=16, TILE=32, STAGES=1, workers=24),
    merge=dict(PARTS=16, BLOCK=512),
    merge_wide=dict(PARTS=16, BLOCK=512),
    copy=dict(BLOCK=8192),
    copiers=48,
    tile=4096,
    # TRITON_ALL_BLOCKS_PARALLEL would lift it, but not for a kernel that is already compiled or cached.
    most_programs=2**16 - 1,
)

# The interpreter pays for each program. It cuts short sequences too, so that tests reach that code.
INTERPRETER = Settings(
    recur=dict(ROWS=128),
    prepare={},
    scan=dict(ROWS=128, STAGES=1),
    crowded_scan=dict(ROWS=128, STAGES=2),
    wide_scan=dict(ROWS=128, STAGES=2),
    decode=dict(ROWS=64),
    verify=dict(ROWS=128, STRIPS=2),
    replay=dict(ROWS=128, STRIPS=4),
    conv=dict(CHUNK=32, BLOCK=256),
    group=dict(TILE=256),
    group_blocks=dict(BLOCK=256, TILE=256),
    attend=dict(ROWS=16, TILE=32, STAGES=2, workers=5),
    merge=dict(PARTS=2, BLOCK=256),
    merge_wide=dict(PARTS=4, BLOCK=512),
    copy=dict(BLOCK=4096),
    copiers=16,
    tile=16384,
    descriptors=True,
    warpgroup=True,
    processors=6,
    segment_chunks=1,
)


def settings_for(device: torch.device) -> Settings:
    if device.type == "cuda":
        return _cuda(device)
    return NPU if device.type == "npu" else INTERPRETER


@functools.cache
def _cuda(device: torch.device) -> Settings:
    properties: Any = torch.cuda.get_device_properties(device)
    processors = properties.multi_processor_count
    roomy = properties.shared_memory_per_block_optin >= 225 * 1024
    return Settings(
        recur=dict(ROWS=4, num_warps=1),
        prepare=dict(num_warps=4, maxnreg=128),  # four programs on a multiprocessor
        scan=dict(ROWS=64, STAGES=3 if roomy else 2, num_warps=4),
        crowded_scan=dict(ROWS=64, STAGES=2, num_warps=4),  # two
        wide_scan=dict(ROWS=128, STAGES=3 if roomy else 2, num_warps=8),
        decode=dict(ROWS=32, num_warps=8, maxnreg=80),  # three
        verify=dict(ROWS=128, STRIPS=2, num_warps=8, maxnreg=128),  # two
        replay=dict(ROWS=128, STRIPS=4, num_warps=8, maxnreg=128),
        conv=dict(CHUNK=32, BLOCK=64, num_warps=4),
        group=dict(TILE=8, num_warps=4),
        group_blocks=dict(BLOCK=256, TILE=128, num_warps=4),
        attend=dict(ROWS=16, TILE=32, STAGES=2, num_warps=4, workers=2 * processors),
        merge=dict(PARTS=32, BLOCK=128, num_warps=1),
        merge_wide=dict(PARTS=8, BLOCK=256, num_warps=1),
        copy=dict(BLOCK=4096, num_warps=8),
        copiers=8192,
        tile=2048,
        per_warp=dict(rms_norm=256, attn_residual=1024, situ_and_mul=256, moe_combine=1024),
        route=dict(num_warps=1),
        eviction="evict_last",
        descriptors=True,
        warpgroup=True,
        hopper=properties.major == 9,
        processors=processors,
    )
