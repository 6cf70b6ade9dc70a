"""What the grouped GEMMs share: the list of tiles, the order they are taken in, and the main loop."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sparsemesh.core.devices import GPU
from sparsemesh.core.fma import with_fma
from sparsemesh.moe.backends.triton.activation import INTERPRETED
from sparsemesh.moe.backends.triton.operands import load_matrix, load_rows
from sparsemesh.moe.configs import Tile
from sparsemesh.moe.problem import WHOLE, Chunk, Routing

# Tiles run down a band of this many row blocks before moving one column on, so that a wave's operands fit in L2.
BAND = tl.constexpr(8)


class Schedule(NamedTuple):
    """The experts' rows cut into blocks. How many there are is known only on the device."""

    table: Tensor
    """int32: the number of blocks, then (expert, first row, end of the expert's rows) for each."""
    most_blocks: int


@with_fma
@triton.jit(do_not_specialize=["chunk"])
def _schedule_kernel(
    offsets, table, chunk, EXPERTS: tl.constexpr, CHUNKS: tl.constexpr, BLOCK_M: tl.constexpr, STEP: tl.constexpr
):
    """One program lists the blocks of one expert, after those of all earlier experts."""
    expert = tl.program_id(0)
    lanes = tl.arange(0, STEP)
    offsets += chunk
    first = 0
    for base in range(0, expert, STEP):
        earlier = base + lanes < expert
        starts = tl.load(offsets + (base + lanes) * CHUNKS, mask=earlier, other=0)
        ends = tl.load(offsets + (base + lanes) * CHUNKS + 1, mask=earlier, other=0)
        first += tl.sum(tl.cdiv(ends - starts, BLOCK_M))
    start, end = tl.load(offsets + expert * CHUNKS), tl.load(offsets + expert * CHUNKS + 1)
    blocks = tl.cdiv(end - start, BLOCK_M)
    for base in range(0, blocks, STEP):
        block = base + lanes
        entry = table + 1 + 3 * (first + block)
        tl.store(entry, expert, mask=block < blocks)
        tl.store(entry + 1, start + block * BLOCK_M, mask=block < blocks)
        tl.store(entry + 2, end, mask=block < blocks)
    if expert == EXPERTS - 1:
        tl.store(table, first + blocks)


def schedule_rows(routing: Routing, block_m: int, chunk: Chunk = WHOLE) -> Schedule:
    """Cut each expert's rows in the chunk into blocks of `block_m`."""
    offsets, rows = routing.offsets, routing.slot_of_row.shape[0]
    experts = (offsets.shape[0] - 1) // chunk.of
    most_blocks = (rows + min(experts, rows) * (block_m - 1)) // block_m
    table = offsets.new_empty(1 + 3 * most_blocks)
    _schedule_kernel.launch(experts, (offsets, table), (chunk.number,), (experts, chunk.of, block_m, 128))
    return Schedule(table, most_blocks)


def row_grid(schedule: Schedule, column_blocks: int, tile: Tile, gpu: GPU) -> tuple[int]:
    """Enough programs for any routing. Those that find no tile leave at once."""
    tiles = schedule.most_blocks * column_blocks
    return (min(tiles, gpu.sms * tile.occupancy) if tile.persistent else tiles,)


def launch_options(tile: Tile, state_limit: bool = False) -> dict[str, int]:
    """Triton's compile options for a tile. With no stated limit, ptxas may spill a little to fit one more block."""
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    return options | {"maxnreg": tile.registers} if tile.registers < 255 or state_limit else options


@triton.jit
def count_turns(tiles, TILE: tl.constexpr):
    """How many tiles this program takes: its own, and if it is persistent, every `num_programs`-th after that."""
    return tl.cdiv(tiles - tl.program_id(0), tl.num_programs(0)) if TILE.persistent else 1


@triton.jit
def place_tile(tile, row_blocks, column_blocks):
    """The (row block, column block) of the tile with this number."""
    top = tile // (BAND * column_blocks) * BAND
    height = tl.minimum(row_blocks - top, BAND)
    within = tile % (BAND * column_blocks)
    return top + within % height, within // height


@triton.jit
def read_block(table, row_block):
    """One entry of a schedule: (expert, first row, end of the expert's rows)."""
    entry = table + 1 + 3 * row_block
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)


@triton.jit
def take_tile(table, turn, row_blocks, COLUMN_BLOCKS: tl.constexpr):
    """This program's tile on this turn: (expert, first row, end of the expert's rows, column block)."""
    row_block, column_block = place_tile(tl.program_id(0) + turn * tl.num_programs(0), row_blocks, COLUMN_BLOCKS)
    expert, start, end = read_block(table, row_block)
    return expert, start, end, column_block


@triton.jit
def new_total(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """An empty accumulator."""
    return tl.zeros((ROWS, COLUMNS), tl.float32)


@triton.jit
def accumulate(total, left, right):
    """Add `left @ right` to a float32 total."""
    if left.dtype == tl.float32:
        # Summing each step apart keeps the error of a long sum level with cuBLAS's, which splits such sums.
        # As a plain addition, the compiler would fold it back into one chain.
        total = tl.fma(tl.dot(left, right, input_precision="ieee"), 1.0, total)
    else:
        total = tl.dot(left, right, total)
    return total


@triton.jit
def settled(total):
    """A use of the total, so that no MMA runs on into a loop's next turn.

    On Hopper, ptxas would there overwrite an operand that the MMA takes from registers.
    """
    return total if INTERPRETED else tl.inline_asm_elementwise("", "=f,0", [total], tl.float32, True, 1)


@triton.jit
def multiply(
    total, rows, span, matrix, expert, column, SHAPE: tl.constexpr, TRANSPOSED: tl.constexpr, TILE: tl.constexpr
):
    """Add the product of a span of rows with the columns from `column` on of an expert's SHAPE matrix."""
    for k in range(0, SHAPE[0], TILE.block_k):
        left = load_rows(rows, span, k, SHAPE[0], TILE.block_k)
        right = load_matrix(matrix, expert, (k, column), SHAPE, TILE.block_k, TILE.block_n, TRANSPOSED)
        total = accumulate(total, left, right)
    return total


@triton.jit
def slice_columns(tile, SLICES: tl.constexpr):
    """Cut a tile into a tuple of SLICES equal column ranges. No value leaves its thread."""
    if SLICES == 1:
        parts = (tile,)
    else:
        left, right = tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()
        parts = slice_columns(left, SLICES // 2) + slice_columns(right, SLICES // 2)
    return parts


@triton.jit
def add_bias(tile, bias, expert, column, WIDTH: tl.constexpr):
    """Add one expert's bias, from `column` on, to every row. `bias` is `[E, WIDTH]` with its strides, or None."""
    if bias is not None:
        columns = column + tl.arange(0, tile.shape[1])
        pointers = bias[0] + expert.to(tl.int64) * bias[1] + columns.to(tl.int64) * bias[2]
        # After a sum of one step, the compiler would make a plain addition that sum's first term, and not its last.
        tile = tl.fma(tile, 1.0, tl.load(pointers, mask=columns < WIDTH, other=0.0).to(tl.float32)[None, :])
    return tile


def bias_operand(bias: Tensor | None) -> tuple[Tensor, int, int] | None:
    """Prepare an `[E, C]` bias for `add_bias`."""
    return None if bias is None else (bias, bias.stride(0), bias.stride(1))
