"""Times a case on a subject: a backend on a chip, modelled in the twin or measured on a device."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from vllm_ascend_k3 import envs
from vllm_ascend_k3.bench import model
from vllm_ascend_k3.bench.cases.work import Case, Tensors, Work
from vllm_ascend_k3.bench.ops import measure
from vllm_ascend_k3.ops.policy import backends_of, operators


@dataclass(frozen=True)
class Subject:
    backend: str
    # One of the twin's chips, or the name of the device.
    soc: str
    # None for the twin.
    device: str | None = None
    # For a peer: by operator, its function, which takes the keywords of ours.
    peer: Mapping[str, Callable[..., object]] | None = None
    # For the twin: CANN's name of the part to model, if that is not the chip's default.
    part: str | None = None
    # For a peer: the operators that are modelled without values. The others compute, in case they steer by
    # what they copy.
    dry: frozenset[str] = frozenset()

    def serves(self, case: Case) -> bool:
        if self.peer is not None:
            return case.has_peers and case.op in self.peer and (self.device is not None or case.modelled)
        if case.op not in operators() or (self.device is None and self.soc not in case.socs):
            return False
        return self.backend in backends_of(case.op)


@dataclass(frozen=True)
class Row:
    op: str
    case: str
    backend: str
    soc: str
    time_us: float
    limit_us: float
    # None if measured.
    timing: model.Timing | None

    @property
    def kind(self) -> str:
        return "measured" if self.timing is None else "modelled"

    def as_json(self) -> dict[str, str | float]:
        names = {name: getattr(self, name) for name in ("op", "case", "backend", "soc", "kind")}
        return {**names, "time_us": round(self.time_us, 3), "limit_us": round(self.limit_us, 3)}


def limit_us(work: Work, peaks: tuple[float, float, float]) -> float:
    """One launch, and the larger of the compulsory bytes and the definition's arithmetic."""
    launch_us, bytes_per_us, operations_per_us = peaks
    return launch_us + max(work.compulsory_bytes / bytes_per_us, work.operations / operations_per_us)


def time_case(
    case: Case, subject: Subject, *, trace: bool = False, guesses_doubled: bool = False, calls: int = 1
) -> Row:
    """A measured time is a share of so many `calls` in a row, each on tensors of its own."""
    device, peer = subject.device, subject.peer
    torch.manual_seed(0)
    computes = peer is not None and case.op not in subject.dry
    work = case.work(Tensors(device or "cpu", filled=device is not None or computes))
    function = peer[case.op] if peer else work.function
    settings = {} if peer else {envs.BACKEND: subject.backend}
    timing, chip = None, subject.part or subject.soc
    if device is None:
        modelled = model.modelled(
            computes=computes, trace=trace, guesses_doubled=guesses_doubled, part=subject.part
        )
        with envs.overridden({**settings, envs.SOC: subject.soc}), modelled as timing:
            function(**work.arguments)
        time_us, peaks = timing.time_us, model.peaks(chip)
    else:
        works = [work, *(case.work(Tensors(device, filled=True)) for _ in range(calls - 1))]
        runs = [functools.partial(function, **each.arguments) for each in works]
        # The torch backend reads offsets on the host, which no graph can hold.
        with envs.overridden(settings):
            time_us = measure.each_us(runs, device, graph=subject.backend != "torch")
        peaks = measure.peaks(device, calls)
    return Row(case.op, case.name, subject.backend, chip, time_us, limit_us(work, peaks), timing)
