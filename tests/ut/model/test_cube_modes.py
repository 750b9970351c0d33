"""What unit flags and HF32 change in the cube's time."""

import pytest


def test_unit_flags_let_the_product_and_its_drain_overlap(model):
    events, along, across = (model("sums_through_one_buffer", mode, False) for mode in range(3))
    busy = [events.busy_us[pipe] for pipe in ("cube M", "cube FIX")]
    assert max(busy) < along.time_us - along.launch_us < 1.15 * max(busy) < sum(busy)
    assert sum(busy) < across.time_us - across.launch_us < events.time_us - events.launch_us


def test_hf32_doubles_the_rate(model):
    exact, rounded = (model("sums_through_one_buffer", 0, hf32).busy_us["cube M"] for hf32 in (False, True))
    assert rounded == pytest.approx(exact / 2, rel=0.03)
