"""Block tables and cache pages. vLLM passes the tables of all groups by address."""

import ctypes

from torch import Tensor

from vllm_ascend_k3.platforms.host.kernels.batch import spans
from vllm_ascend_k3.platforms.host.kernels.launch import WithGrid, table_row


@WithGrid
def apply_writes(
    grid: tuple[int, int],
    output: Tensor,
    output_stride: Tensor | int,
    rows: Tensor,
    columns: Tensor,
    contents: Tensor,
    content_ends: Tensor,
    groups: Tensor | None,
    BLOCK_SIZE: int,
    MULTI_GROUP: bool,
) -> None:
    """Copy staged runs of values into the rows of one tensor, or of several tables."""
    values, start = contents.numpy(), 0
    for write in range(grid[0]):
        row, column, end = (int(x.numpy()[write]) for x in (rows, columns, content_ends))
        if MULTI_GROUP:
            assert groups is not None and isinstance(output_stride, Tensor)
            group = groups.numpy()[write]
            target = table_row(output.tolist()[group], output_stride.tolist()[group], row)
        else:
            target = output.numpy().reshape(-1)[row * output_stride :]
        target[column : column + end - start] = values[start:end]
        start = end


@WithGrid
def gather_block_tables(
    grid: tuple[int, int],
    idx_mapping: Tensor,
    sources: Tensor,
    targets: Tensor,
    widths: Tensor,
    num_blocks: Tensor,
    num_blocks_stride: int,
    num_reqs: int,
    num_computed_tokens: Tensor,
    sliding_window_reach: Tensor,
    block_sizes: Tensor,
    MASK_SLIDING_WINDOW: bool,
    BLOCK_SIZE: int,
) -> None:
    """Put each group's rows in batch order. Padding rows, and blocks behind a window, get the null block."""
    requests = idx_mapping.tolist()
    groups = (x.tolist() for x in (sources, targets, widths, sliding_window_reach, block_sizes))
    for source, target, width, reach, size, used in zip(*groups, num_blocks.numpy(), strict=True):
        for row, request in enumerate(requests):
            blocks = table_row(target, width, row)[: used[request]]
            blocks[:] = table_row(source, width, request)[: len(blocks)]
            if MASK_SLIDING_WINDOW and reach:
                blocks[: max(num_computed_tokens.numpy()[request] - reach, 0) // size] = 0
        for row in range(num_reqs, grid[1]):
            table_row(target, width, row)[:] = 0


def compute_slot_mappings(
    max_num_tokens: int,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    pos: Tensor,
    tables: Tensor,
    widths: Tensor,
    block_sizes: Tensor,
    enabled: Tensor,
    dcp_sharded: Tensor,
    slot_mappings: Tensor,
    slot_mappings_stride: int,
    cp_rank: int,
    CP_SIZE: int,
    CP_INTERLEAVE: int,
    PAD_ID: int,
    TRITON_BLOCK_SIZE: int,
) -> None:
    """Where in its group's pages each token is cached."""
    if CP_SIZE != 1:
        raise NotImplementedError("The host platform has no context parallelism")
    slots = slot_mappings.numpy()
    slots[:] = PAD_ID
    for group in enabled.numpy().nonzero()[0]:
        table, width, size = (x.tolist()[group] for x in (tables, widths, block_sizes))
        for request, start, end in spans(idx_mapping, query_start_loc):
            if request >= 0:
                column, offset = divmod(pos.numpy()[start:end], size)
                blocks = table_row(table, width, request)[column].astype(offset.dtype)
                slots[group, start:end] = blocks * size + offset


def zero_blocks(
    addresses: Tensor, strides: Tensor, sizes: Tensor, block_ids: Tensor, BLOCK_SIZE: int
) -> None:
    """Clear newly allocated pages. Strides and sizes count 4-byte words."""
    segments = zip(addresses.tolist(), strides.tolist(), sizes.tolist(), strict=True)
    for address, stride, size in segments:
        for block in block_ids.tolist():
            ctypes.memset(address + 4 * stride * block, 0, 4 * size)
