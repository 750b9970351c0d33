import pytest

from vllm_ascend_k3.isolated import Isolated, IsolatedError
from vllm_ascend_k3.ops import policy


@pytest.fixture
def in_this_process(monkeypatch):
    def call(self, function, *arguments):
        try:
            return function(*arguments)
        except Exception as error:
            raise IsolatedError(str(error)) from error

    monkeypatch.setattr(Isolated, "call", call)
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)
    for variable in policy.VARIABLES:
        monkeypatch.delenv(variable, raising=False)
