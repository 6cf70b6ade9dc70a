"""The weight gradient: for each expert, a GEMM summed over its own rows."""

from dataclasses import replace

import triton
import triton.language as tl
from torch import Tensor

from sparsemesh.core.devices import GPU
from sparsemesh.core.fma import with_fma
from sparsemesh.moe.backends.interface import Rows
from sparsemesh.moe.backends.triton.gemm import accumulate, launch_options, new_total, place_tile, slice_columns
from sparsemesh.moe.backends.triton.operands import (
    find_rows,
    load_rows,
    matrix_operand,
    row_operand,
    store_matrix,
)
from sparsemesh.moe.configs import Tile
from sparsemesh.moe.weights import is_transposed


@with_fma
@triton.jit(do_not_specialize=["programs"])
def _weight_gradient_kernel(offsets, left, right, out, programs, M: tl.constexpr, N: tl.constexpr, TILE: tl.constexpr):
    """Each expert has `programs` programs, which share the tiles of its M x N GEMM `left.T @ right`.

    A program stays with one expert, so all its sums are equally long and its two loops can be pipelined as one.
    """
    ROW_BLOCKS: tl.constexpr = (M + TILE.block_m - 1) // TILE.block_m
    COLUMN_BLOCKS: tl.constexpr = (N + TILE.block_n - 1) // TILE.block_n
    expert, first = tl.program_id(0) // programs, tl.program_id(0) % programs
    start, end = tl.load(offsets + expert), tl.load(offsets + expert + 1)
    # An empty expert takes one step over no rows, and so writes zeros.
    steps = tl.maximum(tl.cdiv(end - start, TILE.block_k), 1)
    turns = tl.cdiv(ROW_BLOCKS * COLUMN_BLOCKS - first, programs) if TILE.persistent else 1
    for turn in tl.range(turns, flatten=TILE.persistent):
        row_block, column_block = place_tile(first + turn * programs, ROW_BLOCKS, COLUMN_BLOCKS)
        top, column = row_block * TILE.block_m, column_block * TILE.block_n
        total = new_total(TILE.block_m, TILE.block_n)
        for step in range(steps):
            row = start + step * TILE.block_k
            lefts = load_rows(left, find_rows(left, row, end, TILE.block_k), top, M, TILE.block_m)
            rights = load_rows(right, find_rows(right, row, end, TILE.block_k), column, N, TILE.block_n)
            total = accumulate(total, lefts.T, rights)
        parts = slice_columns(total, TILE.slices)
        for part in tl.static_range(len(parts)):
            store_matrix(out, expert, (top, column + part * (TILE.block_n // TILE.slices)), (M, N), parts[part])


def weight_gradient(left: Rows, right: Rows, offsets: Tensor, out: Tensor, tile: Tile, gpu: GPU) -> None:
    """Fill `out [E, M, N]` with `left.T @ right` over each expert's rows of `left [R, M]` and `right [R, N]`."""
    if is_transposed(out):
        left, right, out = right, left, out.mT
    experts, height, width = out.shape
    programs = triton.cdiv(height, tile.block_m) * triton.cdiv(width, tile.block_n)
    if tile.persistent:
        # More turns hide more pipeline starts, but put more experts in flight than L2 holds.
        programs = triton.cdiv(programs, 4 if programs >= 64 else 2)
    if out.element_size() == 4:  # Autocast's float32 gradients need twice the staging.
        tile = replace(tile, slices=min(2 * tile.slices, tile.block_n // 32))
    _weight_gradient_kernel[(experts * programs,)](
        offsets,
        row_operand(left, (tile.block_k, tile.block_m), gpu),
        row_operand(right, (tile.block_k, tile.block_n), gpu),
        matrix_operand(out, (tile.block_m, tile.block_n // tile.slices), gpu),
        programs,
        M=height,
        N=width,
        TILE=tile,
        **launch_options(tile),
    )
