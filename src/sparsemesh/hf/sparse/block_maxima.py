"""MiniMax-M3's selection: for each head, the blocks with the highest single score."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsemesh.core.backends import without_autocast
from sparsemesh.core.graphs import prepare_cublas
from sparsemesh.core.operators import define_operator
from sparsemesh.hf.sparse.stretches import PLACES, stretches
from sparsemesh.selection.api import select_topk


def _new_blocks(count: int, size: int, local: int, q: Tensor, *_: Any) -> Tensor:
    return q.new_empty(*q.shape[:3], count, dtype=torch.int32)


def _select(
    count: int, size: int, local: int, q: Tensor, keys: Tensor, rows: Tensor, starts: Tensor, segments: Tensor | None
) -> Tensor:
    """`count` blocks of `size`, of which the `local` latest are forced. They count from a stretch's origin."""
    chosen = _new_blocks(count, size, local, q).copy_(torch.arange(count, device=q.device))
    prepare_cublas(q)
    for own, origin, end in stretches(q, keys.shape[1], segments, 4 * q.shape[2] + 3, count * size):
        seen = F.pad(keys[own[0], origin:end].float(), (0, 0, 0, (origin - end) % size))
        places, row = torch.arange(origin, origin + seen.shape[1], device=q.device), rows[own][..., None, None]
        with without_autocast(q.device):
            scores = (q[own].float().flatten(1, 2) @ seen.mT).unflatten(1, (-1, q.shape[2]))
        scores.masked_fill_((places < starts[own][..., None, None]) | (places > row), -torch.inf)
        best = scores.unflatten(3, (-1, size)).amax(4)
        is_forced = (places[::size] > row - local * size) & (best > -torch.inf)
        chosen[own] = select_topk(best.masked_fill_(is_forced, torch.finfo(best.dtype).max), count)
    return chosen


select_block_maxima = define_operator(
    f"select_block_maxima(int count, int size, int local, Tensor q, Tensor keys, {PLACES}) -> Tensor",
    _select,
    _new_blocks,
)
