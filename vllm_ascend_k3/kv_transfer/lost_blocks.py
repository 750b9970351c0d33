"""After a fault in MemCache, keeps the blocks of failed loads out of use for as long as the engine runs.

MemFabric, which copies for MemCache, reports a failure at the first copy that goes wrong, or when it has
waited long enough. The other copies stay in the device's queue, and nothing tells when they have ended.
"""

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.outputs import KVConnectorOutput

from vllm_ascend_k3.logger import logger


class LostBlocks:
    def __init__(self, manager: KVCacheManager, concurrency: float) -> None:
        """`concurrency` is the number of longest requests that the whole cache holds."""
        total = manager.block_pool.num_gpu_blocks
        self._manager, self._spare = manager, total - 1 - round(total / concurrency)  # One is the null block.
        self.loading: set[str] = set()
        self.had_fault = False  # On any rank. Until then, a load that fails has left no copy in flight.
        self.count = 0

    def update(self, output: KVConnectorOutput) -> None:
        """Before the scheduler frees the blocks. The request then gets others."""
        for request_id in self.loading & output.failed_recving if self.had_fault else ():
            self.loading.remove(request_id)
            # Those with a hash came from the prefix cache, and were not loaded into.
            lost = [
                block
                for group in self._manager.get_blocks(request_id).blocks
                for block in group
                if not block.is_null and block.block_hash is None
            ]
            self._manager.block_pool.touch(lost)  # A reference that nobody gives back.
            self.count += len(lost)
            logger.error(
                "A load from MemCache has failed, and may still write to %d blocks. Until it restarts, this "
                "engine uses neither them nor the store",
                len(lost),
            )
        self.loading.difference_update(output.finished_recving or ())
        if self.count > max(self._spare, 0):  # Such a request would wait for ever, and all others behind it.
            raise RuntimeError(
                f"failed loads from MemCache have cost {self.count} cache blocks, and a request of "
                "max_model_len no longer fits. Restart the server"
            )
