"""The records of `bench step` against new recordings."""

from collections import Counter

import pytest

from tests.step import record
from tests.support.ascend.engine import forked
from vllm_ascend_k3.bench.step import pricing, records
from vllm_ascend_k3.platforms.ascend import support

pytestmark = pytest.mark.usefixtures("worker_imports")


def shipped(preset, phase):
    return next(step for step in records.read(preset) if step.phase == phase and step.layers)


def recorded(step, layers, folder, models_stock=False, **options):
    def run():
        server = record.Server(step.preset, step.point, step.role, folder, **options)
        return server.record(layers, {step.phase: [step.size]}, models_stock=models_stock)

    return record.in_a_fork(run)[step.phase, step.size]


def without_times(launches):
    counts = Counter()
    for kernel, count in launches.items():
        counts[kernel._replace(twin_us=None)] += count
    return counts


def our_times(launches):
    times = Counter()
    for kernel, count in launches.items():
        if kernel.operator.startswith("npu_"):
            times[kernel.operator] += count * kernel.twin_us
    return dict(times)


def assert_is_current(step, folder):
    """Stock's kernels are not modelled again, since that would download and compile them."""
    ours = recorded(step, support.DEFAULT_LAYERS, folder)
    assert tuple(step.layers) == support.LAYERS, "run `make steps`"
    assert without_times(ours) == without_times(step.ours), "run `make steps`"
    assert our_times(ours) == pytest.approx(our_times(step.ours), rel=0.02), "run `make steps`"


@pytest.mark.chips("a3")
@forked
def test_the_records_of_a_decode_are_current(tmp_path):
    assert_is_current(shipped("a3-4node", "decode"), tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("phase", ["prefill", "decode"])
@forked
def test_the_records_of_eight_nodes_are_current(phase, chip, tmp_path):
    assert_is_current(step := shipped(f"{chip}-8node-pd", phase), tmp_path)
    assert without_times(recorded(step, (), tmp_path)) == without_times(step.stock), "run `make steps`"


@pytest.mark.long
@pytest.mark.chips("a3")
@pytest.mark.parametrize("side", ["stock", "ours"])
@forked
def test_all_93_layers_launch_what_the_few_stand_for(side, tmp_path):
    step, layers = shipped("a3-4node-mla", "decode"), support.DEFAULT_LAYERS * (side == "ours")
    few, every = getattr(step, side), recorded(step, layers, tmp_path, models_stock=True, every_layer=True)

    def by_operator(launches):
        return sum((Counter({kernel[:2]: count}) for kernel, count in launches.items()), Counter())

    assert by_operator(every) == by_operator(few)
    assert pricing.total_us(every, step) == pytest.approx(pricing.total_us(few, step), rel=0.003)
