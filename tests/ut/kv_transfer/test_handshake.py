from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from vllm_ascend_k3.kv_transfer.handshake import Identity
from vllm_ascend_k3.kv_transfer.settings import Settings, recompute_on_failure

DECODE = Identity("abc", "vLLM", "KDA float32", "mtp abc", ranks=4)


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("protocol", 1, "protocol is 1, and ours is 3"),
        ("model", "xyz", "model is 'xyz', and ours is 'abc'"),
        ("layout", "NZ", "layout is 'NZ', and ours is 'vLLM'"),
        ("state_dtype", "KDA bfloat16", "state dtype is 'KDA bfloat16'"),
        ("draft", None, "draft is None, and ours is 'mtp abc'"),
        ("ranks", 6, "6 ranks and we 4"),
    ],
)
def test_each_difference_is_named(field, value, cause):
    reason, sentence = DECODE.mismatch(replace(DECODE, **{field: value}))
    assert reason == field and cause in sentence


def test_prefill_may_have_other_ranks_or_a_draft_that_decode_does_without():
    for ranks in (1, 4, 16):
        assert replace(DECODE, draft=None).mismatch(replace(DECODE, ranks=ranks)) is None


@pytest.mark.parametrize(
    "entry",
    [
        {"kv_lease_duration": 1},
        {"transfer_timeout": "5"},
        {"model_id": ""},
        {"peers": "10.0.0.1"},
        {"peers": ["10.0.0.1:8001"]},
        {"peers": ["http://a"]},
    ],
)
def test_a_bad_setting_is_named(entry):
    config = SimpleNamespace(kv_transfer_config=SimpleNamespace(kv_connector_extra_config=entry))
    with pytest.raises(ValueError, match=next(iter(entry))):
        Settings.of(config)


def test_a_multi_connector_that_would_fail_requests_is_refused(host_platform):
    from vllm.config import KVTransferConfig, VllmConfig, set_current_vllm_config

    outer = VllmConfig()
    outer.kv_transfer_config = KVTransferConfig(kv_connector="MultiConnector", kv_role="kv_both")
    child = SimpleNamespace(kv_transfer_config=KVTransferConfig())
    with set_current_vllm_config(outer), pytest.raises(ValueError, match="kv_load_failure_policy"):
        recompute_on_failure(child)
