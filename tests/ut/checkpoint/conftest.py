from functools import cache

import pytest

from tests.support.formats import SHAPE, quantized
from tests.support.random_k3 import write_checkpoint
from vllm_ascend_k3.cli import main


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """One random model in any format. Tests that damage a folder copy it first."""
    plain = write_checkpoint(tmp_path_factory.mktemp("plain"), mxfp4=False, **SHAPE)

    @cache
    def stored(format=None, rotate=False):
        return quantized(plain, tmp_path_factory.mktemp(format), format, rotate) if format else plain

    return stored


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs `vllm-ascend-k3 checkpoint`, and returns its status and its two streams."""
    monkeypatch.setattr("signal.signal", lambda *args: None)

    def command(*arguments):
        return main(["checkpoint", *map(str, arguments)]), *capsys.readouterr()

    return command
