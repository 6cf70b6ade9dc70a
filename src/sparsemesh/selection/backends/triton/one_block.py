"""One program for each row. It needs no scratch memory, and no program waits for another."""

import triton
import triton.language as tl

from sparsemesh.core.fma import with_fma
from sparsemesh.selection.backends.triton.radix import count_bytes, narrow, write_winners
from sparsemesh.selection.backends.triton.rows import open_row, write_rest


@with_fma
@triton.jit(do_not_specialize=["queries", "count", "k", "width", "position_stride", "first_pos"])
def select_row_kernel(
    scores, strides, lengths, length_strides, queries, count, k,
    out, width, positions, position_stride, first_pos,
    INFINITY: tl.constexpr, ROUNDS: tl.constexpr, POOL: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Read a row once for each byte of its threshold, and once more to write its winners."""
    row, length = open_row(scores, strides, lengths, length_strides, queries, count)
    threshold, wanted, chosen = tl.zeros((), tl.uint32), k, 0
    for round in range(ROUNDS):
        counts = count_bytes(row, 0, length, threshold, 8 * (ROUNDS - 1 - round), INFINITY, TILE)
        _, threshold, wanted, better = narrow(counts, threshold, wanted)
        chosen += better
    out += tl.program_id(0).to(tl.int64) * width
    zero = tl.zeros((), tl.int32)
    write_winners(out, row, 0, length, threshold, wanted, zero, zero, k, INFINITY, POOL, TILE)
    write_rest(out, chosen + wanted, width, positions, position_stride, first_pos, queries, POOL)
