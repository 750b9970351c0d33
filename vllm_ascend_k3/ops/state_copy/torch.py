"""The state copy in plain PyTorch."""

from vllm_ascend_k3.ops.layer_tensors import LayerTensors
from vllm_ascend_k3.ops.state_copy.operators import StateMoves, by_columns


@by_columns
def state_copy(
    conv_pools: LayerTensors, state_pools: LayerTensors, tables: LayerTensors, moves: StateMoves
) -> None:
    slots, rows = conv_pools[0].shape[:2]
    count, columns = tables[0].shape
    plans = [x.tolist() for x in (moves.sources, moves.targets, moves.drafts)]
    for request in moves.requests.tolist():
        if not 0 <= request < count:
            continue
        source, target, drafts = (plan[request] for plan in plans)
        if not (0 <= drafts < rows and 0 <= source < columns - drafts and 0 <= target < columns):
            continue
        if source == target and not (moves.in_place and drafts):
            continue
        for conv_pool, state_pool, table in zip(conv_pools, state_pools, tables, strict=True):
            home, accepted, new = used = table[request, [source, source + drafts, target]].tolist()
            if all(0 <= slot < slots and slot != moves.null_slot for slot in used):
                conv_pool[new, : rows - drafts] = conv_pool[home, drafts:].clone()
                state_pool[new] = state_pool[accepted]
