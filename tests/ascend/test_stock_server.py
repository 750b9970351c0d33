"""`vllm serve` with all layers left to vllm-ascend, which is also what a user gets when ours step aside."""

import pytest

from tests.ascend import serving


@pytest.mark.parametrize(
    "alone",
    [
        pytest.param(1, marks=pytest.mark.chips("a3")),
        pytest.param(len(serving.PUBLISHED), marks=pytest.mark.long),
    ],
)
def test_the_published_outputs_and_a_structured_one(chip, tiny_k3, alone):
    parser = "--reasoning-parser=kimi_k3"  # As in the presets.
    with serving.running(chip, tiny_k3, parser, VLLM_ASCEND_K3_LAYERS="stock") as server:
        assert ": ours" not in server.log()
        serving.assert_published_outputs(server, serving.PUBLISHED[:alone])
        # Left alone, the model goes on with " conditional".
        body = {"prompt": 'The "if" statement is used for', "structured_outputs": {"choice": ["12", "345"]}}
        [choice] = server.call("/v1/completions", body)["choices"]
        assert choice["text"] in ("12", "345") and choice["finish_reason"] == "stop"
