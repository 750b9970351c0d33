"""On a GPU: each Triton operator is captured, then replayed on fresh inputs beside the torch backend."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.ops.kda_case import relative_error
from tests.support.ops.triton_backend import ON_GPU
from vllm_ascend_k3.bench.cases.ascendc import CASES
from vllm_ascend_k3.bench.cases.work import Tensors

pytestmark = pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")


def fewer_sequences(arguments):
    """Three live rows, with garbage behind them."""
    arguments["cu_seqlens"][4:] = torch.randint(-9, 999, arguments["cu_seqlens"][4:].shape)
    arguments["state_indices"][3:] = -1
    arguments["num_accepted_tokens"][1] = 1


def one_long_prompt(arguments):
    """The graph was captured with none that is cut."""
    arguments["cu_seqlens"].copy_(torch.tensor([0, 70, 1000, 8000, 8000, 8100, 3, 0]))


def shorter(arguments):
    arguments["cu_seqlens"][1] = 1001


def other_lengths(arguments):
    arguments["seq_lens"].copy_(torch.tensor([70001, 1, 0, 2047, 33] + [-5] * 27))


def other_drafts(arguments):
    arguments["cu_seqlens_q"][1:] = torch.randint(0, 9, (32,)).cumsum(0)


def other_columns(arguments):
    arguments["source_columns"][::2], arguments["target_columns"][::4] = 1, 0


def tensors(*values):
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


@pytest.mark.parametrize(
    ("op", "name", "change"),
    [
        ("chunk_kda_fwd", "b7_h12_ragged", one_long_prompt),
        ("kda_decode", "b128_h12_t1", None),
        ("kda_decode", "b32_h12_t1", fewer_sequences),
        ("kda_decode", "b32_h6_t8", fewer_sequences),
        ("kda_decode", "b32_h6_t8_replay", None),
        ("kda_decode", "b32_h6_t8_replay", fewer_sequences),
        ("causal_conv1d", "h12_t8192", shorter),
        ("rms_norm", "h12_t8192_gated", None),
        ("rms_norm", "w7168_t8192_add", None),
        ("attn_residual", "e4_t8192", None),
        ("situ_and_mul", "w3072_t8192", None),
        ("moe_route", "t32", None),
        ("moe_group", "t32", None),
        ("moe_group", "t8192", None),
        ("moe_combine", "t8192", None),
        ("state_copy", "b8_h12", other_columns),
        ("mla_decode", "b32_h12_uneven", None),
        ("mla_decode", "b32_h12_uneven", other_lengths),
        ("mla_decode", "b32_h12_t8_uneven", other_lengths),
        ("mla_decode", "b32_h6_t8_even", other_drafts),
    ],
)
def test_a_graph_replays_on_fresh_inputs(seeded, monkeypatch, op, name, change):
    case = next(case for case in CASES if (case.op, case.name) == (op, name))
    held, fresh = (case.work(Tensors("cuda", filled=True)) for _ in range(2))
    monkeypatch.setenv("VLLM_ASCEND_K3_BACKEND", "triton")
    held.function(**held.arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = held.function(**held.arguments)

    if change:
        change(fresh.arguments)
    for target, source in zip(tensors(held.arguments), tensors(fresh.arguments), strict=True):
        target.copy_(source)
    tree_map_only(torch.Tensor, lambda x: x.fill_(torch.nan if x.is_floating_point() else -7), results)
    graph.replay()
    monkeypatch.setenv("VLLM_ASCEND_K3_BACKEND", "torch")
    wanted = fresh.function(**fresh.arguments)
    for got, want in zip(tensors(results, held.arguments), tensors(wanted, fresh.arguments), strict=True):
        assert torch.equal(got, want) or (got.is_floating_point() and relative_error(got, want) < 0.005)
