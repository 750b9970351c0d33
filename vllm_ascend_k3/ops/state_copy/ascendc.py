"""The state copy: the limits of its AscendC kernel, and its launch.

One launch reaches every layer through its offset from the lowest address among them.
"""

import torch

from vllm_ascend_k3.ops.ascendc import aclnn
from vllm_ascend_k3.ops.layer_tensors import LayerTensors, offset_table
from vllm_ascend_k3.ops.state_copy.operators import StateMoves


def state_copy_unsupported_reason(rows: int, channels_last: bool) -> str | None:
    if rows > 64:
        return f"a conv state has {rows} rows, and its kernel takes up to 64"
    return None if channels_last else "its kernel needs conv_pools whose channels lie side by side"


def state_copy(
    conv_pools: LayerTensors, state_pools: LayerTensors, tables: LayerTensors, moves: StateMoves
) -> None:
    device, counts = moves.requests.device, aclnn.dense(moves.drafts)
    aclnn.call(
        "StateCopyK3",
        device,
        aclnn.memory(*conv_pools.addresses, torch.int8),
        aclnn.memory(*state_pools.addresses, torch.int8),
        aclnn.memory(*tables.addresses, torch.int32),
        offset_table(conv_pools, state_pools, tables),
        moves.requests.contiguous(),  # vLLM's are int64, so the kernel takes those too.
        aclnn.dense(moves.sources),
        aclnn.dense(moves.targets),
        moves.drafts.clone() if moves.block_size else counts,  # One core resets a count that all read.
        counts,
        conv_pools.layout,
        state_pools.layout,
        tables.layout,
        moves.in_place,
        moves.null_slot,
        moves.block_size,
    )
