"""The GPU peers are timed on the work that ours does."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.support.ops.kda_case import relative_error
from tests.support.ops.triton_backend import ON_GPU
from vllm_ascend_k3.bench.cases.ascendc import CASES
from vllm_ascend_k3.bench.cases.work import Tensors
from vllm_ascend_k3.bench.ops import compiled_peers, gpu_peers
from vllm_ascend_k3.bench.ops.timing import Row
from vllm_ascend_k3.cli import bench


@pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")
@pytest.mark.parametrize(
    ("peer", "name"),
    [
        ("FlashKDA", "h6_t8192"),
        ("FlashKDA", "b7_h12_ragged"),
        ("fla", "h6_t8192"),
        ("fla", "b8_h6_t1"),
        ("fla", "b8_h6_t8"),
    ],
)
def test_a_peer_computes_what_ours_does(peer, name):
    functions = gpu_peers.installed().get(peer) or pytest.skip(f"{peer} is not installed")
    case = next(case for case in CASES if case.op in functions and case.name == name)
    work = case.work(Tensors("cuda", filled=True))
    pool = "state_pool" if case.op == "chunk_kda_fwd" else "initial_state"
    out, final = functions[case.op](**work.arguments | {pool: work.arguments[pool].clone()})
    ours = work.function(**work.arguments)
    assert relative_error(out, ours if isinstance(ours, torch.Tensor) else ours[0]) < 0.02
    assert relative_error(final, work.arguments[pool]) < 0.02


def assert_same_results(function, op, name, device):
    case = next(case for case in CASES if (case.op, case.name) == (op, name))
    work, again = (torch.manual_seed(0) and case.work(Tensors(device, filled=True)) for _ in range(2))
    ours, theirs = work.function(**work.arguments), function(**again.arguments)
    if op == "kda_decode":
        theirs = theirs[0]
    elif op == "state_copy":
        ours, theirs = (
            [*each.arguments["conv_pools"], *each.arguments["state_pools"]] for each in (work, again)
        )
    for got, want in zip(tree_leaves(theirs), tree_leaves(ours), strict=True):
        assert got is want is None or relative_error(got, want.double()) < 0.02


@pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")
@pytest.mark.parametrize(
    ("peer", "op", "name"),
    [
        ("fla", "kda_decode", "b32_h12_t1"),
        ("FlashMLA", "mla_decode", "b32_h12_uneven"),
        ("FlashMLA", "mla_decode", "b32_h12_t4_even"),
        ("FlashMLA", "mla_decode", "b32_h12_t8_uneven"),
        ("compiled", "rms_norm", "h12_t8192_gated"),
        ("compiled", "rms_norm", "w7168_t8192_add"),
        ("compiled", "attn_residual", "e4_t8192"),
        ("compiled", "situ_and_mul", "w3072_t8192"),
        ("compiled", "moe_route", "t32"),
        ("compiled", "moe_group", "t32"),
        ("compiled", "moe_combine", "t8192"),
        ("compiled", "state_copy", "b1_h12"),
    ],
)
def test_the_other_operators_peers_do_too(peer, op, name):
    functions = gpu_peers.installed().get(peer) or pytest.skip(f"{peer} is not installed")
    assert_same_results(functions[op], op, name, "cuda")


@pytest.mark.parametrize("op", ["moe_route", "moe_group", "moe_combine"])
def test_what_is_given_to_torch_compile_is_the_same_function(op):
    assert_same_results(getattr(compiled_peers, op), op, "t32", "cpu")


def test_the_last_lines_count_the_cases_that_a_peer_wins(capsys):
    times = [("a", "triton", 10), ("a", "FlashKDA", 25), ("b", "triton", 10), ("b", "FlashKDA", 8)]
    times += [("b", "torch", 99), ("c", "FlashKDA", 1)]
    rows = [Row("chunk_kda_fwd", case, backend, "card", us, 1, None) for case, backend, us in times]
    bench._print_comparisons(rows, {"FlashKDA"})
    want = "chunk_kda_fwd: FlashKDA takes 0.80 to 2.50 times as long as triton, and is faster in 1 of 2.\n"
    assert capsys.readouterr().err == want
