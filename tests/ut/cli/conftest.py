import pytest

from vllm_ascend_k3 import envs
from vllm_ascend_k3.isolated import Isolated, IsolatedError


@pytest.fixture
def in_this_process(monkeypatch):
    def call(self, function, *arguments):
        try:
            return function(*arguments)
        except Exception as error:
            raise IsolatedError(str(error)) from error

    monkeypatch.setattr(Isolated, "call", call)
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)
    for variable in envs.DISPATCH:
        monkeypatch.delenv(variable, raising=False)
