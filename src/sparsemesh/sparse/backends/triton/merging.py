"""Merging the results of attention to the splits of a list. The order is fixed, so the result repeats."""

from collections.abc import Iterator
from contextlib import contextmanager

import triton
import triton.language as tl
from torch import Tensor

from sparsemesh.core.fma import with_fma
from sparsemesh.sparse.configs import MOST_SPLITS

_TILES = ((4, 512), (16, 512), (MOST_SPLITS, 128))
"""Splits by columns. With whole rows, each thread sums its own columns."""


@with_fma
@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    split_outs, split_lses, out, lse, splits, VALUE_DIM: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr
):
    """Merge some columns of one head of one query."""
    head, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    wanted = tl.arange(0, SPLITS) < splits
    places = tl.arange(0, SPLITS).to(tl.int64) * tl.num_programs(0) + head
    outs = tl.load(
        split_outs + places[:, None] * VALUE_DIM + columns, wanted[:, None] & (columns < VALUE_DIM), other=0.0
    )
    lses = tl.load(split_lses + places, wanted, other=-float("inf"))
    row_max = tl.max(lses)
    weights = tl.exp(lses - tl.where(row_max == -float("inf"), 0.0, row_max))
    row_sum = tl.sum(weights)
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    tl.store(out + head * VALUE_DIM + columns, tl.sum(outs * weights[:, None], 0) / row_sum, mask=columns < VALUE_DIM)
    tl.store(lse + head, row_max + tl.log(row_sum), mask=tl.program_id(1) == 0)


@contextmanager
def in_splits(out: Tensor, lse: Tensor, splits: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield room for each split's output and log-sum-exp, then merge them. One split gets the tensors themselves."""
    if splits == 1:
        yield out, lse
        return
    results = lse.new_empty(splits, *out.shape), lse.new_empty(splits, *lse.shape)
    yield results
    most, columns = next(tile for tile in _TILES if tile[0] >= splits)
    merge_kernel[lse.numel(), triton.cdiv(out.shape[3], columns)](
        *results, out, lse, splits, VALUE_DIM=out.shape[3], SPLITS=most, COLUMNS=columns
    )
