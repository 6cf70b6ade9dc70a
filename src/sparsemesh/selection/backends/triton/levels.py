"""A row in levels, one launch each. Every tile keeps its best k, and the next level chooses among what was kept.

A winner of the row is a winner of its tile. The tiles keep theirs in order of index, so ties break alike at each level.

Ordering across blocks: a program writes only its own slots, and reads only those and what earlier launches on the same
stream wrote. So there is no atomic, no flag and no wait, and nothing has to be zeroed.
"""

import triton
import triton.language as tl

from sparsemesh.core.fma import with_fma
from sparsemesh.selection.backends.triton.rows import open_row, write_rest
from sparsemesh.selection.backends.triton.tile import list_winners, load_tile

_SIZES = ["sequence_stride", "query_stride", "queries", "count", "k"]


@with_fma
@triton.jit(do_not_specialize=[*_SIZES, "room"])
def keep_tile_kernel(
    scores, sequence_stride, query_stride, lengths, length_strides, queries, count, k, indices,
    kept_scores, kept_indices, kept_lengths, room,
    INFINITY: tl.constexpr, ALIGNED: tl.constexpr, WARPS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Fill one tile's slots of `kept_scores` and `kept_indices`, both `[rows, tiles, room]`. A spare one gets NaN.

    `indices [rows, count]` says where the scores were in the first level's row. A tile past its row's length writes
    nothing, and `kept_lengths [rows]` keeps the next level away from its slots.
    """
    TILE: tl.constexpr = 32 * WARPS * KEYS
    row, length = open_row(scores, (sequence_stride, query_stride), lengths, length_strides, queries, count)
    number, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE
    if lengths is not None:
        tl.store(kept_lengths + number, tl.cdiv(length, TILE) * room, mask=first == 0)
    if first < length:
        own = (number * tl.num_programs(1) + tl.program_id(1)) * room
        tile = load_tile(row + first, tl.minimum(length - first, TILE), INFINITY, ALIGNED, WARPS, KEYS)
        chosen = list_winners(kept_indices + own, tile, k, 1, WARPS)
        tl.debug_barrier()  # Other threads listed the places that this one reads.
        for start in range(0, room, 128 * WARPS):
            slots = start + tl.arange(0, 128 * WARPS)
            places = first + tl.load(kept_indices + own + slots, mask=slots < chosen, other=0)
            bits = tl.load(row + places, mask=slots < chosen, other=-1)
            if indices is not None:
                places = tl.load(indices + number * count + places, mask=slots < chosen)
            tl.store(kept_scores + own + slots, bits, mask=slots < room)
            tl.store(kept_indices + own + slots, places, mask=slots < chosen)


@with_fma
@triton.jit(do_not_specialize=[*_SIZES, "width", "position_stride", "first_pos"])
def select_tile_kernel(
    scores, sequence_stride, query_stride, lengths, length_strides, queries, count, k, indices,
    out, width, positions, position_stride, first_pos,
    INFINITY: tl.constexpr, ALIGNED: tl.constexpr, WARPS: tl.constexpr, KEYS: tl.constexpr, POOL: tl.constexpr,
):  # fmt: skip
    """The last level, whose row is one tile."""
    row, length = open_row(scores, (sequence_stride, query_stride), lengths, length_strides, queries, count)
    number = tl.program_id(0).to(tl.int64)
    out += number * width
    chosen = list_winners(out, load_tile(row, length, INFINITY, ALIGNED, WARPS, KEYS), k, POOL, WARPS)
    if indices is not None or POOL > 1:
        tl.debug_barrier()  # Other threads listed the places that this one reads.
        for start in range(0, chosen, 128 * WARPS):
            slots = start + tl.arange(0, 128 * WARPS)
            places = tl.load(out + slots * POOL, mask=slots < chosen, other=0)
            if indices is not None:
                places = tl.load(indices + number * count + places, mask=slots < chosen, other=0)
            for member in range(POOL):
                tl.store(out + slots * POOL + member, places * POOL + member, mask=slots < chosen)
    write_rest(out, chosen, width, positions, position_stride, first_pos, queries, POOL)
