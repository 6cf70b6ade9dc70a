"""Sorted rows times their expert's matrix: `down` in forward, and `gate_up` on the way back to x."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from sparsemesh.core.devices import GPU
from sparsemesh.core.fma import with_fma
from sparsemesh.moe.backends.triton.expand import Expansion, expand
from sparsemesh.moe.backends.triton.fp8 import input_operands, multiply_fp8_by_columns, multiply_fp8_by_rows
from sparsemesh.moe.backends.triton.gemm import (
    Schedule,
    add_bias,
    bias_operand,
    count_turns,
    launch_options,
    multiply,
    new_total,
    row_grid,
    slice_columns,
    take_tile,
)
from sparsemesh.moe.backends.triton.operands import find_rows, matrix_operand, row_operand, store_block
from sparsemesh.moe.backends.triton.quantized import multiply_by_columns, multiply_by_rows, packed_parts
from sparsemesh.moe.configs import Tile
from sparsemesh.moe.quantized.activations import is_packed
from sparsemesh.moe.weights import ExpertMatrix, is_transposed


@with_fma
@triton.jit
def _project_kernel(
    table, rows, scales, matrix, more_rows, more_matrix, lora, bias, out,
    K: tl.constexpr, N: tl.constexpr, TRANSPOSED: tl.constexpr, PACKED: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """A tile is one block of an expert's rows and a range of columns of `rows @ matrix + more_rows @ more_matrix`.

    FP8 rows have `scales`, and are not cut in two: `more_rows` is then `rows` again, and is read from column K on.
    """
    COLUMN_BLOCKS: tl.constexpr = (N + TILE.block_n - 1) // TILE.block_n
    row_blocks = tl.load(table)
    if tl.program_id(0) >= row_blocks * COLUMN_BLOCKS:
        return
    FLAT: tl.constexpr = TILE.persistent and more_rows is None and lora is None
    for turn in tl.range(count_turns(row_blocks * COLUMN_BLOCKS, TILE), flatten=FLAT):
        expert, start, end, column_block = take_tile(table, turn, row_blocks, COLUMN_BLOCKS)
        left = column_block * TILE.block_n
        columns = left + tl.arange(0, TILE.block_n)
        span = find_rows(rows, start, end, TILE.block_m)
        more_span = span if more_rows is None else find_rows(more_rows, start, end, TILE.block_m)
        if not PACKED:
            total = new_total(TILE.block_m, TILE.block_n)
            total = multiply(total, rows, span, matrix, expert, left, (K, N), TRANSPOSED[0], TILE)
            if more_rows is not None:
                total = multiply(total, more_rows, more_span, more_matrix, expert, left, (K, N), TRANSPOSED[1], TILE)
        elif scales is not None:
            if TRANSPOSED[0]:
                total = multiply_fp8_by_rows(rows, scales, start, end, matrix, expert, columns, columns < N, TILE)
            else:
                WIDTH: tl.constexpr = K if more_rows is None else 2 * K
                total = new_total(TILE.block_n, TILE.block_m)
                total = multiply_fp8_by_columns(total, rows, scales, start, end, 0, WIDTH, matrix, expert, left, TILE)
                if more_rows is not None:
                    total = multiply_fp8_by_columns(
                        total, more_rows, scales, start, end, K, WIDTH, more_matrix, expert, left, TILE
                    )
                total = total.T
        elif TRANSPOSED[0]:
            total = multiply_by_rows(rows, span, matrix, expert, columns, columns < N, TILE)
        else:
            total = multiply_by_columns(new_total(TILE.block_m, TILE.block_n), rows, span, matrix, expert, left, TILE)
            if more_rows is not None:
                total = multiply_by_columns(total, more_rows, more_span, more_matrix, expert, left, TILE)

        total = expand(total, lora, expert, start, end, columns, columns < N)
        parts = slice_columns(add_bias(total, bias, expert, left, N), TILE.slices)
        for part in tl.static_range(len(parts)):
            store_block(out, start, end, left + part * (TILE.block_n // TILE.slices), N, parts[part])


def project(
    rows: Tensor, matrix: ExpertMatrix[Tensor], width: int, lora: Expansion | None, out: Tensor, schedule: Schedule,
    tile: Tile, gpu: GPU, *, forward: bool,
) -> None:  # fmt: skip
    """Fill `out` with `rows @ matrix.mT + bias` in forward and `rows @ matrix` in backward, plus LoRA's term.

    A row has `width` values. In backward, each matrix of a pair takes half of them.
    """
    count, fp8 = len(matrix.parts), is_packed(rows)
    if fp8:
        codes, scales = input_operands(rows, width, tile, gpu)
        terms = [codes] * count
    else:
        halves, scales = [rows] if count == 1 else rows.chunk(2, dim=1), None
        terms = [row_operand(half, (tile.block_m, tile.block_k), gpu) for half in halves]
    matrices: list[Any]
    if matrix.scales is None:
        parts = [each.mT if forward else each for each in matrix.parts]
        matrices = [matrix_operand(each, (tile.block_k, tile.block_n), gpu) for each in parts]
        transposed = tuple(map(is_transposed, parts))
    else:
        matrices, transposed = packed_parts(matrix, width if forward else out.shape[1], gpu, fp8), (forward,)
    _project_kernel[row_grid(schedule, -(-out.shape[1] // tile.block_n), tile, gpu)](
        schedule.table,
        terms[0],
        scales,
        matrices[0],
        *((None, None) if count == 1 else (terms[1], matrices[1])),
        lora,
        bias_operand(matrix.bias if forward else None),
        row_operand(out, (tile.block_m, tile.block_n // tile.slices), gpu),
        K=width // count,
        N=out.shape[1],
        TRANSPOSED=transposed,
        PACKED=matrix.scales is not None,
        TILE=tile,
        **launch_options(tile, state_limit=lora is not None or matrix.scales is not None),
    )
