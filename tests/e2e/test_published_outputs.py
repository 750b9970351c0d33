"""Both small checkpoints under plain `vllm serve`, against the outputs of Moonshot AI's modeling code."""

import pytest

from tests.support.serving import check_endpoint, running


@pytest.mark.parametrize("name", ["tiny-k3", "tiny-k3-mxfp4"])
def test_float32_matches_to_a_thousandth(shared, name):
    with running(shared / "checkpoints" / name, "--dtype=float32", VLLM_ASCEND_K3_BACKEND="torch") as server:
        result = check_endpoint(shared, server)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_plain_checkpoint_matches_on_the_twin(shared):
    """test_plain_serve.py has the MXFP4 one."""
    with running(shared / "checkpoints" / "tiny-k3") as server:
        result = check_endpoint(shared, server, "--bf16")
    assert result.returncode == 0, result.stdout + result.stderr
