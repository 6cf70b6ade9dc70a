"""Accumulating the results of blocks in float32, with as few passes over memory as will do.

Adding each result to a float32 sum as it comes would move ten bytes an element, a tenth of the time of a block of
4096 keys. So a few results wait, and one pass merges them. Rows that only the first reaches are not touched.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from sparsemesh.ring.operators import merge

MOST_PARTS = 5
"""That one pass reads."""
MOST_WAITING = 2**29
"""Bytes. Larger results come from larger blocks, beside which a pass is short."""


class _Part(NamedTuple):
    rows: range
    values: Tensor
    lse: Tensor | None = None


class Accumulator:
    """The sum of gradients over some rows each, or with `weighted`, the merge of outputs by their log-sum-exps.

    It owns the parts that it is given, and may write to the first.
    """

    def __init__(self, like: Tensor, *, width: int | None = None, weighted: bool = False) -> None:
        """The result is `[batch, rows, heads, width]`, and in all else as `like` is."""
        self._shape, self._dtype, self._device = (*like.shape[:3], width or like.shape[3]), like.dtype, like.device
        self._wide, self._weighted = torch.promote_types(like.dtype, torch.float32), weighted
        self._parts: list[_Part] = []

    def add(self, rows: range, values: Tensor, lse: Tensor | None = None) -> None:
        """`values` is `[batch, rows, heads, width]`, and `lse` is `[batch, heads, rows]`. Both are contiguous."""
        beneath = sum(part.rows.start < rows.stop and rows.start < part.rows.stop for part in self._parts)
        if beneath >= MOST_PARTS or sum(part.values.nbytes for part in self._parts[1:]) >= MOST_WAITING:
            self._parts = [self._merged(self._wide)]
        self._parts.append(_Part(rows, values, lse))

    def room_for(self, rows: range, dtype: torch.dtype | None = None) -> list[Tensor]:
        """Empty tensors for a part."""
        batch, _, heads, width = self._shape
        room = [torch.empty(batch, len(rows), heads, width, dtype=dtype or self._dtype, device=self._device)]
        return [*room, room[0].new_empty(batch, heads, len(rows), dtype=self._wide)] if self._weighted else room

    def finish(self) -> Tensor:
        """The result, rounded to its dtype. Rows that nothing reached are zero."""
        self._parts = [self._merged(self._dtype)]
        return self._parts[0].values

    @property
    def lse(self) -> Tensor:
        """Of a finished merge."""
        assert self._parts[0].lse is not None
        return self._parts[0].lse

    def _merged(self, dtype: torch.dtype) -> _Part:
        parts, count = self._parts, self._shape[1]
        if parts and len(parts[0].rows) == count and parts[0].values.dtype == dtype:
            whole = parts[0]
        else:
            whole = _Part(range(count), *self.room_for(range(count), dtype))
        edges = {0, count, *(part.rows.start for part in parts), *(part.rows.stop for part in parts)}
        for start, stop in pairwise(sorted(edges)):
            here = [part for part in parts if start in part.rows]
            if not here:
                whole.values[:, start:stop].zero_()
                if whole.lse is not None:
                    whole.lse[..., start:stop].fill_(-torch.inf)
            elif len(here) > 1 or here[0] is not whole:
                values, lses = [part.values for part in here], [part.lse for part in here if part.lse is not None]
                starts = [start - part.rows.start for part in here]
                merge(values, lses, starts, whole.values, whole.lse, start, stop - start)
        return whole
