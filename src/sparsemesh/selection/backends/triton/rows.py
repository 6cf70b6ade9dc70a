"""How every Triton path begins and ends a row."""

import triton
import triton.language as tl


@triton.jit
def open_row(scores, strides, lengths, length_strides, queries, count):
    """The first score of this program's row, and how many are looked at."""
    sequence, query = (tl.program_id(0) // queries).to(tl.int64), (tl.program_id(0) % queries).to(tl.int64)
    if lengths is not None:
        length = tl.load(lengths + sequence * length_strides[0] + query * length_strides[1])
        count = tl.maximum(tl.minimum(length, count), 0).to(tl.int32)
    return scores + sequence * strides[0] + query * strides[1], count


@triton.jit
def write_rest(out, chosen, width, positions, position_stride, first_pos, queries, POOL: tl.constexpr):
    """Write the tail and the -1s after `chosen` pools. The row's programs take steps round-robin."""
    STEP: tl.constexpr = 512
    seen, tail_size = 0, 0
    if first_pos is not None:
        visible = (tl.program_id(0) % queries).to(tl.int64) + first_pos + 1
        if positions is not None:
            visible += tl.load(positions + (tl.program_id(0) // queries).to(tl.int64) * position_stride)
        seen = tl.where(visible >> 31 == 0, visible, 0).to(tl.int32)
        tail_size = seen % POOL
    taken = chosen * POOL
    for start in range(tl.program_id(1) * STEP, width - taken, tl.num_programs(1) * STEP):
        past = start + tl.arange(0, STEP)
        tail = seen - tail_size + tl.minimum(past, tail_size)
        tl.store(out + taken + past, tl.where(past < tail_size, tail, -1), mask=past < width - taken)
