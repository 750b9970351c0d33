import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import pytest

from vllm_ascend_k3 import ops
from vllm_ascend_k3.bench import model
from vllm_ascend_k3.bench.cases.ascendc import CASES
from vllm_ascend_k3.bench.cases.work import Tensors
from vllm_ascend_k3.bench.ops import measure, profile
from vllm_ascend_k3.bench.ops.timing import Subject, time_case
from vllm_ascend_k3.cli import main

ROOT = Path(__file__).parents[3]
SMALL = ["--op", "recurrent_kda", "--case", "b1_h6_t1"]


def find(op, name):
    (case,) = (case for case in CASES if (case.op, case.name) == (op, name))
    return case


@pytest.fixture(autouse=True)
def no_accelerator(monkeypatch):
    monkeypatch.setattr(measure, "accelerator", lambda: None)
    # The hazard checks have their own tests, and at these sizes would take minutes.
    monkeypatch.delenv("VLLM_ASCEND_K3_TWIN_CHECKS", raising=False)


@pytest.fixture
def bench(capsys):
    def run(*arguments):
        assert main(["bench", "ops", *map(str, arguments)]) == 0
        return capsys.readouterr().out

    return run


def test_json_has_a_row_for_each_case_and_chip(bench):
    environment = dict(os.environ)
    rows = json.loads(bench("--op", "recurrent_kda", "--case", "b128_h6_t1", "b1_h12_*", "--json"))
    assert [(row["case"], row["soc"]) for row in rows] == [
        (case, soc) for case in ("b128_h6_t1", "b1_h12_t1", "b1_h12_t8") for soc in ("a3", "a5")
    ]
    for row in rows:
        assert list(row) == ["op", "case", "backend", "soc", "kind", "time_us", "limit_us"]
        assert (row["op"], row["backend"], row["kind"]) == ("recurrent_kda", "ascendc", "modelled")
    # 768 states go in and out, with five rows of 128 and a beta for each, at 83% of 1.6 TB/s.
    assert rows[0]["limit_us"] == pytest.approx(1.5 + 768 * (2 * 65536 + 5 * 256 + 2) / 1.328e6, rel=1e-4)
    assert dict(os.environ) == environment


@pytest.mark.parametrize("op", sorted({case.op for case in CASES if case.socs}))
def test_a_dry_run_takes_the_time_of_a_computing_run_and_no_less_than_the_limit(op, monkeypatch):
    def size(case):
        return case.work(Tensors("cpu", filled=False)).compulsory_bytes

    case = min((case for case in CASES if case.op == op and case.socs), key=size)
    soc = case.socs[0]
    row = time_case(case, Subject("ascendc", soc))
    monkeypatch.setenv("VLLM_ASCEND_K3_SOC", soc)
    work = case.work(Tensors("cpu", filled=True))
    with model.modelled(computes=True) as computed:
        work.function(**work.arguments)
    assert computed.launches == row.timing.launches
    assert row.limit_us < row.time_us
    assert sum(launch.memory_bytes for launch in computed.launches) >= 0.99 * work.compulsory_bytes


def test_a_peer_is_timed_over_all_its_launches_against_the_same_limit():
    def twice(**arguments):
        assert ops.npu_recurrent_kda(**arguments).isfinite().all()
        ops.npu_recurrent_kda(**arguments)

    case, peer = find("recurrent_kda", "b1_h6_t1"), Subject("twice", "a5", peer={"recurrent_kda": twice})
    ours, theirs = time_case(case, Subject("ascendc", "a5")), time_case(case, peer)
    assert (theirs.backend, theirs.time_us, theirs.limit_us) == ("twice", 2 * ours.time_us, ours.limit_us)
    assert not peer.serves(find("chunk_kda_fwd", "h6_t8192"))


def test_the_table_names_the_busiest_and_the_profile_names_source_lines(bench):
    text = bench("--op", "recurrent_kda", "--case", "b128_h6_t1", "--soc", "a3", "--profile", 5)
    assert re.search(r"recurrent_kda +b128_h6_t1 +ascendc +a3 +modelled .* memory \d+%", text)
    assert len(re.findall(r"^    vector .*recurrent_kda_k3.cpp:\d+$", text, re.MULTILINE)) == 5 + 3


def test_a_profile_points_at_the_calls_and_adds_up():
    timing = time_case(find("recurrent_kda", "b128_h6_t1"), Subject("ascendc", "a3")).timing
    lines = [line for line in profile.by_line(timing) if line.pipe == "vector V" and line.busy_us]
    assert sum(line.busy_us for line in lines) == pytest.approx(timing.busy_us["vector V"], rel=0.01)
    folders = ("common", "recurrent_kda/op_kernel")
    files = {path.name: path for folder in folders for path in (ROOT / "csrc" / folder).iterdir()}
    for line in lines:
        name, number = line.source[0].split(":")
        assert line.call in files[name].read_text().splitlines()[int(number) - 1]


def test_without_addr2line_a_profile_gives_addresses(bench, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "libk3_twin_a3.so+0x" in bench(*SMALL, "--soc", "a3", "--profile")


def test_a_trace_has_a_track_for_each_pipe_whose_slices_follow_each_other(bench, tmp_path):
    path = tmp_path / 'a "trace".json'
    (row,) = json.loads(bench(*SMALL, "--soc", "a3", "--trace", path, "--json"))
    assert list(tmp_path.iterdir()) == [path]
    events = json.loads(path.read_text())["traceEvents"]
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert set(names.values()) == {"vector S", "vector V", "vector MTE2", "vector MTE3"}
    tracks = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            tracks[event["tid"]].append((event["ts"], round(event["ts"] + event["dur"], 3)))
    assert tracks.keys() == names.keys()
    for track in tracks.values():
        assert all(end <= start for (_, end), (start, _) in pairwise(track))
    assert max(track[-1][1] for track in tracks.values()) == pytest.approx(row["time_us"], rel=0.1)


def test_a_part_is_modelled_by_its_name_against_its_own_limit(bench):
    chips = "a5", "Ascend950DT_9582", "Ascend950PR_9589"
    rows = json.loads(bench("--op", "recurrent_kda", "--case", "b32_h6_t1", "--soc", *chips, "--json"))
    default, named, slower = rows
    assert tuple(row["soc"] for row in rows) == chips
    assert named == default | {"soc": chips[1]}
    assert slower["limit_us"] - 1.5 == pytest.approx((default["limit_us"] - 1.5) * 3.32 / 1.6, rel=1e-3)
    assert slower["time_us"] > slower["limit_us"]


def test_doubled_guesses_move_the_time_and_not_the_limit(bench):
    plain, doubled = (
        json.loads(bench(*SMALL, "--soc", "a5", "--json", *more))[0] for more in ([], ["--double-guesses"])
    )
    assert doubled["time_us"] > plain["time_us"]
    assert doubled["limit_us"] == plain["limit_us"]


def test_calls_in_a_row_have_their_own_tensors_and_share_the_time(bench, monkeypatch):
    """The clock here is the memory that the results take, at a microsecond for each separate one."""

    def separate_results(run, device, graph):
        return float(len({x.data_ptr() for x in run()}))

    pools, launch = [], ops.npu_recurrent_kda
    monkeypatch.setattr(ops, "npu_recurrent_kda", lambda **x: pools.append(x["initial_state"]) or launch(**x))
    monkeypatch.setattr(measure, "median_us", separate_results)
    monkeypatch.setattr(measure, "peaks", lambda device, calls: (1, 1, 1))
    (row,) = json.loads(bench(*SMALL, "--backend", "torch", "--calls", 5, "--json"))
    assert len({pool.data_ptr() for pool in pools}) == 5
    assert row["time_us"] == 1


def test_another_backend_is_measured_without_vllm_or_the_twin():
    script = (
        "import sys; from vllm_ascend_k3.cli import main\n"
        f"assert main(['bench', 'ops', *{SMALL}, '--backend', 'torch', '--json']) == 0\n"
        "from vllm_ascend_k3.ops import launch_counts\n"
        "assert {backend for _, backend in launch_counts()} == {'torch'}\n"
        "assert 'vllm' not in sys.modules and 'libascend_twin' not in open('/proc/self/maps').read()"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (row,) = json.loads(done.stdout)
    assert (row["backend"], row["kind"]) == ("torch", "measured")
    assert row["soc"] not in ("a3", "a5") and row["time_us"] > 0 and row["limit_us"] > 0


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--op", "kda"], "--op: got 'kda', expected one of .*chunk_kda_fwd"),
        (["--op", "recurrent_kda", "--case", "h6_t8192"], "--case: got 'h6_t8192', expected one of b1_h6_t1"),
        (["--soc", "950"], "--soc: got '950', expected one of a3, a5, .*Ascend950PR_9579"),
        (["--backend", "triton"], "needs a GPU or an NPU"),
        (["--backend", "torch", "--profile"], "--profile is for the model"),
        (["--backend", "torch", "--soc", "a5"], "--soc is for the model"),
        (["--json", "--profile"], "does not go with --json"),
        (["--profile", "0"], "at least one line"),
        (["--calls", "0"], "--calls: got 0, expected 1 to 256"),
        (["--calls", "257", "--backend", "torch"], "--calls: got 257"),
        (["--calls", "2", "--backend", "ascendc", "torch"], "--calls is for measured runs"),
        (["--trace", "."], "cannot write"),
        (["--trace", "absent/trace.json"], "cannot write absent/trace.json"),
    ],
)
def test_bad_arguments_are_named_before_anything_runs(capsys, arguments, complaint):
    assert main(["bench", "ops", *arguments]) == 1
    printed = capsys.readouterr()
    assert re.search(complaint, printed.err) and not printed.out


def test_without_torch_the_command_names_the_extra():
    script = "from vllm_ascend_k3.cli import main; raise SystemExit(main(['bench', 'ops']))"
    # -S leaves site-packages out.
    done = subprocess.run([sys.executable, "-S", "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1
    assert "[cpu]" in done.stderr and "Traceback" not in done.stderr
