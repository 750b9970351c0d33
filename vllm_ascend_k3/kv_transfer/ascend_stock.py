"""vllm-ascend's own worker, with its queue and its copy of the KDA state, under our offers and leases."""

from functools import partial
from typing import Any

from vllm_ascend_k3.kv_transfer import CONNECTOR
from vllm_ascend_k3.kv_transfer.ascend_handoff import AscendHandoff, ConfirmingReceiver
from vllm_ascend_k3.kv_transfer.reader import wait_for_the_transport


class MooncakeConnectorV2(AscendHandoff):
    """The name is vllm-ascend's, since its checks of a configuration go by it."""

    def _create_worker(self, vllm_config: Any, kv_cache_config: Any) -> Any:
        wait_for_the_transport()
        worker = super()._create_worker(vllm_config, kv_cache_config)
        worker.receiving_thread_cls = partial(ConfirmingReceiver, self.events, self.settings.transfer_timeout)
        return worker


# A MultiConnector looks up the reader of a child's statistics by this name, and these have our format.
MooncakeConnectorV2.__name__ = CONNECTOR
