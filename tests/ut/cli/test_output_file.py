"""A command's output file replaces only one that the same command wrote."""

import pytest

from vllm_ascend_k3 import cli
from vllm_ascend_k3.cli.output_file import OutputFile

COMMANDS = [
    ["selftest", "--op", "moe_route", "--report"],
    ["compare", "http://127.0.0.1:8000", "--save"],
    ["bench", "ops", "--op", "kda_layout_swap12", "--soc", "a3", "--trace"],
]
TORCH_TRACE = '{"traceEvents": [{"ph": "X", "name": "aten::mm"}], "displayTimeUnit": "ns"}'


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
@pytest.mark.parametrize("content", ["my notes", '{"version": 1, "model_type": "kimi_linear"}', TORCH_TRACE])
@pytest.mark.parametrize("name", ["mine", "link"])
def test_another_file_is_refused_before_the_work(command, content, name, tmp_path, capsys):
    (tmp_path / "mine").write_text(content)
    (tmp_path / "link").symlink_to("mine")
    assert cli.main([*command, str(tmp_path / name)]) != 0
    assert "never overwritten" in capsys.readouterr().err
    assert (tmp_path / name).read_text() == content


def test_an_empty_file_and_its_own_earlier_one_are_replaced(tmp_path):
    (path := tmp_path / "report.json").touch()
    for text in ('{"rows": 1}', '{"rows": 2}'):
        OutputFile("--report", path, ("rows",)).write(text)
        assert path.read_text() == text + "\n"
    assert list(tmp_path.iterdir()) == [path]


def test_a_trace_replaces_an_earlier_one(tmp_path):
    for _ in range(2):
        assert cli.main([*COMMANDS[-1], str(tmp_path / "trace.json"), "--case", "h6_t8192"]) == 0
