from tests.support.connector_overrides import assert_overrides


def test_vllm_s_worker_still_has_what_we_override(host_platform):
    from vllm_ascend_k3.kv_transfer.host_connector import Worker

    assert_overrides(
        Worker,
        *("record_send_reqs", "_renew_kv_leases"),
        *("send_kv_to_decode", "_prepare_transfer_regions", "_build_pull_metadata"),
        *("_query_bootstrap", "_send_heartbeat_to_worker", "receive_kv", "receive_kv_from_single_worker"),
    )


def test_the_stock_connector_keeps_its_name(host_platform):
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    ours, stock = map(
        KVConnectorFactory.get_connector_class_by_name, ("K3MooncakeConnector", "MooncakeConnector")
    )
    assert issubclass(ours, stock) and stock.__module__.startswith("vllm.")
