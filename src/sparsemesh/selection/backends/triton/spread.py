"""Several programs for each row, on any GPU: one launch for each byte of the threshold, and one to write.

Ordering across blocks: a program writes only its own histogram of this round, and reads only those of earlier rounds.
Earlier launches on the same stream wrote them, and a launch begins when the last has ended and its writes are visible.
So there is no atomic, no flag and no wait, and nothing has to be zeroed. Each call has histograms of its own.
"""

import triton
import triton.language as tl

from sparsemesh.core.fma import with_fma
from sparsemesh.selection.backends.triton.radix import BINS, count_bytes, narrow, write_winners
from sparsemesh.selection.backends.triton.rows import open_row, write_rest


@triton.jit
def _own_part(length, PARTS: tl.constexpr):
    """The programs divide what is looked at, in order and in whole cache lines."""
    each = tl.cdiv(length, 64 * PARTS) * 64
    first = tl.program_id(1) * each
    return first, tl.minimum(first + each, length)


@triton.jit
def _replay(histograms, rounds, k, PARTS: tl.constexpr):
    """What the first `rounds` have decided, and how many better and tied keys the parts ahead of this one hold."""
    AT_ONCE: tl.constexpr = min(PARTS, 16)
    prefix, wanted, chosen, better_ahead, tied_ahead = tl.zeros((), tl.uint32), k, 0, 0, 0
    bins = tl.arange(0, BINS)
    for round in range(rounds):
        counts, ahead = tl.zeros((BINS,), tl.int32), tl.zeros((BINS,), tl.int32)
        for first in range(0, PARTS, AT_ONCE):
            parts = first + tl.arange(0, AT_ONCE)[:, None]
            found = tl.load(histograms + (round * PARTS + parts) * BINS + bins)
            counts += tl.sum(found, 0)
            ahead += tl.sum(tl.where(parts < tl.program_id(1), found, 0), 0)
        byte, prefix, wanted, better = narrow(counts, prefix, wanted)
        chosen += better
        better_ahead += tl.sum(tl.where(bins < byte, ahead, 0))
        tied_ahead = tl.sum(tl.where(bins == byte, ahead, 0))
    return prefix, wanted, chosen + wanted, better_ahead, tied_ahead


@with_fma
@triton.jit(do_not_specialize=["queries", "count", "k", "round"])
def count_part_kernel(
    scores, strides, lengths, length_strides, queries, count, k, histograms, round,
    INFINITY: tl.constexpr, ROUNDS: tl.constexpr, TILE: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """Fill one part's place in `histograms [rows, ROUNDS, PARTS, BINS]`."""
    row, length = open_row(scores, strides, lengths, length_strides, queries, count)
    first, end = _own_part(length, PARTS)
    histograms += tl.program_id(0).to(tl.int64) * (ROUNDS * PARTS * BINS)
    prefix, _, _, _, _ = _replay(histograms, round, k, PARTS)
    counts = count_bytes(row, first, end, prefix, 8 * (ROUNDS - 1 - round), INFINITY, TILE)
    tl.store(histograms + (round * PARTS + tl.program_id(1)) * BINS + tl.arange(0, BINS), counts)


@with_fma
@triton.jit(do_not_specialize=["queries", "count", "k", "width", "position_stride", "first_pos"])
def write_part_kernel(
    scores, strides, lengths, length_strides, queries, count, k, histograms,
    out, width, positions, position_stride, first_pos,
    INFINITY: tl.constexpr, ROUNDS: tl.constexpr, POOL: tl.constexpr, TILE: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """Write one part's winners, and its part of the slots that follow the row's last."""
    row, length = open_row(scores, strides, lengths, length_strides, queries, count)
    first, end = _own_part(length, PARTS)
    histograms += tl.program_id(0).to(tl.int64) * (ROUNDS * PARTS * BINS)
    threshold, wanted, chosen, better_ahead, tied_ahead = _replay(histograms, ROUNDS, k, PARTS)
    out += tl.program_id(0).to(tl.int64) * width
    write_winners(out, row, first, end, threshold, wanted, better_ahead, tied_ahead, k, INFINITY, POOL, TILE)
    write_rest(out, chosen, width, positions, position_stride, first_pos, queries, POOL)
