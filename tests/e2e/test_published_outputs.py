"""The demo model, packed and plain, against the outputs of Moonshot AI's modeling code."""

import pytest

from tests.support.published import BFLOAT16, FLOAT32, assert_published_outputs
from tests.support.serving import running
from vllm_ascend_k3.fixtures import MODEL


# test_features.py has the packed one on every run.
@pytest.mark.parametrize("weights", ["plain", pytest.param("packed", marks=pytest.mark.long)])
def test_float32_matches_to_a_thousandth(tiny_k3, weights):
    model = MODEL if weights == "packed" else tiny_k3
    with running(model, "--dtype=float32", VLLM_ASCEND_K3_BACKEND="torch") as server:
        assert_published_outputs(server, FLOAT32)


@pytest.mark.long
def test_the_plain_checkpoint_matches_on_the_twin(tiny_k3):
    """test_plain_serve.py has the packed one."""
    with running(tiny_k3) as server:
        assert_published_outputs(server, BFLOAT16)
