"""`select_keys` within each document. As an operator, its loop over the documents is hidden from `torch.compile`."""

from typing import Any

import torch
from torch import Tensor

from sparsemesh.core.operators import define_operator
from sparsemesh.hf.sparse.documents import segments_in
from sparsemesh.hf.sparse.fp8_index import is_packed, select_from_packed
from sparsemesh.sparse.api import select_keys


def _new_chosen(select_k: int, pool: int, tail: bool, scale: float, q: Tensor, *_: Any) -> Tensor:
    return q.new_empty(*q.shape[:2], select_k * pool + (pool - 1) * tail, dtype=torch.int32)


def _select(
    select_k: int, pool: int, tail: bool, scale: float,
    q: Tensor, keys: Tensor, weights: Tensor, rows: Tensor, origins: Tensor, segments: Tensor,
) -> Tensor:  # fmt: skip
    """The rows that each query attends to. A document with no more than `select_k` pools needs no scores."""
    chosen, visible = _new_chosen(select_k, pool, tail, scale, q), (rows - origins + 1)[:, :, None]
    slots = torch.arange(chosen.shape[2], dtype=torch.int32, device=q.device)
    chosen.copy_(slots).masked_fill_(slots >= (visible if tail else visible - visible % pool), -1)
    choose: Any = select_from_packed if is_packed(keys) else select_keys
    for sequence, first, size, origin, position in segments_in(segments):
        if (pools := (position + size) // pool) > select_k:
            queries = slice(sequence, sequence + 1), slice(first, first + size)
            own_keys = keys[queries[0], origin // pool : origin // pool + pools]
            chosen[queries] = choose(
                q[queries], own_keys, weights[queries], select_k, first_pos=position, pool=pool, scale=scale, tail=tail
            )
    absent = chosen < 0
    return chosen.add_(origins.int()[:, :, None]).masked_fill_(absent, -1)


select_within = define_operator(
    "select_within(int select_k, int pool, bool tail, float scale, Tensor q, Tensor keys, Tensor weights, Tensor rows,"
    " Tensor origins, Tensor segments) -> Tensor",
    _select,
    _new_chosen,
)
