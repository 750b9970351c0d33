"""`vllm serve` with all layers left to vllm-ascend, which is also what a user gets when ours step aside."""

import pytest

from tests.support.ascend import serving
from tests.support.ascend.serving import PARSER, assert_a_choice_is_kept
from tests.support.published import assert_published_outputs
from vllm_ascend_k3.errors import CommandError

pytestmark = pytest.mark.long


def test_the_published_outputs_and_a_structured_one(chip, tiny_k3):
    with serving.running(chip, tiny_k3, PARSER, VLLM_ASCEND_K3_LAYERS="stock") as server:
        assert ": ours" not in server.log()
        assert_published_outputs(server)
        assert_a_choice_is_kept(server)


@pytest.mark.chips("a3")
def test_vllm_s_own_faults_stay_fixed_with_the_off_switch(chip, tiny_k3):
    flags = PARSER, '--model-loader-extra-config={"enable_weights_track": false}'
    with serving.running(chip, tiny_k3, *flags, VLLM_ASCEND_K3_LAYERS="none") as server:
        assert_a_choice_is_kept(server)
        with pytest.raises(CommandError, match="answered 404"):
            server.call("/scale_elastic_ep", {"new_data_parallel_size": 2})
