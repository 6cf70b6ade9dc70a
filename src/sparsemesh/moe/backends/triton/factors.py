"""Laying out LoRA's factors for the GEMMs. PEFT keeps them in float32, and B with the experts innermost."""

import triton
import triton.language as tl
from torch import Tensor

from sparsemesh.core.fma import with_fma

_TILE = 4096


@triton.jit
def _offsets(strides, experts, ranks, columns):
    return experts.to(tl.int64) * strides[0] + ranks.to(tl.int64) * strides[1] + columns.to(tl.int64) * strides[2]


@with_fma
@triton.jit
def _copy_factor_kernel(
    source, target, FROM: tl.constexpr, TO: tl.constexpr, SHAPE: tl.constexpr, RANK: tl.constexpr, TILE: tl.constexpr
):
    """One program copies a tile into `target`, which has SHAPE. `source` has only RANK ranks, and reads zero beyond."""
    ACROSS: tl.constexpr = (SHAPE[0] + TILE[0] - 1) // TILE[0]
    experts = tl.program_id(0) % ACROSS * TILE[0] + tl.arange(0, TILE[0])[:, None, None]
    ranks = tl.program_id(1) * TILE[1] + tl.arange(0, TILE[1])[None, :, None]
    columns = tl.program_id(0) // ACROSS * TILE[2] + tl.arange(0, TILE[2])[None, None, :]
    inside = (experts < SHAPE[0]) & (columns < SHAPE[2])
    values = tl.load(source + _offsets(FROM, experts, ranks, columns), mask=inside & (ranks < RANK), other=0.0)
    tl.store(target + _offsets(TO, experts, ranks, columns), values.to(tl.float32), mask=inside & (ranks < SHAPE[1]))


def copy_factor(source: Tensor, target: Tensor) -> None:
    """Between two of `[E, r, C]`, with any strides and dtypes. `target` may have more ranks, which get zeros."""
    # A tile is long along the dimensions that are contiguous in either, so that both move whole sectors.
    contiguous = [1 in pair for pair in zip(source.stride(), target.stride(), strict=True)]
    experts, ranks = 32 if contiguous[0] else 1, 16 if contiguous[1] or not contiguous[0] else 1
    tile, (count, rank, width) = (experts, ranks, _TILE // experts // ranks), target.shape
    _copy_factor_kernel[-(-count // experts) * -(-width // tile[2]), -(-rank // ranks)](
        source, target, source.stride(), target.stride(), tuple(target.shape), source.shape[1], tile
    )


def packed(factor: Tensor, low: Tensor, *, rank_innermost: bool) -> Tensor:
    """`factor [E, r, C]` in the dtype and with the padded rank of `low`. It is contiguous, or its transpose is."""
    (count, _, width), rank = factor.shape, low.shape[1]
    shape, strides = (count, rank, width), (rank * width, 1, rank) if rank_innermost else (rank * width, width, 1)
    if (factor.dtype, factor.shape, factor.stride(), factor.data_ptr() % 16) == (low.dtype, shape, strides, 0):
        return factor
    out = low.new_empty_strided(shape, strides)
    copy_factor(factor, out)
    return out
