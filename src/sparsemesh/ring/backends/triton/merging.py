"""One pass that sums some parts in float32, or merges them by their log-sum-exps. The order is fixed."""

import triton
import triton.language as tl
from torch import Tensor

from sparsemesh.core.fma import with_fma

_ELEMENTS = 2048
# Triton specialises each integer in a tuple on being a multiple of 16, whatever `do_not_specialize` says. Packed
# batches would then compile a kernel for each mix of lengths. So those integers travel multiplied by it.
_GRAIN = tl.constexpr(16)


@triton.jit
def _lines(place, row, head, HEADS: tl.constexpr):
    """Where these heads are in a `[batch, rows, heads]` tensor, and in a `[batch, heads, rows]` one."""
    batch, row, rows = tl.program_id(1).to(tl.int64), place[0] // _GRAIN + row, place[1] // _GRAIN
    return (batch * rows + row) * HEADS + head, (batch * HEADS + head) * rows + row


@with_fma
@triton.jit(do_not_specialize=["rows"])
def merge_kernel(
    parts, lses, places, out, lse, place, rows,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, LINES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Merge `LINES` heads, of consecutive rows. A tensor's place is its first row to use, and how many it has."""
    line = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)
    row, head, columns = line // HEADS, line % HEADS, tl.arange(0, COLUMNS)[None, :]
    is_line = row < rows
    is_element = is_line[:, None] & (columns < WIDTH)

    if lse is not None:
        # Finite, so that rows which no part has reached stay zero.
        row_max, row_sum = tl.full((LINES,), -3e38, tl.float32), tl.zeros((LINES,), tl.float32)
        for i in tl.static_range(len(parts)):
            row_max = tl.maximum(row_max, tl.load(lses[i] + _lines(places[i], row, head, HEADS)[1], is_line, other=0.0))

    acc = tl.zeros((LINES, COLUMNS), tl.float32)
    for i in tl.static_range(len(parts)):
        at, lse_at = _lines(places[i], row, head, HEADS)
        values = tl.load(parts[i] + at[:, None] * WIDTH + columns, is_element, other=0.0).to(tl.float32)
        if lse is not None:
            weight = tl.exp(tl.load(lses[i] + lse_at, is_line, other=0.0) - row_max)
            values, row_sum = values * weight[:, None], row_sum + weight
        acc += values

    # The results may replace the first part, whose log-sum-exps several warps can have to read.
    tl.debug_barrier()
    at, lse_at = _lines(place, row, head, HEADS)
    if lse is not None:
        divisor = tl.where(row_sum == 0, 1.0, row_sum)
        acc *= (1 / divisor)[:, None]
        tl.store(lse + lse_at, tl.where(row_sum == 0, -float("inf"), row_max + tl.log(divisor)), is_line)
    tl.store(out + at[:, None] * WIDTH + columns, acc, is_element)


def merge(
    parts: list[Tensor], lses: list[Tensor], starts: list[int], out: Tensor, lse: Tensor | None, start: int, rows: int
) -> None:
    """As the operator. Every tensor is contiguous."""
    batch, _, heads, width = out.shape
    columns, pairs = triton.next_power_of_2(width), zip([*starts, start], [*parts, out], strict=True)
    lines = max(_ELEMENTS // columns, 1)
    *places, place = ((_GRAIN.value * first, _GRAIN.value * tensor.shape[1]) for first, tensor in pairs)
    merge_kernel[triton.cdiv(rows * heads, lines), batch](
        tuple(parts), tuple(lses) or None, tuple(places), out, lse, place, rows,
        HEADS=heads, WIDTH=width, LINES=lines, COLUMNS=columns,
    )  # fmt: skip
