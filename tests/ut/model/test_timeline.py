import threading
from itertools import pairwise

import pytest
import torch

from tests.support.ops import prolog_case
from vllm_ascend_k3 import ops
from vllm_ascend_k3.bench.model import modelled, peaks

MIB = 1 << 20
APART = (0, 0x10100, 0x20000)
SOCS = pytest.mark.parametrize("soc", ["a3", "a5"])


def cycles(launch):
    return (launch.time_us - launch.launch_us) * launch.megahertz


def read(model, mebibytes, passes=1, blocks=1, **options):
    """Each core reads its own `mebibytes`, in dense pieces of 128 KiB."""
    return model("read_to_ub", 8 * mebibytes, 65536, 1, 65536, passes, blocks=blocks, **options)


@SOCS
def test_pipes_overlap_unless_an_event_orders_them(model, soc):
    exps, load = (
        cycles(model("exps_then_load", *sizes, False, soc=soc)) for sizes in [(4, 255, 32), (0, 0, 65536)]
    )
    together, in_turn = (cycles(model("exps_then_load", 4, 255, 65536, order, soc=soc)) for order in (0, 1))
    assert together == pytest.approx(max(exps, load), rel=0.03)
    assert in_turn == pytest.approx(exps + load, rel=0.03)


def test_a_full_queue_holds_up_the_other_pipes(model):
    def load_starts(exps):
        launch = model("exps_then_load", exps, 255, 32, False, trace=True)
        (start,) = (piece.start_us for piece in launch.slices if piece.site.call == "DataCopy")
        return sum(piece.start_us < start for piece in launch.slices if piece.site.call == "Exp")

    assert (load_starts(32), load_starts(100)) == (1, 100 - 32)


def test_a_barrier_waits_for_the_result(model):
    free, barred = (model("adds", *APART, 1, 8, barrier) for barrier in (False, True))
    assert barred.busy_us["vector V"] == free.busy_us["vector V"]
    (waited,) = (site.waited for site in barred.sites if site.call == "PipeBarrier")
    assert waited >= 10 * 1000
    assert cycles(barred) - cycles(free) == pytest.approx(waited, abs=20)


@pytest.mark.parametrize(
    ("soc", "stride", "cycles_a_repeat"), [("a3", 16, 8), ("a5", 16, 8), ("a5", 8, 4), ("a5", 17, 2)]
)
def test_blocks_in_one_bank_are_read_one_by_one(model, soc, stride, cycles_a_repeat):
    dense, strided = (model("adds", *APART, each, 8, False, soc=soc) for each in (1, stride))
    (add,) = strided.sites
    assert add.conflicts == 64 * 1000 * (cycles_a_repeat - {"a3": 1, "a5": 2}[soc])
    assert cycles(strided) - cycles(dense) == pytest.approx(add.conflicts)


@SOCS
def test_cores_share_the_memory(model, soc):
    one, four, all_cores = (read(model, 4, blocks=blocks, soc=soc) for blocks in (1, 4, 48))
    assert cycles(four) == pytest.approx(cycles(one), rel=0.01)
    assert all_cores.memory_bytes == 48 * 4 * MIB
    assert cycles(all_cores) / all_cores.megahertz == pytest.approx(48 * 4 * MIB / peaks(soc)[1], rel=0.01)
    assert max(all_cores.busy_us, key=all_cores.busy_us.get) == "memory"


@pytest.mark.parametrize(("soc", "turn"), [("a3", 48), ("a5", 17)])
def test_cores_queue_for_the_same_512_bytes(model, soc, turn):
    alone = cycles(model("read_one_piece", 0, 1, soc=soc, warm_l2=True))
    same, pairs, apart = (
        cycles(model("read_one_piece", stride, 1, blocks=16, soc=soc, warm_l2=True))
        for stride in (0, 256, 512)
    )
    assert (same - alone, pairs - alone, apart - alone) == pytest.approx((15 * turn, turn, 0), abs=2)


def test_a_core_does_not_queue_behind_itself(model):
    once, often = (cycles(model("read_one_piece", 0, times, warm_l2=True)) for times in (1, 11))
    assert often - once == pytest.approx(10 * 20)


def test_more_blocks_than_cores_take_turns(model):
    full, twice, more = (model("adds", *APART, 1, 8, False, blocks=blocks) for blocks in (48, 96, 97))
    assert twice.cores == full.cores == {"cube": 0, "vector": 48}
    assert (cycles(twice), cycles(more)) == pytest.approx((2 * cycles(full), 3 * cycles(full)))


@pytest.mark.parametrize(
    ("soc", "mebibytes", "fetches"), [("a3", 3, 1), ("a3", 5, 2), ("a5", 2, 1), ("a5", 3, 2)]
)
def test_a_second_pass_stays_in_l2_if_it_fits(model, soc, mebibytes, fetches):
    once, twice = (read(model, mebibytes, passes, blocks=48, soc=soc) for passes in (1, 2))
    assert twice.memory_bytes == fetches * once.memory_bytes
    assert twice.l2_bytes == 2 * once.l2_bytes
    assert (cycles(twice) < 1.7 * cycles(once)) == (fetches == 1)


def test_doubled_guesses_halve_the_size_and_the_bandwidth_of_l2(model):
    assert read(model, 3, 2, blocks=48, guesses_doubled=True).memory_bytes == 2 * 48 * 3 * MIB
    plain, doubled = (read(model, 1, blocks=48, warm_l2=True, guesses_doubled=x) for x in (False, True))
    assert cycles(doubled) == pytest.approx(2 * cycles(plain), rel=0.02)


def test_a_warm_l2_holds_what_fits_of_the_same_launch(model):
    assert read(model, 3, blocks=48, warm_l2=True).memory_bytes == 0
    assert read(model, 5, blocks=48, warm_l2=True).memory_bytes == 48 * 5 * MIB
    assert model("write_then_read", 8, False, warm_l2=True).memory_bytes == 0


def test_outputs_reach_memory_and_a_workspace_does_only_if_it_overflows(model):
    assert model("write_then_read", 8, False).memory_bytes == MIB
    assert model("write_then_read", 8, True).memory_bytes == 0
    # All of it is written out, and all read back.
    assert model("write_then_read", 8 * 256, True).memory_bytes == 2 * 256 * MIB


def test_short_rows_and_small_copies_cost_more(model):
    tiles = [(64, 1024), (64, 64), (64, 16), (1, 16)]
    times = [cycles(model("read_to_ub", 64, 4096, *tile, 1)) for tile in tiles]
    assert all(later > 2 * earlier for earlier, later in pairwise(times))


def test_rows_that_touch_are_still_copied_one_by_one(model):
    touching, apart = (model("read_to_ub", 64, width, 64, 16, 1, warm_l2=True) for width in (16, 64))
    assert touching.busy_us["vector MTE2"] == pytest.approx(apart.busy_us["vector MTE2"] / 4, rel=0.001)


def test_the_scalar_unit_waits_for_each_new_line(model):
    dense, scattered = (model("scalar_loads", 32, stride) for stride in (1, 64))
    assert (dense.memory_bytes, scattered.memory_bytes) == (128, 32 * 128)
    assert cycles(scattered) > 15 * cycles(dense)


@SOCS
def test_cores_that_take_turns_pay_for_each_flag(model, soc):
    apart, in_turns = (model("cube_and_vectors", 100, turns, False, soc=soc) for turns in (False, True))
    cube, vector = (apart.busy_us[pipe] * apart.megahertz for pipe in ("cube M", "vector V"))
    assert cycles(apart) == pytest.approx(max(cube, vector), rel=0.02)
    assert cycles(in_turns) > cube + vector + 2 * 100 * 400
    doubled = model("cube_and_vectors", 100, True, False, soc=soc, guesses_doubled=True)
    assert cycles(doubled) - cycles(in_turns) == pytest.approx(2 * 100 * 400)


@pytest.mark.parametrize(("soc", "slowdown"), [("a3", 4), ("a5", 16)])
def test_float32_slows_the_cube(model, soc, slowdown):
    half, single = (model("cube_and_vectors", 1, False, wide, soc=soc).busy_us["cube M"] for wide in (0, 1))
    megahertz = {"a3": 1800, "a5": 1650}[soc]
    assert (single - half) * megahertz == pytest.approx((slowdown - 1) * 4 * 4 * 4)


@pytest.mark.parametrize(
    ("exps", "casts", "maxima", "each"),
    [(0, 0, 0, 1), (4, 0, 0, 8), (0, 4, 0, 4), (0, 0, 4, 4 * 13 / 7)],
    ids=["a load beside a store", "two special units", "integers at half rate", "seven in flight"],
)
def test_a_loop_of_registers_runs_at_the_rate_of_its_busiest_unit(model, exps, casts, maxima, each):
    launch = model("independent", exps, casts, maxima, soc="a5")
    assert 0 < launch.busy_us["vector V"] * launch.megahertz - 256 * each < 80


@pytest.mark.parametrize(
    ("stride", "stores", "each"),
    [(1, 0, 2), (17, 0, 2), (4, 0, 2), (8, 0, 4), (16, 0, 8), (17, 1, 2), (4, 1, 4), (8, 1, 8)],
)
def test_strided_blocks_take_two_cycles_or_one_for_each_block_in_a_bank(model, stride, stores, each):
    launch = model("strided_blocks", stride, stores, soc="a5")
    assert 0 < launch.busy_us["vector V"] * launch.megahertz - 1024 * each < 80


@pytest.mark.parametrize(("soc", "v2", "loads"), [("a3", False, 1), ("a5", False, 16), ("a5", True, 1)])
def test_a5_transposes_into_l0b_one_fractal_at_a_time_unless_given_its_own_parameters(model, soc, v2, loads):
    (site,) = model("transposed_load", v2, soc=soc).sites
    assert (site.executions, site.busy) == (loads, 11 * loads + 16 * 512 / {"a3": 128, "a5": 256}[soc])


@SOCS
def test_an_operator_pays_for_the_code_that_cann_generates(soc, monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_K3_SOC", soc)
    monkeypatch.setenv("VLLM_ASCEND_K3_BACKEND", "ascendc")
    with modelled(trace=True) as timing:
        ops.npu_mla_prolog_v3(**prolog_case.packed(prolog_case.inputs(3)))
    (launch,) = timing.launches
    cubes, vectors = launch.cores["cube"], launch.cores["vector"]
    calls = {(site.call, site.pipe): site.executions for site in launch.sites}
    assert calls["GET_TILING_DATA", "vector MTE2"] == vectors
    assert calls.get(("clearWorkspace", "cube MTE3")) == {"a3": 8 * vectors + cubes, "a5": None}[soc]
    generated = ("GET_TILING_DATA", "clearWorkspace")
    first = min(piece.start_us for piece in launch.slices if piece.site.call not in generated)
    assert (first - launch.launch_us) * launch.megahertz > 200
    set_up = (
        sum(x.busy for x in launch.sites if (x.call, x.pipe) == ("GET_TILING_DATA", "vector S")) / vectors
    )
    assert (first - launch.launch_us) * launch.megahertz > set_up == {"a3": 5150, "a5": 0}[soc]


def test_only_the_block_and_its_thread_run_dry():
    x = torch.randn(4, 6, 128)
    results = []
    with modelled() as timing:
        other = threading.Thread(target=lambda: results.append(ops.npu_kda_layout_swap12(x)))
        other.start()
        other.join()
        ops.npu_kda_layout_swap12(x)
        ops.npu_kda_layout_swap12(x)
    with pytest.raises(RuntimeError, match="cannot be nested"), modelled(), modelled():
        pass
    results.append(ops.npu_kda_layout_swap12(x))
    assert [torch.equal(result, x.transpose(0, 1)) for result in results] == [True, True]
    assert [launch.time_us for launch in timing.launches] == [timing.time_us / 2] * 2
