"""Joining the results of attention to parts of a list. The order is fixed, so the result repeats."""

from collections.abc import Iterator
from contextlib import contextmanager

import triton
import triton.language as tl
from torch import Tensor

from sparsemesh.core.fma import with_fma
from sparsemesh.sparse.configs import MOST_PARTS

_TILES = ((4, 512), (16, 512), (MOST_PARTS, 128))
"""Parts by columns. With whole rows, each thread sums its own columns."""


@with_fma
@triton.jit(do_not_specialize=["parts"])
def merge_kernel(
    part_outs, part_lses, out, lse, parts, VALUE_DIM: tl.constexpr, PARTS: tl.constexpr, COLUMNS: tl.constexpr
):
    """Merge some columns of one head of one query."""
    head, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    wanted = tl.arange(0, PARTS) < parts
    places = tl.arange(0, PARTS).to(tl.int64) * tl.num_programs(0) + head
    outs = tl.load(
        part_outs + places[:, None] * VALUE_DIM + columns, wanted[:, None] & (columns < VALUE_DIM), other=0.0
    )
    lses = tl.load(part_lses + places, wanted, other=-float("inf"))
    highest = tl.max(lses)
    shares = tl.exp(lses - tl.where(highest == -float("inf"), 0.0, highest))
    mass = tl.sum(shares)
    mass = tl.where(mass == 0, 1.0, mass)
    tl.store(out + head * VALUE_DIM + columns, tl.sum(outs * shares[:, None], 0) / mass, mask=columns < VALUE_DIM)
    tl.store(lse + head, highest + tl.log(mass), mask=tl.program_id(1) == 0)


@contextmanager
def in_parts(out: Tensor, lse: Tensor, parts: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield room for each part's output and log-sum-exp, and then merge them. One part gets the tensors themselves."""
    if parts == 1:
        yield out, lse
        return
    results = lse.new_empty(parts, *out.shape), lse.new_empty(parts, *lse.shape)
    yield results
    most, columns = next(tile for tile in _TILES if tile[0] >= parts)
    merge_kernel[lse.numel(), triton.cdiv(out.shape[3], columns)](
        *results, out, lse, parts, VALUE_DIM=out.shape[3], PARTS=most, COLUMNS=columns
    )
