"""Which offers reach vllm-ascend's connector. Its scheduler is a stand-in, so nothing is sent."""

import json
import os
import uuid
from types import SimpleNamespace

import pytest

from tests.support.ascend.engine import OPTIONS, forked
from tests.support.disaggregation import fine_tuned
from vllm_ascend_k3.kv_transfer import STOCK_MODULE

pytestmark = [pytest.mark.chips("a3"), pytest.mark.usefixtures("worker_imports")]

SEPARATE, FUSED = [(128, 512), (128, 64)], [(128, 576)]
STOCK_OFFER = {
    "do_remote_prefill": True,
    "remote_engine_id": "prefill",
    "remote_request_id": "first",
    "remote_host": "127.0.0.1",
    "remote_port": 9000,
    "remote_block_ids": [[1], [2]],
    "remote_num_prompt_tokens": 3,
    "remote_kv_lease_duration": 30,
    "last_token_id": 5,
}


def config_for(model, role):
    from vllm import EngineArgs

    transfer = {"kv_connector": "MooncakeConnectorV2", "kv_connector_module_path": STOCK_MODULE}
    options = OPTIONS | {"kv_transfer_config": transfer | {"kv_role": role}}
    return EngineArgs(str(model), **options).create_engine_config()


def scheduler_side(config, shapes):
    import torch
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
    from vllm.v1.kv_cache_interface import MambaSpec, MLAAttentionSpec

    from vllm_ascend_k3.kv_transfer.ascend_stock import MooncakeConnectorV2

    kda = MambaSpec(block_size=128, shapes=((3, 8), (8, 8)), dtypes=(torch.bfloat16, torch.float32))
    mla = MLAAttentionSpec(block_size=128, num_kv_heads=1, head_size=576, dtype=torch.bfloat16)
    cache = SimpleNamespace(kv_cache_groups=[SimpleNamespace(distinct_specs=(x,)) for x in (kda, mla)])
    connector = MooncakeConnectorV2(config, KVConnectorRole.SCHEDULER, cache)
    worker = SimpleNamespace(layer_names=["layers.2"], group_indices=[1], block_shapes=[shapes])
    connector.set_xfer_handshake_metadata_pp_aware({(0, 0): worker})
    return connector


def request_for(tokens, params=None):
    from vllm import SamplingParams
    from vllm.v1.request import Request

    sampling = SamplingParams(max_tokens=1, extra_args={"kv_transfer_params": params})
    return Request(uuid.uuid4().hex, tokens, sampling, None)


@forked
def test_decode_reads_only_its_own_model_and_prompt(tiny_k3, tmp_path, monkeypatch):
    from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
    from vllm_ascend.distributed.kv_transfer.kv_p2p.mooncake.connector import MooncakePullConnector

    scheduler = SimpleNamespace(
        on_new_request=lambda request: None,
        get_num_new_matched_tokens=lambda request, _: (
            3 * ("remote_host" in request.kv_transfer_params),
            True,
        ),
        set_xfer_handshake_metadata_from_workers=lambda metadata: None,
        request_finished=lambda request, blocks: (True, dict(STOCK_OFFER)),
        _sending_thread=SimpleNamespace(granted={}),
    )
    monkeypatch.setattr(MooncakePullConnector, "_create_scheduler", lambda *args: scheduler)
    monkeypatch.setenv("MC_TRANSFER_TIMEOUT", "30")
    config = config_for(tiny_k3, "kv_consumer")
    # Mooncake must not give up on a read that may still land, and a refused offer needs prefill's weights.
    assert int(os.environ["MC_TRANSFER_TIMEOUT"]) >= 3600
    assert config.additional_config["mlapo_keep_prefill_weights"]
    decode = scheduler_side(config, SEPARATE)

    def offer_of(config, shapes):
        """For all of the prompt but its last token."""
        prefill = scheduler_side(config, shapes)
        prefill.on_new_request(request := request_for([1, 2, 3], {"do_remote_decode": True}))
        _, params = prefill.request_finished_all_groups(request, ())
        return json.loads(json.dumps(params))

    def is_read(tokens, offer):
        decode.on_new_request(request := request_for(tokens, offer))
        loads, _ = decode.get_num_new_matched_tokens(request, 0)
        return loads > 0

    same, tuned = (config_for(x, "kv_producer") for x in (tiny_k3, fine_tuned(tiny_k3, tmp_path / "tuned")))
    assert is_read([1, 2, 3, 4], offer_of(same, SEPARATE))
    assert not is_read([1, 2, 7, 4], offer_of(same, SEPARATE))  # The second prompt of a batch.
    assert not is_read([1, 2, 3, 4], offer_of(same, FUSED))
    assert not is_read([1, 2, 3, 4], offer_of(tuned, SEPARATE))
    assert not is_read([1, 2, 3, 4], STOCK_OFFER)

    # As a MultiConnector sends a child's statistics to the API server.
    sent = {type(decode).__name__: (stats := decode.get_kv_connector_stats()).data}
    assert MultiConnector.build_kv_connector_stats(sent).data == {type(decode).__name__: stats}
