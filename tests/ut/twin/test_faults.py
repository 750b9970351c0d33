"""Each check has a kernel that trips it, and that passes once it is mended. See faults/rig.h."""

import contextlib
import functools
import re
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
import torch

from vllm_ascend_k3 import twin
from vllm_ascend_k3.bench import model

FOLDER = Path(__file__).resolve().parent / "faults"
FILES = ("order", "cores", "flags", "memory", "registers")
KERNEL = re.compile(r"((?:^//.*\n)+)__global__ __aicore__ void (\w+)\((?s:.*?)^}", re.MULTILINE)


def planted():
    for path in (FOLDER / f"{name}.cpp" for name in FILES):
        source = path.read_text()
        for kernel in KERNEL.finditer(source):
            comment, name = kernel.groups()
            answer = re.sub(r"^// ", "", comment, flags=re.MULTILINE).strip()
            for mark in re.finditer(r"// (#\d)$", kernel[0], re.MULTILINE):
                line = 1 + source.count("\n", 0, kernel.start() + mark.start())
                answer = answer.replace(mark[1], f"{path}:{line}")
            for soc in [name[-2:]] if name.endswith(("_a3", "_a5")) else ["a3", "a5"]:
                yield pytest.param(path.stem, name, soc, answer, id=f"{name}-{soc}")


@functools.cache
def kernels(file, soc, checks=True, auto_sync=False):
    return twin.Kernels(FOLDER / f"{file}.cpp", soc=soc, checks=checks, auto_sync=auto_sync)


def run(kernels, name, mended=False, out=None, **options):
    """`y` is updated in place, unless it is given as `out`."""
    x, y = torch.ones(1024), torch.ones(1024)
    options = dict(workspace=256, tiling=bytes([mended]), batch_schedule=True) | options
    kernels.launch(
        name, {"x": x, "y": y if out is None else None}, {"y": y if out is None else out}, **options
    )


@pytest.mark.parametrize(("file", "name", "soc", "answer"), list(planted()))
def test_a_fault_is_reported_and_its_mended_form_passes(file, name, soc, answer):
    with pytest.raises(twin.TwinError) as caught:
        run(kernels(file, soc), name)
    report = str(caught.value)
    assert fnmatchcase(report, answer) and report.count("\n") == answer.count("\n"), f"{report}\n\n{answer}"
    run(kernels(file, soc), name, mended=True)


# From the vendor's page on --cce-auto-sync: V with V, and S with the other pipes of a vector core.
INSERTED = {
    "no_vector_barrier", "in_place_after_a_read", "strided_writes_that_meet", "gather_what_is_being_written",
    "function_after_a_basic_call_a5", "scalar_reads_a_vector_result", "vector_reads_a_scalar_store",
    "scalar_reads_a_copy",
}  # fmt: skip


@pytest.mark.parametrize(("file", "soc"), [("order", "a3"), ("order", "a5"), ("registers", "a5")])
def test_automatic_synchronisation_mends_only_what_the_vendors_compiler_does(file, soc):
    names = {case.values[1] for case in planted() if case.values[:3:2] == (file, soc)}
    mended = set()
    for name in names:
        with contextlib.suppress(twin.TwinError):
            run(kernels(file, soc, auto_sync=True), name)
            mended.add(name)
    assert mended == names & INSERTED


@pytest.mark.parametrize("name", ["no_vector_barrier", "scalar_reads_a_vector_result"])
def test_an_inserted_wait_costs_what_a_written_one_does_and_is_not_repeated(name):
    def time(auto_sync, mended):
        with model.modelled() as timing:
            run(kernels("order", "a3", checks=False, auto_sync=auto_sync), name, mended)
        return timing.time_us

    assert time(False, False) < time(True, False) == time(True, True) == time(False, True)


def test_every_faulty_kernel_has_its_answer():
    names = {name for file in FILES for name in kernels(file, "a3").names}
    assert names == {case.values[1] for case in planted()}


@pytest.mark.parametrize(
    ("soc", "file", "name"),
    [
        ("a3", "cores", "wait_on_the_wrong_pipe_a5"),
        ("a3", "cores", "flag_on_a_pipe_that_the_cube_lacks_a5"),
        ("a3", "flags", "another_pipe_awaits_the_answer_a5"),
        ("a3", "flags", "one_pipe_runs_ahead_of_its_barriers_a5"),
        ("a3", "flags", "one_flag_for_two_pipes_a5"),
        ("a3", "memory", "l1_to_global_memory_a5"),
        ("a3", "memory", "integers_without_a_rounding_mode_a5"),
        ("a3", "memory", "no_elements_a5"),
        ("a5", "memory", "bfloat16_arithmetic_a3"),
        ("a5", "memory", "past_l0c_a3"),
        ("a5", "memory", "data_where_select_keeps_its_scalar_a3"),
        ("a5", "memory", "into_the_last_bytes_of_the_ub_a3"),
    ],
)
def test_a_fault_of_one_chip_is_none_on_the_other(soc, file, name):
    run(kernels(file, soc), name)


def test_without_checks_a_race_passes_and_a_bad_address_does_not():
    run(kernels("order", "a3", checks=False), "read_before_the_copy_ends")
    with pytest.raises(twin.TwinError, match="out of bounds"):
        run(kernels("memory", "a3", checks=False), "past_the_workspace")


@pytest.mark.parametrize(("soc", "cores"), [("a3", 48), ("a5", 64)])
def test_a_barrier_needs_all_its_cores_at_once(soc, cores):
    launch = functools.partial(run, kernels("launch", soc), "barrier")
    launch(blocks=cores)
    with pytest.raises(
        twin.TwinError, match=rf"deadlock: a barrier over {cores + 1} cores.*\n.*launch.cpp:6"
    ):
        launch(blocks=cores + 1)
    with pytest.raises(twin.TwinError, match=r"without SetScheduleMode\(1\)\n.*launch.cpp:6"):
        launch(blocks=cores, batch_schedule=False)


@pytest.mark.parametrize("soc", ["a3", "a5"])
def test_a_flag_may_lead_by_fifteen_for_any_number_of_rounds(soc):
    run(kernels("launch", soc), "long_conversation", blocks=2)


def test_a_kernel_is_given_its_own_part_of_the_workspace():
    run(kernels("launch", "a3"), "through_the_workspace", out=(y := torch.zeros(64)))
    assert y.eq(1).all()


def test_only_the_tiling_keys_that_cann_would_compile_run():
    with pytest.raises(twin.TwinError, match="has no branch for tiling key 1"):
        run(kernels("launch", "a3"), "barrier", tiling_key=1)
    run(kernels("launch", "a3"), "one_key_has_a_type", tiling_key=1)
    with pytest.raises(twin.TwinError, match="no KERNEL_TASK_TYPE for tiling key 2"):
        run(kernels("launch", "a3"), "one_key_has_a_type", tiling_key=2)


def test_a_running_total_is_refused_once_repeats_are_declared_independent():
    run(kernels("launch", "a5"), "running_total")
    independent = twin.Kernels(FOLDER / "launch.cpp", soc="a5", defines={"NO_OVERLAP_IN_MULTI_REPEAT": 1})
    with pytest.raises(twin.TwinError, match="overlap: repeat 1 reads what an earlier repeat wrote"):
        run(independent, "running_total")


def test_an_output_must_be_written_in_full():
    launch = functools.partial(
        run, kernels("launch", "a3"), "eight_for_each_core", out=(y := torch.zeros(24))
    )
    with pytest.raises(twin.TwinError) as caught:
        launch(blocks=2)
    assert caught.value.reports == ["unwritten output: nothing writes 32 of its 96 bytes, from y+64"]
    assert y[:16].eq(1).all() and y[16:].isnan().all()
    launch(blocks=3)


def test_each_core_finds_nan_in_fresh_memory():
    run(kernels("launch", "a3", checks=False), "fresh_memory", out=(y := torch.zeros(48)), blocks=3)
    assert y.isnan().all()
