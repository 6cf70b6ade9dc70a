"""The small gradients: of the routing weights and of the biases. Each is a sum in a fixed order."""

import triton
import triton.language as tl
from torch import Tensor

from sparsemesh.core.fma import with_fma
from sparsemesh.moe.backends.interface import Rows
from sparsemesh.moe.backends.triton.gemm import add_bias, bias_operand, read_block, schedule_rows
from sparsemesh.moe.backends.triton.operands import find_rows, row_pointers
from sparsemesh.moe.backends.triton.packing import load_floats
from sparsemesh.moe.problem import Chunk, Routing

_PROGRAMS = 1024


@triton.jit
def _sum_parts(parts, bias_terms, row, PARTS: tl.constexpr):
    """Row -1 gets zero."""
    total, row = tl.zeros(row.shape, tl.float32), row.to(tl.int64)
    for part in tl.range(PARTS, loop_unroll_factor=min(PARTS, 8)):
        total += tl.load(parts + row * PARTS + part, mask=row >= 0, other=0.0)
    if bias_terms is not None:
        total += tl.load(bias_terms + row, mask=row >= 0, other=0.0)
    return total


@with_fma
@triton.jit(do_not_specialize=["slots"])
def _routing_gradient_kernel(parts, row_of_slot, bias_terms, out, slots, PARTS: tl.constexpr, BLOCK: tl.constexpr):
    """One program adds up the parts of BLOCK slots."""
    slot = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(row_of_slot + slot, mask=slot < slots, other=-1)
    tl.store(out + slot, _sum_parts(parts, bias_terms, row, PARTS), mask=slot < slots)


@with_fma
@triton.jit(do_not_specialize=["chunk", "chunks"])
def _by_row_kernel(parts, offsets, bias_terms, out, chunk, chunks, PARTS: tl.constexpr, BLOCK: tl.constexpr):
    """The programs of an expert take turns at BLOCK of its rows in this chunk."""
    bounds = offsets + tl.program_id(0) * chunks + chunk
    end = tl.load(bounds + 1)
    for start in range(tl.load(bounds) + tl.program_id(1) * BLOCK, end, tl.num_programs(1) * BLOCK):
        row = start + tl.arange(0, BLOCK)
        tl.store(out + row, _sum_parts(parts, bias_terms, tl.where(row < end, row, -1), PARTS), mask=row < end)


@with_fma
@triton.jit
def _bias_term_kernel(table, grad_out, bias, out, H: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """One program takes one block of an expert's rows, and the dot product of each with that expert's bias."""
    if tl.program_id(0) >= tl.load(table):
        return
    expert, start, end = read_block(table, tl.program_id(0))
    span = find_rows(grad_out, start, end, ROWS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for column in range(0, H, COLUMNS):
        values = add_bias(tl.zeros((1, COLUMNS), tl.float32), bias, expert, column, H)
        total += load_floats(grad_out, span, column, H, COLUMNS) * values
    rows = start + tl.arange(0, ROWS)
    tl.store(out + rows, tl.sum(total, axis=1), mask=rows < end)


def routing_gradient(
    parts: Tensor, upstream: Rows, bias: Tensor | None, routing: Routing, chunk: Chunk, out: Tensor
) -> None:
    """Fill contiguous `out` with the routing weights' gradient: by slot as `[T, K]`, or a chunk's rows of `[R]`.

    It is the sum of float32 `parts [R, P]`, and of the output gradient's dot product with `down`'s `bias [E, H]`.
    """
    from_bias = None
    if bias is not None:
        block = (16, 128)
        schedule, from_bias = schedule_rows(routing, block[0], chunk), parts.new_empty(parts.shape[0])
        _bias_term_kernel[(schedule.most_blocks,)](
            schedule.table, row_pointers(upstream), bias_operand(bias), from_bias, bias.shape[1], *block
        )
    if out.dim() == 1:
        experts, tensors = (routing.offsets.shape[0] - 1) // chunk.of, (parts, routing.offsets, from_bias, out)
        grid = experts, min(-(-_PROGRAMS // experts), -(-out.shape[0] // 128))
        _by_row_kernel.launch(grid, tensors, (chunk.number, chunk.of), (parts.shape[1], 128))
    else:
        slots = out.numel()
        _routing_gradient_kernel[(triton.cdiv(slots, 128),)](
            parts, routing.row_of_slot, from_bias, out, slots, parts.shape[1], BLOCK=128
        )


@with_fma
@triton.jit
def _bias_gradient_kernel(
    offsets, grads, weights, slot_of_row, out, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """One program sums COLUMNS columns over all the rows of one expert."""
    expert, column = tl.program_id(0), tl.program_id(1) * COLUMNS
    end = tl.load(offsets + expert + 1)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(tl.load(offsets + expert), end, ROWS):
        values = load_floats(grads, find_rows(grads, start, end, ROWS), column, WIDTH, COLUMNS)
        if weights is not None:
            rows = start + tl.arange(0, ROWS)
            slots = tl.load(slot_of_row + rows, mask=rows < end, other=0)
            values *= tl.load(weights + slots, mask=rows < end, other=0.0).to(tl.float32)[:, None]
        total += values
    columns = column + tl.arange(0, COLUMNS)
    tl.store(out + expert.to(tl.int64) * WIDTH + columns, tl.sum(total, axis=0), mask=columns < WIDTH)


def bias_gradient(grads: Rows, weights: Tensor | None, routing: Routing, out: Tensor) -> None:
    """Fill contiguous `out [E, C]` with the sum of each expert's sorted rows, times `weights [T, K]` if given."""
    (experts, width), block = out.shape, (32, 64)
    _bias_gradient_kernel[(experts, triton.cdiv(width, block[1]))](
        routing.offsets, row_pointers(grads), weights, routing.slot_of_row, out, width, *block, num_warps=8
    )
