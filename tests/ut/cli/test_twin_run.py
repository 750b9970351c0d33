"""`twin run`, on scripts that a kernel's author might write."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest

from vllm_ascend_k3.bench.model import modelled
from vllm_ascend_k3.cli import main

pytestmark = pytest.mark.slow

KERNELS = Path(__file__).with_name("twin_run.cpp").resolve()
SCALE = KERNELS.parents[1] / "twin" / "scale"
COMMAND = [sys.executable, "-m", "vllm_ascend_k3", "twin", "run", "script.py"]
# The scripts' neighbour. Its launch is on line 5.
HELPER = f"""import struct
from vllm_ascend_k3 import twin
def load(**options): return twin.Kernels({str(KERNELS)!r}, check_cpp=False, **options)
def fill(kernels, count=64, ordered=True):
    kernels.launch("fill", {{}}, {{}}, workspace=4 * count, tiling=struct.pack("ii", count, ordered))
"""


def write(script):
    """The script's own text starts on line 2."""
    Path("helper.py").write_text(HELPER)
    Path("script.py").write_text("import os, sys; from helper import *\n" + textwrap.dedent(script).lstrip())


def rows_of(output):
    """The table's rows, cut at the columns that stand under the headings."""
    heading, *lines = output[output.index("line  ") :].splitlines()
    lines = [line for line in lines if re.match(r"\w+\.py", line)]
    names = re.split(r"  +", heading)
    width = max(map(len, [heading, *lines]))
    used = "".join("x" if any(x[i : i + 1].strip() for x in [heading, *lines]) else " " for i in range(width))
    columns = [slice(*column.span()) for column in re.finditer(r"x(?: ?x)*", used)]
    return [
        {name: line[column].strip() for name, column in zip(names, columns, strict=True)} for line in lines
    ]


def column(result, name):
    return [row[name] for row in rows_of(result.out)]


def line_of(text):
    return 1 + next(i for i, line in enumerate(KERNELS.read_text().splitlines()) if text in line)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capfd):
    def run(script, *arguments, before=()):
        write(script)
        status = main(["twin", "run", *before, "script.py", *arguments])
        out, err = capfd.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


def modelled_us(count, soc="a3", part=None):
    exec(HELPER, helper := {})
    with modelled(computes=True, part=part) as timing:
        helper["fill"](helper["load"](soc=soc), count)
    return timing.time_us


def test_each_line_has_the_models_time_on_the_chip_that_it_names(run):
    result = run("""
        fill(kernels := load(), 8192)
        fill(load(soc="a5"), 8192)
        for _ in range(1000): fill(kernels)
        print("done")
    """)
    times = modelled_us(8192), modelled_us(8192, "a5"), modelled_us(64)
    assert (result.status, result.err) == (0, "") and result.out.startswith("done\n")
    assert column(result, "line") == [f"helper.py:5 < script.py:{line}" for line in (2, 3, 4)]
    assert column(result, "soc") == ["a3", "a5", "a3"]
    assert column(result, "launches") == ["1", "1", "1000"]
    assert column(result, "modelled µs") == [f"{time:.1f}" for time in times]
    assert column(result, "checks") == ["passed"] * 3
    assert f"in all: {times[0] + 1000 * times[2]:.1f} µs on a3, {times[1]:.1f} µs on a5." in result.out


def test_a_sweep_has_ten_rows_and_one_for_the_rest(run):
    result = run("kernels = load()\nfor n in range(1, 31): fill(kernels, 1024 * n)")
    assert column(result, "launches") == ["1"] * 10 + ["20"]
    rest = rows_of(result.out)[-1]
    assert rest["shape"] == "(the rest)"
    assert rest["modelled µs"] == f"{modelled_us(11 * 1024):.1f} to {modelled_us(30 * 1024):.1f}"


@pytest.mark.parametrize("part", [None, "Ascend950PR_9599"])
def test_soc_replaces_the_scripts_chip(run, part):
    result = run('fill(load(soc="a3"), 8192); print(os.environ["VLLM_ASCEND_K3_SOC"])', "--soc", part or "a5")
    assert result.out.startswith("a5\n") and column(result, "soc") == [part or "a5"]
    assert column(result, "modelled µs") == [f"{modelled_us(8192, 'a5', part):.1f}"]


def test_an_operator_is_timed_without_vllm(run):
    result = run(f"""
        sys.modules.update(dict.fromkeys(["vllm", "triton", "transformers", "safetensors", "msgspec"]))
        import torch
        x, y = torch.randn(3, 48), torch.empty(3, 48)
        twin.Operator({str(SCALE)!r}, "Scale")([x], [y], factor=3.0)
        assert torch.equal(y, 3 * x)
    """)
    [row] = rows_of(result.out)
    assert result.status == 0 and float(row["modelled µs"]) > 0
    assert (row["line"], row["kernel"], row["shape"], row["cores"]) == ("script.py:5", "scale", "3x48", "3")


@pytest.mark.long
def test_an_operators_tiling_sees_the_parts_cores(run):
    host = shutil.copytree(SCALE, Path("scale")) / "op_host" / "scale.cpp"
    cores = "platform_ascendc::PlatformAscendC(context->GetPlatformInfo()).GetCoreNumAiv()"
    text = host.read_text().replace("SetBlockDim(x.GetDim(0))", f"SetBlockDim({cores})")
    host.write_text('#include "tiling/platform/platform_ascendc.h"\n' + text)
    script = "import torch; x = torch.ones(48, 8); twin.Operator('scale', 'Scale')([x], [x], factor=2)"
    assert column(run(script, "--soc", "Ascend910_9372"), "cores") == ["40"]


def test_a_race_stands_below_its_row_and_ends_the_script(run):
    result = run("fill(load())\nfill(load(), ordered=False)\nprint('never')")
    assert column(result, "checks") == ["passed", "FAILED"] and column(result, "modelled µs")[1] == ""
    assert "missing event V_MTE3" in result.out and "never" not in result.out
    assert f"twin_run.cpp:{line_of('Duplicate')}\n" in result.out
    assert (result.status, result.err) == (1, "\nvllm-ascend-k3: the twin found a fault in 1 launch\n")


def test_caught_faults_fail_too_and_are_reported_once(run):
    result = run("""
        kernels = load()
        for _ in range(100):
            try: fill(kernels, ordered=False)
            except twin.TwinError: pass
        fill(load(checks=False), ordered=False)
    """)
    assert column(result, "checks") == ["100 FAILED", "off"] and result.out.count("missing event") == 1
    assert result.status == 1 and "in 100 launches" in result.err


def test_the_scripts_own_modelled_block_keeps_its_launches(run):
    result = run("""
        from vllm_ascend_k3.bench.model import modelled
        with modelled() as timing: fill(load())
        print(timing.time_us)
    """)
    assert result.status == 0 and result.out.startswith(f"{modelled_us(64)}\n")
    assert column(result, "modelled µs") == ["by the script"]


def test_threads_forks_and_exit_handlers_are_seen(run):
    result = run("""
        import atexit, threading
        kernels = load()
        if not os.fork(): fill(kernels); os._exit(0)
        os.wait()
        atexit.register(lambda: fill(kernels))
        threading.Timer(0.05, lambda: fill(kernels)).start()
    """)
    assert column(result, "line") == [f"helper.py:5 < script.py:{line}" for line in (4, 7, 6)]


@pytest.mark.parametrize(
    ("before", "after", "theirs"),
    [
        ([], ["8", "--soc", "a5", "-n", "a b", "--prof", "--help"], ["8", "-n", "a b", "--prof", "--help"]),
        (["--soc=a5"], ["--", "--soc", "x", "--", ""], ["--soc", "x", "--", ""]),
        (["--soc", "a5", "--"], ["--profile"], ["--profile"]),
    ],
)
def test_the_script_gets_its_own_arguments(run, before, after, theirs):
    result = run("fill(load()); print(sys.argv)", *after, before=before)
    assert result.out.startswith(f"{['script.py', *theirs]}\n")
    assert column(result, "soc") == ["a5"] and "busy µs" not in result.out


def test_a_script_in_another_folder_sees_what_python_would_show_it(capfd):
    Path("é a").mkdir()
    Path("é a/neighbour.py").write_text("")
    Path("é a/a.py").write_text(
        "import neighbour, os, pickle, sys\nclass A: pass\npickle.dumps(A())\n"
        "print(__name__, __file__, __spec__, sys.argv, sys.path, os.getcwd(), 'torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "é a/a.py"], check=True)
    expected = capfd.readouterr().out
    main(["twin", "run", "é a/a.py"])
    assert capfd.readouterr().out == expected


@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [
        ("sys.exit()", 0, "^$"),
        ("sys.exit(7)", 7, "ended with status 7"),
        ("sys.exit('no luck')", 1, "^no luck"),
        ("os._exit(3)", 3, "ended with status 3"),
        ("1 / 0", 1, r'^Traceback.*\n  File ".*script.py", line 3(?s:.*)ZeroDivisionError'),
        ("raise BrokenPipeError", 1, "BrokenPipeError"),
        (
            "load().launch('crash', {}, {})",
            1,
            r"\(Segmentation fault\) in the launch of crash at script.py:3",
        ),
    ],
)
def test_however_a_script_ends_its_launches_are_listed(run, ending, status, message):
    result = run(f"fill(load())\n{ending}")
    assert result.status == status and re.search(message, result.err)
    assert column(result, "checks") == ["passed"] + ["DID NOT END"] * ("crash" in ending)


def test_a_script_that_launches_nothing_fails_and_writes_no_trace(run):
    result = run("load()", "--trace", "trace.json")
    assert (result.status, result.out) == (1, "") and "nothing was checked" in result.err
    assert "trace.json is not written" in result.err and not Path("trace.json").exists()


def test_errors_in_the_sources_name_only_the_users_lines(run):
    Path("bad.cpp").write_text('#include "absent.h"')
    for script, message in (
        ("twin.Kernels('bad.cpp', check_cpp=False)", "bad.cpp:1"),
        ("def", "SyntaxError"),
    ):
        result = run(script)
        assert result.status == 1 and message in result.err
        assert re.findall(r'File ".*/(.*)", line (\d+)', result.err) == [("script.py", "2")]


def test_the_profile_and_the_trace_name_the_kernels_lines(run):
    for _ in range(2):  # The second trace replaces the first.
        result = run(
            "os.chdir('/')\nfor n in (8192, 8192, 64): fill(load(), n)", "--profile", "--trace=t.json"
        )
        assert result.status == 0
    source = f"twin_run.cpp:{line_of('Duplicate')}"
    assert len(re.findall(rf"vector V +[\d.]+ +1  Duplicate +{source}\n", result.out)) == 2
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    assert [event["args"]["source"] for event in events if event["name"] == "Duplicate"] == [source] * 2
    titles = [event["args"]["name"] for event in events if event["name"] == "process_name"]
    assert len(titles) == 2 and all("script.py:3" in title and "modelled" in title for title in titles)


def test_a_file_that_appears_in_the_traces_place_is_kept_and_so_is_the_table(run):
    result = run("fill(load()); open('t.json', 'w').write('mine')", "--trace", "t.json")
    assert result.status == 1 and "never overwritten" in result.err
    assert Path("t.json").read_text() == "mine" and column(result, "checks") == ["passed"]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["absent.py"], "cannot read the script absent.py"),
        (["."], "cannot read the script ."),
        ([str(KERNELS)], "is C++"),
        (["script.py", "--soc", "a4"], "--soc: got 'a4', expected one of a3, a5, Ascend"),
        (["script.py", "--trace", "script.py"], "never overwritten"),
        (["script.py", "--trace", "absent/t.json"], "cannot write absent/t.json"),
    ],
)
def test_bad_files_and_chips_are_named_before_the_script_runs(capfd, arguments, complaint):
    write("print('ran')")
    assert main(["twin", "run", *arguments]) == 1
    out, err = capfd.readouterr()
    assert complaint in err and not out


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "SCRIPT"),
        (["--profile"], "SCRIPT"),
        (["a.py", "--trace"], "one"),
    ],
)
def test_bad_arguments_are_named(capsys, arguments, complaint):
    with pytest.raises(SystemExit, match="2"):
        main(["twin", "run", *arguments])
    assert complaint in capsys.readouterr().err.splitlines()[-1]


def test_without_torch_the_command_names_the_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    result = run("print('ran')")
    assert (result.status, result.out) == (1, "") and "[twin]" in result.err


@pytest.mark.parametrize("script", ["print('a little')", "while True: print('a lot')"])
def test_a_closed_pipe_ends_the_command_quietly(script):
    write(f"fill(load())\n{script}")
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run(COMMAND, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (128 + signal.SIGPIPE, b"")


@pytest.mark.long
def test_a_kernel_that_never_ends_can_be_stopped_and_is_named():
    write("""
        import threading, time
        def tell():
            while not started[0]: time.sleep(0.01)
            print(os.getpid(), flush=True)
        started = bytearray(1)
        import torch
        threading.Thread(target=tell).start()
        load().launch("spin", {}, {"started": torch.frombuffer(started, dtype=torch.uint8)})
    """)
    with subprocess.Popen(COMMAND, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as command:
        script = int(command.stdout.readline())
        command.terminate()
        out, err = command.communicate(timeout=60)
    assert (command.returncode, err) == (128 + signal.SIGINT, "\nStopped.\n")
    assert [row["checks"] for row in rows_of(out)] == ["DID NOT END"] and not Path(f"/proc/{script}").exists()
