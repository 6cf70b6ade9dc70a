"""LoRA's thin grouped GEMMs. Each reads a wide operand once, so memory bounds it.

"Shrink" and "expand" are Punica's words (Chen et al., 2023) for the two halves of an adapter.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsemesh.core.fma import with_fma
from sparsemesh.moe.backends.interface import Rows
from sparsemesh.moe.backends.triton.expand import accumulate_low
from sparsemesh.moe.backends.triton.factors import copy_factors
from sparsemesh.moe.backends.triton.gemm import new_total, settled
from sparsemesh.moe.backends.triton.packing import load_packed, packed_span
from sparsemesh.moe.problem import Chunk, Gathered, Routing
from sparsemesh.moe.quantized.activations import is_packed

ROWS = tl.constexpr(64)
LANES = tl.constexpr(128)
_SLAB_BYTES = 2**24
"""Of tokens, which L2 keeps while all experts read them."""
_MOST_SLABS = 16


def _dense(rows: Rows) -> tuple[Tensor, int]:
    """The contiguous tensor, and K if its rows are tokens that have to be gathered."""
    return (rows.tokens.contiguous(), rows.top_k) if isinstance(rows, Gathered) else (rows, 0)


def _rank_block(rank: int, dtype: torch.dtype) -> int:
    return 16 if rank <= 16 or dtype == torch.float32 else 32 if rank <= 32 else 64


@triton.jit
def _load(base, rows, live, columns, STRIDE: tl.constexpr, WIDTH: tl.constexpr):
    pointers = base + rows.to(tl.int64)[:, None] * STRIDE + columns[None, :]
    return tl.load(pointers, mask=live[:, None] & (columns < WIDTH)[None, :], other=0.0)


@triton.jit
def _load_wide(wide, rows, live, first, columns, WIDTH: tl.constexpr, DTYPE: tl.constexpr):
    """The `columns` from `first` on. Packed rows are decoded to DTYPE."""
    if wide.dtype.element_ty == tl.uint8:
        values = load_packed(packed_span(wide, rows, live, WIDTH), first, WIDTH, columns.shape[0], DTYPE)
    else:
        values = _load(wide, rows, live, columns, WIDTH, WIDTH)
    return values


@triton.jit
def _sources(rows, live, slot_of_row, TOP_K: tl.constexpr):
    """Where these rows lie in the wide operand."""
    if TOP_K > 0:
        rows = tl.load(slot_of_row + rows, mask=live, other=0) // TOP_K
    return rows


@triton.jit
def _find_block(offsets, number, slab, slabs, EXPERTS: tl.constexpr, CHUNKS: tl.constexpr):
    """The expert and the first row of a block of ROWS, or -1 past the last. A table of them would cost a launch.

    Each expert's blocks are cut into `slabs`, and `number` counts through this `slab` of all experts.
    """
    expert, start = -1, 0
    for base in range(0, EXPERTS, LANES):
        experts = base + tl.arange(0, LANES)
        starts = tl.load(offsets + experts * CHUNKS, mask=experts < EXPERTS, other=0)
        whole = tl.cdiv(tl.load(offsets + experts * CHUNKS + 1, mask=experts < EXPERTS, other=0) - starts, ROWS)
        before = whole * slab // slabs
        starts, blocks = starts + before * ROWS, whole * (slab + 1) // slabs - before
        within = number - (tl.cumsum(blocks, 0) - blocks)
        is_found = (within >= 0) & (within < blocks)
        expert = tl.maximum(expert, tl.max(tl.where(is_found, experts, -1)))
        start += tl.sum(tl.where(is_found, starts + within * ROWS, 0))
        number -= tl.sum(blocks)
    return expert, start


@with_fma
@triton.jit(do_not_specialize=["chunk", "slabs", "each"])
def _shrink_kernel(
    offsets, slot_of_row, wide, factor, low, chunk, slabs, each, scale, EXPERTS: tl.constexpr, CHUNKS: tl.constexpr,
    TOP_K: tl.constexpr, WIDTH: tl.constexpr, RANK: tl.constexpr, LOW_STRIDE: tl.constexpr, RANKS: tl.constexpr,
):  # fmt: skip
    """One program takes a block of an expert's rows, and RANKS columns of the result. A slab has `each` blocks."""
    PARTS: tl.constexpr = (RANK + RANKS - 1) // RANKS
    STEP: tl.constexpr = 32 if low.dtype.element_ty == tl.float32 else 64
    number = tl.program_id(0) // PARTS
    expert, start = _find_block(offsets + chunk, number % each, number // each, slabs, EXPERTS, CHUNKS)
    if expert < 0:
        return
    rows, ranks = start + tl.arange(0, ROWS), tl.program_id(0) % PARTS * RANKS + tl.arange(0, RANKS)
    live = rows < tl.load(offsets + chunk + expert * CHUNKS + 1)
    sources, total = _sources(rows, live, slot_of_row, TOP_K), new_total(ROWS, RANKS)
    for k in tl.range(0, WIDTH, STEP, num_stages=4):
        columns = k + tl.arange(0, STEP)
        left = _load_wide(wide, sources, live, k, columns, WIDTH, low.dtype.element_ty)
        right = _load(factor, expert * RANK + ranks, ranks < RANK, columns, WIDTH, WIDTH)
        total = accumulate_low(total, left, right.T, left.dtype != right.dtype)
        if wide.dtype.element_ty == tl.uint8:
            total = settled(total)
    places = low + rows.to(tl.int64)[:, None] * LOW_STRIDE + ranks[None, :]
    tl.store(places, total * scale, mask=live[:, None] & (ranks < RANK)[None, :])


def shrink(rows: Rows, factor: Tensor, scale: float, low: Tensor, routing: Routing, chunk: Chunk) -> None:
    """`Backend`'s step, for a factor that is `laid_out`."""
    (wide, top_k), (experts, rank, width), count = _dense(rows), factor.shape, low.shape[0]
    ranks = _rank_block(rank, low.dtype)
    most_blocks = (count + min(experts, count) * (ROWS.value - 1)) // ROWS.value
    # An expert's rows are in the order of their tokens. So the same part of every expert reads about the same tokens.
    slabs = min(-(-wide.nbytes // _SLAB_BYTES), _MOST_SLABS) if top_k else 1
    each = most_blocks if slabs == 1 else most_blocks // slabs + min(experts, count)
    _shrink_kernel.launch(
        slabs * each * -(-rank // ranks), (routing.offsets, routing.slot_of_row, wide, factor, low),
        (chunk.number, slabs, each, scale), (experts, chunk.of, top_k, width, rank, low.stride(0), ranks),
    )  # fmt: skip


@dataclass(frozen=True, eq=False)  # A launch hashes it, and `_plan` gives the same one again.
class Sum:
    """The programs from `first` up to `end` sum a tile each of one factor's gradient, over all of an expert's rows."""

    first: int
    end: int
    experts: int
    rank: int
    width: int
    strides: tuple[int, ...]
    low_stride: int
    top_k: int
    is_weighted: bool
    ranks: int
    columns: int


@triton.jit
def _sum_tile(offsets, slot_of_row, weights, low, wide, out, SUM: tl.constexpr):
    if SUM is not None:  # noqa: SIM102 (this one is decided at compile time)
        if (tl.program_id(0) >= SUM.first) & (tl.program_id(0) < SUM.end):
            PARTS: tl.constexpr = (SUM.rank + SUM.ranks - 1) // SUM.ranks
            BLOCKS: tl.constexpr = (SUM.width + SUM.columns - 1) // SUM.columns
            TF32: tl.constexpr = wide.dtype.element_ty == tl.float16
            DTYPE: tl.constexpr = low.dtype.element_ty
            STEP: tl.constexpr = 64 if tl.bfloat16 == DTYPE else 16
            number, part = (tl.program_id(0) - SUM.first) // PARTS, (tl.program_id(0) - SUM.first) % PARTS
            # Neighbouring programs take the same columns of gathered tokens, which so stay in L2, or else whole rows.
            if SUM.top_k > 0:
                expert, block = number % SUM.experts, number // SUM.experts
            else:
                expert, block = number // BLOCKS, number % BLOCKS
            ranks, columns = part * SUM.ranks + tl.arange(0, SUM.ranks), block * SUM.columns + tl.arange(0, SUM.columns)
            end, total = tl.load(offsets + expert + 1), new_total(SUM.columns, SUM.ranks)
            for start in tl.range(tl.load(offsets + expert), end, STEP, num_stages=2 if SUM.top_k > 0 else 3):
                rows = start + tl.arange(0, STEP)
                live = rows < end
                sources = _sources(rows, live, slot_of_row, SUM.top_k)
                left = _load_wide(wide, sources, live, block * SUM.columns, columns, SUM.width, DTYPE)
                right = _load(low, rows, live, ranks, SUM.low_stride, (SUM.rank + 15) // 16 * 16)
                if SUM.is_weighted:
                    weight = tl.load(weights + tl.load(slot_of_row + rows, mask=live, other=0), mask=live, other=0.0)
                    right = (right.to(tl.float32) * weight.to(tl.float32)[:, None]).to(
                        tl.float32 if TF32 else right.dtype
                    )
                total = accumulate_low(total, left.T, right, TF32)
                if wide.dtype.element_ty == tl.uint8:
                    total = settled(total)
            places = out + expert.to(tl.int64) * SUM.strides[0] + ranks.to(tl.int64)[None, :] * SUM.strides[1]
            inside = (columns < SUM.width)[:, None] & (ranks < SUM.rank)[None, :]
            tl.store(places + columns.to(tl.int64)[:, None] * SUM.strides[2], total, mask=inside)


@with_fma
@triton.jit
def _factor_gradients_kernel(
    offsets, slot_of_row, weights, low_a, wide_a, out_a, low_b, wide_b, out_b, low_c, wide_c, out_c,
    low_d, wide_d, out_d, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, D: tl.constexpr,
):  # fmt: skip
    _sum_tile(offsets, slot_of_row, weights, low_a, wide_a, out_a, A)
    _sum_tile(offsets, slot_of_row, weights, low_b, wide_b, out_b, B)
    _sum_tile(offsets, slot_of_row, weights, low_c, wide_c, out_c, C)
    _sum_tile(offsets, slot_of_row, weights, low_d, wide_d, out_d, D)


@lru_cache(maxsize=256)
def _plan(*layouts: tuple[Any, ...]) -> tuple[int, tuple[Sum | None, ...]]:
    sums: list[Sum] = []
    end = 0
    for dtype, (experts, rank, width), *rest in layouts:
        ranks, columns, first = _rank_block(rank, dtype), 64 if dtype == torch.float32 else 128, end
        end += experts * -(-rank // ranks) * -(-width // columns)
        sums.append(Sum(first, end, experts, rank, width, *rest, ranks=ranks, columns=columns))  # type: ignore[misc]
    return end, (*sums, *[None] * (4 - len(sums)))


def factor_gradients(routing: Routing, *steps: tuple[Tensor, Rows, Tensor | None, Tensor]) -> None:
    """Up to four of `Backend`'s `factor_gradient`, in one launch. Those that have weights have the same."""
    operands: list[Tensor] = []
    layouts, copies, weights = [], [], routing.offsets
    for low, rows, own_weights, out in steps:
        (wide, top_k), weights = _dense(rows), weights if own_weights is None else own_weights
        if 1 not in out.stride()[1:]:  # As in PEFT's B, where each value would go to a sector of its own.
            copies.append((sums := out.new_empty(*out.shape), out))
            out = sums
        operands += low, wide, out
        layouts.append(
            (
                low.dtype if is_packed(wide) else wide.dtype,
                out.shape,
                out.stride(),
                low.stride(0),
                top_k,
                own_weights is not None,
            )
        )
    blocks, plan = _plan(*layouts)
    _factor_gradients_kernel.launch(
        blocks, [routing.offsets, routing.slot_of_row, weights, *(operands * 4)[:12]], (), plan
    )
    copy_factors(copies)
