"""Reading and writing tiles of sorted rows and of expert matrices.

An operand reaches a kernel as a TMA descriptor where the GPU and the alignment allow it, and as a pointer with
strides otherwise. The device functions here take either, so no kernel has to know which it got.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices
from triton.tools.tensor_descriptor import TensorDescriptor

from sparsemesh.core.devices import GPU
from sparsemesh.moe.problem import Gathered
from sparsemesh.moe.weights import is_transposed


class RowPointers(NamedTuple):
    """Sorted rows as a kernel gets them without TMA."""

    base: Tensor
    stride: int
    aligned: tl.constexpr
    slot_of_row: Tensor | tl.constexpr = tl.constexpr(0)
    top_k: tl.constexpr = tl.constexpr(0)
    """Both are zero if the rows already lie in expert order: Triton cannot pass None inside a tuple."""


class MatrixPointers(NamedTuple):
    """The experts' matrices as a kernel gets them without TMA."""

    base: Tensor
    expert_stride: int
    row_stride: int
    column_stride: int


def uses_tma(gpu: GPU) -> bool:
    """Whether tiles are copied by the tensor memory accelerator, which sm_90 and later have.

    Triton 3.6 addresses each such load to a cluster. On sm_12x, ptxas turns that into a system call with a stack.
    """
    return gpu.arch >= 90 and not (gpu.arch // 10 == 12 and triton.__version__.startswith("3.6."))


def is_aligned(tensor: Tensor) -> bool:
    """Whether every row is contiguous, and both starts and ends on a 16-byte boundary."""
    *outer, inner = tensor.stride()
    size = tensor.element_size()
    aligned = all(n > 0 and n * size % 16 == 0 for n in (*outer, tensor.shape[-1]))
    return inner == 1 and aligned and tensor.data_ptr() % 16 == 0


def row_pointers(rows: Tensor | Gathered | None) -> RowPointers | None:
    """Prepare `[R, C]` sorted rows, each contiguous, for `load_rows` and `store_block` without TMA."""
    if rows is None:
        return None
    base, *gather = (rows,) if isinstance(rows, Tensor) else (rows.tokens, rows.slot_of_row, tl.constexpr(rows.top_k))
    return RowPointers(base, base.stride(0), tl.constexpr(is_aligned(base)), *gather)


def row_operand(
    rows: Tensor | Gathered | None, block: tuple[int, int], gpu: GPU
) -> TensorDescriptor | RowPointers | None:
    """The same for tiles of `block`, with TMA where possible. A ragged descriptor stops at the end of an expert."""
    if isinstance(rows, Tensor) and uses_tma(gpu) and is_aligned(rows):
        return create_ragged_descriptor(rows, block)
    return row_pointers(rows)


def matrix_operand(
    matrices: Tensor | None, block: tuple[int, int], gpu: GPU
) -> TensorDescriptor | MatrixPointers | None:
    """Prepare `[E, rows, columns]` with any strides for `load_matrix` and `store_matrix` in tiles of `block`."""
    if matrices is None:
        return None
    if is_transposed(matrices):
        matrices, block = matrices.mT, (block[1], block[0])
    if uses_tma(gpu) and is_aligned(matrices):
        return TensorDescriptor.from_tensor(matrices, [1, *block])
    return MatrixPointers(matrices, *matrices.stride())


def stacked_operand(matrices: Tensor, block: tuple[int, int], gpu: GPU) -> TensorDescriptor | None:
    """Prepare `[E, 2I, H]` for `load_stacked`, with `block` as (rows of each half, columns). None if TMA cannot."""
    if uses_tma(gpu) and is_aligned(matrices):
        return TensorDescriptor.from_tensor(matrices.unflatten(1, (2, -1)), [1, 2, *block])
    return None


@triton.jit
def load_stacked(operand, expert, row, column):
    """Read the same tile of the upper and the lower half of one expert's matrix, the first above the second."""
    tile = operand.load([expert, 0, row, column])
    return tile.reshape(2 * tile.shape[2], tile.shape[3])


@triton.jit
def find_rows(operand, start, end, ROWS: tl.constexpr):
    """Resolve ROWS sorted rows from `start` on, of which those before `end` exist, into a span for `load_rows`."""
    if isinstance(operand, tl.tensor_descriptor):
        span = to_ragged_indices(start, end - start, 0)
    else:
        rows = start + tl.arange(0, ROWS)
        live = rows < end
        if operand.top_k > 0:
            rows = tl.load(operand.slot_of_row + rows, mask=live, other=0) // operand.top_k
        span = operand.base + rows.to(tl.int64) * operand.stride, live
    return span


@triton.jit
def _row_pointers(operand, span, column, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    # The compiler forgets both hints where it fuses a persistent loop, and then no longer pipelines the load.
    columns = tl.multiple_of(column + tl.arange(0, COLUMNS), COLUMNS)
    pointers = span[0][:, None] + columns[None, :]
    if operand.aligned:
        pointers = tl.multiple_of(pointers, (1, 16))
    return pointers, span[1][:, None] & (columns < WIDTH)[None, :]


@triton.jit
def load_rows(operand, span, column, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    """Read COLUMNS columns of a span, from a multiple of that on. Past its end or past WIDTH, read zeros."""
    if isinstance(operand, tl.tensor_descriptor):
        tile = operand.load([span[0], span[1], span[2], column])
        tile = tile.reshape(tile.shape[2], COLUMNS)
    else:
        pointers, live = _row_pointers(operand, span, column, WIDTH, COLUMNS)
        tile = tl.load(pointers, mask=live, other=0.0)
    return tile


@triton.jit
def store_block(operand, start, end, column, WIDTH: tl.constexpr, tile):
    """Round a tile and write it to the sorted rows from `start` on, short of `end` and of WIDTH. None takes nothing."""
    if operand is not None:
        span = find_rows(operand, start, end, tile.shape[0])
        if isinstance(operand, tl.tensor_descriptor):
            block = tile.to(operand.dtype).reshape(1, 1, tile.shape[0], tile.shape[1])
            operand.store([span[0], span[1], span[2], column], block)
        else:
            pointers, live = _row_pointers(operand, span, column, WIDTH, tile.shape[1])
            tl.store(pointers, tile, mask=live)


@triton.jit
def _matrix_pointers(operand, expert, corner, SHAPE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows = corner[0] + tl.arange(0, ROWS)[:, None]
    columns = corner[1] + tl.arange(0, COLUMNS)[None, :]
    matrix = operand.base + expert.to(tl.int64) * operand.expert_stride
    pointers = matrix + rows.to(tl.int64) * operand.row_stride + columns.to(tl.int64) * operand.column_stride
    return pointers, (rows < SHAPE[0]) & (columns < SHAPE[1])


@triton.jit
def _load_as_it_lies(operand, expert, corner, SHAPE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    if isinstance(operand, tl.tensor_descriptor):
        tile = operand.load([expert, corner[0], corner[1]]).reshape(ROWS, COLUMNS)
    else:
        pointers, live = _matrix_pointers(operand, expert, corner, SHAPE, ROWS, COLUMNS)
        tile = tl.load(pointers, mask=live, other=0.0)
    return tile


@triton.jit
def load_matrix(
    operand, expert, corner, SHAPE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TRANSPOSED: tl.constexpr
):
    """Read the ROWS x COLUMNS tile at `corner` of one expert's matrix. Whatever lies past SHAPE reads as zero."""
    if TRANSPOSED:
        tile = _load_as_it_lies(operand, expert, (corner[1], corner[0]), (SHAPE[1], SHAPE[0]), COLUMNS, ROWS).T
    else:
        tile = _load_as_it_lies(operand, expert, corner, SHAPE, ROWS, COLUMNS)
    return tile


@triton.jit
def store_matrix(operand, expert, corner, SHAPE: tl.constexpr, tile):
    """Round a tile to the operand's dtype and write it at `corner` of one expert's matrix, which is not transposed."""
    if isinstance(operand, tl.tensor_descriptor):
        operand.store([expert, corner[0], corner[1]], tile.to(operand.dtype).reshape(1, tile.shape[0], tile.shape[1]))
    else:
        pointers, live = _matrix_pointers(operand, expert, corner, SHAPE, tile.shape[0], tile.shape[1])
        tl.store(pointers, tile, mask=live)
