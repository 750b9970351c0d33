"""The state copy. A few programs share each request's move in each layer, and most often find there is none.

One launch reaches every layer through its distance from the first.
"""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from vllm_ascend_k3.ops.layer_tensors import LayerTensors
from vllm_ascend_k3.ops.state_copy.operators import StateMoves, by_columns
from vllm_ascend_k3.ops.triton.launch import dense, run
from vllm_ascend_k3.ops.triton.sequences import holds
from vllm_ascend_k3.ops.triton.settings import settings_for


@triton.jit(
    do_not_specialize=["table_rows", "columns", "requests", "sources", "targets", "drafts", "slots", "parts"]
)
def move(
    conv: tensor, conv_slot: tensor, conv_row: tensor, conv_channel: tensor, pool: tensor, pool_slot: tensor,
    table: tensor, table_row: tensor, table_column: tensor, table_rows: tensor, columns: tensor,
    distances: tensor, requests: tensor, sources: tensor, targets: tensor, drafts: tensor,
    slots: tensor, null_slot: tensor, parts: tensor,
    IN_PLACE: tl.constexpr, UNIT: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
    SIZE: tl.constexpr, KEPT: tl.constexpr, BLOCK: tl.constexpr, EVICTION: tl.constexpr,
) -> None:  # fmt: skip
    part, layer = tl.program_id(0) % parts, tl.program_id(1)
    request = tl.load(requests + tl.program_id(0) // parts).to(tl.int64)
    known = (request >= 0) & (request < table_rows)
    request = tl.where(known, request, 0)
    source, target = tl.load(sources + request).to(tl.int64), tl.load(targets + request).to(tl.int64)
    ahead = tl.load(drafts + request).to(tl.int64)
    known &= (ahead >= 0) & (ahead < ROWS) & (source >= 0) & (source < columns - ahead)
    moves = (source != target) | (ahead > 0) if IN_PLACE else source != target
    if known & moves & (target >= 0) & (target < columns):
        row = table + tl.load(distances + 3 * layer + 2) + request * table_row
        home = tl.load(row + source * table_column).to(tl.int64)
        accepted = tl.load(row + (source + ahead) * table_column).to(tl.int64)
        new = tl.load(row + target * table_column).to(tl.int64)
        conv_pool = conv + tl.load(distances + 3 * layer) * UNIT
        states = pool + tl.load(distances + 3 * layer + 1) * UNIT
        if holds(home, slots, null_slot) & holds(accepted, slots, null_slot) & holds(new, slots, null_slot):
            for first in range(part * BLOCK, SIZE, parts * BLOCK):
                index = first + tl.arange(0, BLOCK)
                inside = index < SIZE
                values = tl.load(states + accepted * pool_slot + index, inside, eviction_policy=EVICTION)
                tl.store(states + new * pool_slot + index, values, inside)
            WIDTH: tl.constexpr = BLOCK // KEPT
            for first in range(part * WIDTH, CHANNELS, parts * WIDTH):
                rows, channels = tl.arange(0, KEPT)[:, None], first + tl.arange(0, WIDTH)[None, :]
                tile = rows.to(tl.int64) * conv_row + channels.to(tl.int64) * conv_channel
                real = (rows < ROWS - ahead.to(tl.int32)) & (channels < CHANNELS)
                conv_state = tl.load(conv_pool + home * conv_slot + ahead * conv_row + tile, real)
                tl.debug_barrier()  # The rows may move up within one slot.
                tl.store(conv_pool + new * conv_slot + tile, conv_state, real)


@functools.cache  # For good, since a captured graph holds the address.
def _on_device(distances: tuple[tuple[int, int, int], ...], device: torch.device) -> tuple[Tensor, int]:
    """The pools' distances count in a unit that tells the compiler their alignment."""
    unit = math.gcd(16, *(distance for layer in distances for distance in layer[:2]))
    return torch.tensor([(a // unit, b // unit, c) for a, b, c in distances], device=device), unit


def _distances(layers: LayerTensors) -> list[int]:
    origin, size = layers.offsets[0], layers[0].itemsize
    return [(offset - origin) // size for offset in layers.offsets]


@by_columns
def state_copy(
    conv_pools: LayerTensors, state_pools: LayerTensors, tables: LayerTensors, moves: StateMoves
) -> None:
    conv, pool, table = conv_pools[0], state_pools[0], tables[0]
    (slots, rows, channels), size, settings = conv.shape, pool[0].numel(), settings_for(pool.device)
    layers = tuple(zip(*map(_distances, (conv_pools, state_pools, tables)), strict=True))
    distances, unit = _on_device(layers, pool.device)
    requests = moves.requests.shape[0]
    parts = min(
        triton.cdiv(settings.copiers, requests * len(layers)), triton.cdiv(size, settings.copy["BLOCK"])
    )
    run(
        move, (requests * parts, len(layers)), pool.device,
        conv, *conv.stride(), pool, pool.stride(0), table, *table.stride(), *table.shape, distances,
        *map(dense, (moves.requests, moves.sources, moves.targets, moves.drafts)),
        slots, moves.null_slot, parts,
        IN_PLACE=moves.in_place, UNIT=unit, ROWS=rows, CHANNELS=channels, SIZE=size,
        KEPT=triton.next_power_of_2(rows), EVICTION=settings.eviction, **settings.copy,
    )  # fmt: skip
