"""Laying out LoRA's factors for the GEMMs. PEFT keeps them in float32, and B with the experts innermost.

Here a factor is `[E, r, C]`, so B is seen transposed. One launch copies all four, to spare the host.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsemesh.core.fma import with_fma
from sparsemesh.moe.weights import ExpertMatrix, Experts

Triple = tuple[int, ...]


@dataclass(frozen=True, eq=False)  # A launch hashes it, and `_plan` gives the same one again.
class Copy:
    """The programs from `first` up to `end` copy a tile each. Past the source's `rank`, the target gets zeros."""

    first: int
    end: int
    shape: Triple
    rank: int
    source: Triple
    target: Triple
    tile: Triple


@triton.jit
def _copy_tile(source, target, COPY: tl.constexpr):
    if COPY is not None:  # noqa: SIM102 (this one is decided at compile time)
        if (tl.program_id(0) >= COPY.first) & (tl.program_id(0) < COPY.end):
            ALONG_E: tl.constexpr = (COPY.shape[0] + COPY.tile[0] - 1) // COPY.tile[0]
            ALONG_C: tl.constexpr = (COPY.shape[2] + COPY.tile[2] - 1) // COPY.tile[2]
            number = tl.program_id(0) - COPY.first
            experts = number % ALONG_E * COPY.tile[0] + tl.arange(0, COPY.tile[0])[:, None, None]
            ranks = number // (ALONG_E * ALONG_C) * COPY.tile[1] + tl.arange(0, COPY.tile[1])[None, :, None]
            columns = number // ALONG_E % ALONG_C * COPY.tile[2] + tl.arange(0, COPY.tile[2])[None, None, :]
            inside = (experts < COPY.shape[0]) & (columns < COPY.shape[2])
            e, r, c = experts.to(tl.int64), ranks.to(tl.int64), columns.to(tl.int64)
            sources = source + e * COPY.source[0] + r * COPY.source[1] + c * COPY.source[2]
            targets = target + e * COPY.target[0] + r * COPY.target[1] + c * COPY.target[2]
            values = tl.load(sources, mask=inside & (ranks < COPY.rank), other=0.0)
            tl.store(targets, values.to(tl.float32), mask=inside & (ranks < COPY.shape[1]))


@with_fma
@triton.jit
def _copy_factors_kernel(
    source_a, target_a, source_b, target_b, source_c, target_c, source_d, target_d,
    A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, D: tl.constexpr,
):  # fmt: skip
    _copy_tile(source_a, target_a, A)
    _copy_tile(source_b, target_b, B)
    _copy_tile(source_c, target_c, C)
    _copy_tile(source_d, target_d, D)


@lru_cache(maxsize=256)
def _plan(*layouts: tuple[Triple, int, Triple, Triple]) -> tuple[int, tuple[Copy | None, ...]]:
    copies: list[Copy] = []
    end = 0
    for shape, rank, source, target in layouts:
        # A tile is long along the dimensions that are contiguous in either, so that both move whole sectors.
        by_expert, by_rank, _ = (1 in pair for pair in zip(source, target, strict=True))
        experts, ranks = 32 if by_expert else 1, 16 if by_rank or not by_expert else 1
        tile, first = (experts, ranks, 4096 // experts // ranks), end
        end += -(-shape[0] // tile[0]) * -(-shape[1] // tile[1]) * -(-shape[2] // tile[2])
        copies.append(Copy(first, end, tuple(shape), rank, source, target, tile))
    return end, (*copies, *[None] * (4 - len(copies)))


def copy_factors(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Copy up to four sources to their targets, with any strides and dtypes."""
    if pairs:
        blocks, copies = _plan(*[(to.shape, source.shape[1], source.stride(), to.stride()) for source, to in pairs])
        _copy_factors_kernel.launch(blocks, [each for pair in (pairs * 4)[:4] for each in pair], (), copies)


def laid_out(
    experts: Experts[Tensor], dtype: torch.dtype, backward: bool, rank_innermost: tuple[bool, bool] = (True, True)
) -> Experts[Tensor]:
    """With the factors in `dtype`, dense, and of their padded rank.

    The factor that a pass meets first has its columns innermost. The other has, for each matrix, what its GEMM wants.
    """
    copies = []

    def factor(source: Tensor, rank: int, is_across: bool) -> Tensor:
        count, _, width = source.shape
        shape, strides = (count, rank, width), (rank * width, 1, rank) if is_across else (rank * width, width, 1)
        if source.dtype == dtype and (source.shape, source.stride(), source.data_ptr() % 16) == (shape, strides, 0):
            return source
        copies.append((source, target := source.new_empty_strided(shape, strides, dtype=dtype)))
        return target

    def matrix(given: ExpertMatrix[Any], is_across: bool) -> ExpertMatrix[Tensor]:
        if given.a is None or given.b is None:
            return given
        rank = given.padded_rank
        a, b = factor(given.a, rank, is_across and backward), factor(given.b.mT, rank, is_across and not backward)
        return ExpertMatrix(given.values, given.second, given.bias, a, b.mT, given.scales, given.second_scales)

    gate_up, down = map(matrix, (experts.gate_up, experts.down), rank_innermost)
    copy_factors(copies)
    return experts._replace(gate_up=gate_up, down=down)
