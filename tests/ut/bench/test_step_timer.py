"""The step clock, and what `bench serve` refuses before it starts a server."""

from types import SimpleNamespace

import pytest

from vllm_ascend_k3.bench.serve.step_timer import Clock
from vllm_ascend_k3.cli import main


def test_each_moment_goes_to_the_innermost_part():
    elapsed = [0]

    def spend(seconds, then=lambda: None):
        elapsed[0] += seconds
        then()
        elapsed[0] += seconds

    model, clock = SimpleNamespace(), Clock(lambda: elapsed[0])
    model.reduce = lambda: spend(1)
    model.attend = lambda: spend(10, model.reduce)
    model.step = lambda: spend(100, model.attend)
    for method, part in (("reduce", "communication"), ("attend", "kda"), ("step", "rest")):
        clock.time(model, method, part)
    clock.phase, clock.steps["decode"] = "decode", 2
    model.step()
    model.attend()  # Outside any step, as in a dummy run.
    model.step()
    times = dict(kda_ms=20e3, mla_ms=0, moe_ms=0, communication_ms=2e3, rest_ms=200e3)
    assert clock.take() == [dict(phase="decode", steps=2, **times)]
    assert clock.take() == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "nowhere"], "--model: got nowhere, expected a checkpoint's folder"),
        (["--backend", "torch", "kda_decode=abacus"], "got 'abacus', expected one of ascendc"),
        (["--output-len=1"], "--output-len: got 1"),
    ],
)
def test_bad_options(capsys, arguments, message):
    assert main(["bench", "serve", *arguments]) == 1
    assert message in capsys.readouterr().err
