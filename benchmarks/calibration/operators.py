"""vllm-ascend's operators, unmodified, at the shapes for which a device's times were published."""

import functools
from pathlib import Path

import torch
from torch import Tensor

from vllm_ascend_k3 import twin
from vllm_ascend_k3.bench import model
from vllm_ascend_k3.bench.cases.ascendc import CASES
from vllm_ascend_k3.bench.cases.work import Tensors
from vllm_ascend_k3.bench.ops import ascend_peers
from vllm_ascend_k3.twin import peer

HIDDEN, BANK_ROWS = 7168, 8


@functools.cache
def attn_res_fwd_on_a5() -> twin.Operator:
    csrc = peer.sources(peer.VERSION)
    include = [Path(__file__).with_name("dry_registers"), csrc / "common/include", csrc / "utils/inc"]
    folder = csrc / "attention/attn_res_fwd"
    return twin.Operator(folder, "AttnResFwd", soc="a5", include=include, checks=False, check_cpp=False)


def attn_res_fwd(soc: str, tokens: int, blocks: int) -> None:
    """With the addend and the output's norm, as its README has it."""
    new = Tensors("cpu", filled=False)
    running_sum, addend, out, total = (new(tokens, HIDDEN) for _ in range(4))
    bank = new(tokens, BANK_ROWS, HIDDEN)
    operator = attn_res_fwd_on_a5() if soc == "a5" else peer.operator("AttnResFwd", checks=False)
    operator(
        [running_sum, bank, new(1, HIDDEN), new(HIDDEN), addend, new(HIDDEN)],
        [out, total, out],
        valid_blocks=blocks,
        block_token_stride=bank.stride(0),
        output_norm_eps=1e-5,
        fuse_add=True,
    )


def chunk_kda_fwd(soc: str, heads: int, tokens: int) -> None:
    """One sequence: the start of a benchmark's longer one."""
    (case,) = (case for case in CASES if (case.op, case.name) == ("chunk_kda_fwd", f"h{heads}_t8192"))
    arguments = case.work(Tensors("cpu", filled=False)).arguments
    arguments |= {name: arguments[name][:tokens] for name in ("q", "k", "v", "g", "beta")}
    ascend_peers.chunk_kda_fwd(**arguments | {"cu_seqlens": torch.tensor([0, tokens])})


def gdn_gating(a_log: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    g, beta = torch.empty(1, *a.shape), b.new_empty(1, *b.shape)
    peer.operator("FusedGdnGating", checks=False)([a_log, a, b, dt_bias], [g, beta])
    return g, beta


def fused_gdn_gating(soc: str, heads: int, tokens: int) -> None:
    a, b = (torch.empty(tokens, heads, dtype=torch.bfloat16) for _ in range(2))
    gdn_gating(torch.empty(heads), a, b, torch.empty(heads))


# Each with whether its timing repeated one call, and so found its tensors in L2.
OPERATORS = {
    "AttnResFwd": (attn_res_fwd, True),
    "ChunkKdaFwd": (chunk_kda_fwd, False),
    "FusedGdnGating": (fused_gdn_gating, True),
}


def modelled_us(operator: str, part: str, **sizes: int) -> float:
    launch, warm_l2 = OPERATORS[operator]
    with model.modelled(part=part, warm_l2=warm_l2) as timing:
        launch(model.parts()[part].soc, **sizes)
    return timing.time_us
