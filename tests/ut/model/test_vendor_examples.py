"""The model against the vendor's measurements in asc-devkit's examples, from which its constants come.

Agreeing with them shows that the timeline uses the constants as meant. `make calibrate` is the fair trial.
"""

import pytest


@pytest.mark.parametrize(
    ("a", "b", "target", "strides", "ticks"),
    [
        (0, 0x10100, 0x20000, (1, 8), 2390),
        (0, 0x4000, 0x10000, (1, 8), 4167),
        (0, 0x10000, 0x14100, (1, 8), 4167),
        (0, 0x10100, 0x4000, (1, 8), 2389),
        (0, 0x10100, 0x4020, (1, 8), 3751),
        (0, 0x10100, 0x10100, (1, 8), 2390),
        (0, 0x10100, 0x10100, (0, 1), 3584),
        (0, 0x10100, 0x10100, (0, 8), 2389),
    ],
)
def test_the_eight_scenarios_of_bank_conflict_ub(model, a, b, target, strides, ticks):
    launch = model("adds", a, b, target, *strides, False)
    # The device's counter ticks at 50 MHz.
    assert launch.time_us - launch.launch_us == pytest.approx(ticks / 50, rel=0.12)
    assert (sum(site.conflicts for site in launch.sites) > 0) == (ticks > 2400)


# That chip's memory has a peak of 1.8 TB/s, and A3's of 1.6.
@pytest.mark.parametrize(
    ("kernel", "cores", "tile", "measured_us"),
    [
        ("read_to_ub", 48, (1, 64), 548.2),
        ("read_to_ub", 48, (64, 64), 220.8),
        ("read_to_ub", 48, (64, 1024), 202.7),
        ("read_to_l1", 24, (64, 64), 283.5),
        ("read_to_l1", 24, (64, 256), 214.5),
    ],
)
def test_the_tiles_of_data_copy(model, kernel, cores, tile, measured_us):
    launch = model(kernel, 12288 // cores, 12288, *tile, 1, blocks=cores)
    assert launch.time_us - launch.launch_us == pytest.approx(measured_us, rel=0.13)


@pytest.mark.parametrize(("loop_of_bell", "measured_us"), [(0, 66.277), (1, 125.203), (2, 97.184)])
def test_the_vector_functions_of_gelu(model, loop_of_bell, measured_us):
    """The same instructions take longer in one loop than in two."""
    launch = model("gelu", loop_of_bell, soc="a5")
    assert launch.busy_us["vector V"] == pytest.approx(measured_us, rel=0.1)
