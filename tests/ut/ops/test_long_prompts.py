"""Tiling, workspace and addresses at K3's full context of 2^20 tokens."""

import contextlib
import weakref
from dataclasses import replace

import pytest
import torch

from tests.support.ops.kda_case import Case, K, assert_close, int32, offsets

MILLION = 2**20


class Enough(Exception):
    pass


@pytest.fixture
def on_workspace(monkeypatch):
    """Calls a function with each workspace that the launcher takes from torch."""
    empty = torch.empty

    def watch(function):
        def spy(*arguments, **options):
            tensor = empty(*arguments, **options)
            if tensor.dtype == torch.uint8:
                function(tensor)
            return tensor

        monkeypatch.setattr(torch, "empty", spy)

    return watch


def unfilled(case, tokens, stride):
    """Only the pages that are written or read take memory."""
    x = torch.empty(tokens, stride, dtype=torch.bfloat16)
    heads = case.q.shape[1]
    q, k, v, g = x[:, : 4 * heads * K].unflatten(1, (4, heads, K)).unbind(1)
    return replace(case, q=q, k=k, v=v, g=g, beta=x[:, -heads:])


def test_the_workspace_stops_growing(twin_backend, on_workspace):
    sizes = []

    def note(workspace):
        sizes.append(workspace.nbytes)
        raise Enough

    on_workspace(note)
    for tokens in (1024, 16384, MILLION):
        with contextlib.suppress(Enough):
            unfilled(Case.random(1, 6), tokens, 4096).chunked()
    assert sizes[0] < sizes[1] == sizes[2] < 128 * 2**20


@pytest.mark.parametrize("operator", ["chunk", "recurrent"])
@pytest.mark.parametrize("backend", ["ascendc-a3"], indirect=True)
def test_the_last_tokens_of_a_million_lie_past_two_to_the_32(backend, operator):
    tail = Case.random(70, 1)
    case = unfilled(tail, MILLION, 4200)
    for x, values in zip(case.inputs, tail.inputs, strict=True):
        x[-70:] = values
    pool = tail.states(1)
    want, want_state = tail.definition(pool[0])
    cu_seqlens, slots = int32([MILLION - 70, MILLION]), int32([0])
    out = case.through_pool(operator, pool, cu_seqlens, slots)
    assert_close(out[-70:], want)
    assert_close(pool[0], want_state)
    assert not out[:-70].any()


def test_no_workspace_outlives_its_call(twin_backend, on_workspace):
    workspaces = []
    on_workspace(lambda workspace: workspaces.append(weakref.ref(workspace)))
    case = Case.random(3, 1)
    for _ in range(3):
        case.through_pool("chunk", case.states(1), offsets([3]), int32([0]))
    assert [workspace() for workspace in workspaces] == [None] * 3
