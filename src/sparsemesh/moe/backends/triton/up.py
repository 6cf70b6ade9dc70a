"""The first GEMM: tokens times `gate_up`, with the activation in the epilogue."""

import triton
import triton.language as tl
from torch import Tensor

from sparsemesh.core.devices import GPU
from sparsemesh.core.fma import with_fma
from sparsemesh.moe.backends.interface import Rows
from sparsemesh.moe.backends.triton.activation import activate, deinterleave, rounded
from sparsemesh.moe.backends.triton.expand import Expansion, expand
from sparsemesh.moe.backends.triton.fp8 import input_operands, multiply_fp8_by_rows
from sparsemesh.moe.backends.triton.gemm import (
    Schedule,
    accumulate,
    add_bias,
    bias_operand,
    count_turns,
    launch_options,
    new_total,
    row_grid,
    slice_columns,
    take_tile,
)
from sparsemesh.moe.backends.triton.operands import (
    find_rows,
    load_matrix,
    load_rows,
    load_stacked,
    matrix_operand,
    row_operand,
    row_pointers,
    stacked_operand,
    store_block,
)
from sparsemesh.moe.backends.triton.packing import DTYPES, fills_blocks, pack_rows, store_result
from sparsemesh.moe.backends.triton.quantized import multiply_by_rows, packed_parts
from sparsemesh.moe.configs import Tile
from sparsemesh.moe.weights import Experts, is_transposed


@triton.jit
def _multiply_quantized(x, x_scales, span, start, end, matrix, expert, rows, live, TILE: tl.constexpr):
    if x_scales is None:
        total = multiply_by_rows(x, span, matrix, expert, rows, live, TILE)
    else:
        total = multiply_fp8_by_rows(x, x_scales, start, end, matrix, expert, rows, live, TILE)
    return total


@with_fma
@triton.jit
def _up_kernel(
    table, x, x_scales, first, second, lora, first_bias, second_bias, first_pre, second_pre, hidden,
    H: tl.constexpr, I: tl.constexpr, TRANSPOSED: tl.constexpr, STACKED: tl.constexpr, INTERLEAVED: tl.constexpr,
    ACT: tl.constexpr, COLUMNS: tl.constexpr, SLICES: tl.constexpr, PACKED: tl.constexpr, PAIR: tl.constexpr,
    DTYPE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """A tile is one block of an expert's rows and a range of the I units: their pre-activation and activation.

    First and second are the gate and the up half, COLUMNS wide each. An interleaved or ungated matrix is all first.
    If STACKED, `first` brings both halves in one load, for one wide MMA instead of two narrow ones.
    PAIR says whether there is a `second`, since Triton 3.6 cannot compare a quantized one with None.
    """
    WIDTH: tl.constexpr = 2 * I if INTERLEAVED else I
    COLUMN_BLOCKS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row_blocks = tl.load(table)
    if tl.program_id(0) >= row_blocks * COLUMN_BLOCKS:
        return
    # With two accumulators in a flattened loop, ptxas makes every MMA wait for the one before.
    FLAT: tl.constexpr = TILE.persistent and not PAIR and lora is None
    for turn in tl.range(count_turns(row_blocks * COLUMN_BLOCKS, TILE), flatten=FLAT):
        expert, start, end, column_block = take_tile(table, turn, row_blocks, COLUMN_BLOCKS)
        left = column_block * COLUMNS
        span = find_rows(x, start, end, TILE.block_m)
        across = tl.arange(0, 2 * COLUMNS if STACKED else COLUMNS)
        units = left + across % COLUMNS
        first_sum, second_sum = new_total(TILE.block_m, across.shape[0]), new_total(TILE.block_m, COLUMNS)
        if PACKED:
            rows, live = units + across // COLUMNS * I, units < WIDTH
            first_sum = _multiply_quantized(x, x_scales, span, start, end, first, expert, rows, live, TILE)
            if PAIR:
                second_sum = _multiply_quantized(x, x_scales, span, start, end, second, expert, units, live, TILE)
        else:
            for k in range(0, H, TILE.block_k):
                tokens = load_rows(x, span, k, H, TILE.block_k)
                if STACKED:
                    matrix = load_stacked(first, expert, left, k).T
                else:
                    matrix = load_matrix(first, expert, (k, left), (H, WIDTH), TILE.block_k, COLUMNS, TRANSPOSED[0])
                first_sum = accumulate(first_sum, tokens, matrix)
                if PAIR:
                    matrix = load_matrix(second, expert, (k, left), (H, WIDTH), TILE.block_k, COLUMNS, TRANSPOSED[1])
                    second_sum = accumulate(second_sum, tokens, matrix)
        first_sum = expand(first_sum, lora, expert, start, end, units + across // COLUMNS * I, units < WIDTH)
        if PAIR:
            second_sum = expand(second_sum, lora, expert, start, end, units + I, units < WIDTH)
        if STACKED:
            first_sum, second_sum = slice_columns(first_sum, 2)

        firsts = slice_columns(add_bias(first_sum, first_bias, expert, left, WIDTH), SLICES)
        seconds = slice_columns(add_bias(second_sum, second_bias, expert, left, WIDTH), SLICES)
        for part in tl.static_range(SLICES):
            column = left + part * (COLUMNS // SLICES)
            store_block(first_pre, start, end, column, WIDTH, firsts[part])
            store_block(second_pre, start, end, column, WIDTH, seconds[part])
            if INTERLEAVED:
                gate, up = deinterleave(firsts[part])
                column //= 2
            else:
                gate, up = firsts[part], seconds[part]
            # Of the rounded values, as backward and the Hopper kernels take it.
            values, _, _ = activate(rounded(gate, DTYPE), rounded(up, DTYPE), ACT, tl.float32 == DTYPE, FORWARD=True)
            store_result(hidden, start, end, column, I, values, DTYPE)


def project_up(
    x: Rows, lora: Expansion | None, experts: Experts[Tensor], pre: Tensor | None, hidden: Tensor,
    schedule: Schedule, tile: Tile, gpu: GPU,
) -> None:  # fmt: skip
    """From the sorted rows of x, fill `hidden [R, I]` with the activation, and `pre [R, 2I]` if it is given."""
    _, model_width, expert_width = experts.sizes
    in_halves = experts.in_halves
    columns = tile.block_n // 2 if in_halves else tile.block_n
    # Halves are already a cut in two. Interleaved columns need a finer one: their stores have two shapes to stage.
    slices = max(tile.slices // 2, 1) if in_halves else min(tile.slices * (1 + experts.interleaved), columns // 32)
    units = columns // 2 if experts.interleaved else columns
    gate_up, packs = experts.gate_up, experts.fp8 and fills_blocks(units)
    slices = 1 if packs else slices
    result = hidden if packs or not experts.fp8 else hidden.new_empty(len(hidden), expert_width, dtype=experts.dtype)
    is_stacked = in_halves and gate_up.second is None
    if gate_up.scales is None:
        pair = experts.halves(gate_up.values) if gate_up.second is None else gate_up.parts
        matrices = [None if half is None else half.mT for half in pair]
        stacked = stacked_operand(gate_up.values, (columns, tile.block_k), gpu) if is_stacked else None
        is_stacked, block = stacked is not None, (tile.block_k, columns)
        operands = [stacked, None] if is_stacked else [matrix_operand(half, block, gpu) for half in matrices]
    else:
        matrices, operands = [], [*packed_parts(gate_up, model_width, gpu, experts.fp8), None][:2]
    _up_kernel[row_grid(schedule, -(-expert_width // units), tile, gpu)](
        schedule.table,
        *input_operands(x, model_width, tile, gpu),
        *operands,
        lora,
        *(bias_operand(half) for half in experts.halves(gate_up.bias)),
        *(row_operand(half, (tile.block_m, columns // slices), gpu) for half in experts.halves(pre)),
        row_pointers(result) if packs else row_operand(result, (tile.block_m, units // slices), gpu),
        H=model_width,
        I=expert_width,
        TRANSPOSED=tuple(is_transposed(half) for half in matrices),
        STACKED=is_stacked,
        INTERLEAVED=experts.interleaved,
        ACT=experts.activation,
        COLUMNS=columns,
        SLICES=slices,
        PACKED=gate_up.scales is not None,
        PAIR=operands[1] is not None,
        DTYPE=DTYPES[experts.dtype],
        TILE=tile,
        **launch_options(tile, state_limit=lora is not None or gate_up.scales is not None),
    )
    if result is not hidden:
        pack_rows(result, hidden, schedule, tile)
