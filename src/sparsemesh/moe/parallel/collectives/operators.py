"""The steps around the all-to-alls, as torch operators, so that the simulator can follow and cost them.

Dispatched tokens have two orders. **By rank** is how the routing travels, in one all-to-all. **By exchange** is how
the rows do: first a rank's own, and then for each range of pieces, those of all other ranks.

The plan's steps take and give integers only, which is what the simulator keeps the values of. So the routing
weights go through them as a `payload` of bits. All tensors are contiguous.
"""

from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from sparsemesh.core.backends import kernels_run, launching
from sparsemesh.core.operators import define_operator
from sparsemesh.moe.backends.torch import combine as plain_combine
from sparsemesh.moe.parallel.collectives.backends import torch as plain
from sparsemesh.moe.parallel.terms import COLUMNS


@cache
def _kernels() -> Any:
    """Triton is loaded at the first launch."""
    return import_module("sparsemesh.moe.parallel.collectives.backends.triton.steps")


def _run(step: str, dtype: torch.dtype | None, first: Tensor, *arguments: Any) -> None:
    if kernels_run("ExpertParallel", device := first.device, dtype):
        with launching(device):
            getattr(_kernels(), step)(first, *arguments)
    else:
        getattr(plain, step)(first, *arguments)


def _count(indices: Tensor, ranks: int, experts: int, digest: int, is_fake: bool = False) -> Tensor:
    table = indices.new_empty(2, ranks, COLUMNS, dtype=torch.int32)
    if not is_fake:
        _run("count", None, indices, table[0], experts, digest)
    return table


def _word(payload: torch.dtype, experts: int) -> torch.dtype:
    """It holds a local expert, or a weight's bits."""
    return payload if experts < 2**15 else torch.promote_types(payload, torch.int32)


def _place(
    indices: Tensor, payload: Tensor, table: Tensor, experts: int, own: int, chunks: int | None, is_fake: bool = False
) -> list[Tensor]:
    (tokens, top_k), word = indices.shape, _word(payload.dtype, experts)
    places, sent_slots = table.new_empty(tokens, top_k), table.new_empty(tokens, top_k)
    routing = table.new_empty(tokens * min(top_k, table.shape[1]), top_k * word.itemsize // 2)  # NCCL has no int16.
    if tokens and not is_fake:
        _run("place", None, indices, payload, table, places, sent_slots, routing.view(word), experts, own, chunks)
    return [places, sent_slots, routing]


def _admit(
    routing: Tensor, table: Tensor, payload: torch.dtype, experts: int, own: int, chunks: int, is_fake: bool = False
) -> list[Tensor]:
    word, new = _word(payload, experts), table.new_empty
    capacity, top_k = routing.shape[0], routing.shape[1] * 2 // word.itemsize
    results = [new(capacity, top_k), new(capacity, top_k, dtype=payload), new(capacity)]
    if capacity and not is_fake:
        _run("admit", None, routing.view(word), table, *results, own, chunks)
    return results


def _dispatch(values: Tensor, places: Tensor, staying: Tensor, leaving: Tensor) -> None:
    if values.numel():
        _run("dispatch", staying.dtype, values, places, staying, leaving)


def _pick(values: Tensor, sources: Tensor, order: Tensor | None, out: Tensor) -> None:
    if values.numel() and out.numel():
        _run("pick", out.dtype, values, sources, order, out)
    else:
        out.zero_()


def _combine(rows: Tensor, row_of_slot: Tensor, weights: Tensor | None, out: Tensor) -> None:
    if rows.numel() == 0 or row_of_slot.numel() == 0:
        out.zero_()
    elif kernels_run("ExpertParallel", device := rows.device, rows.dtype):
        from sparsemesh.moe.backends.triton.permute import combine

        with launching(device):
            combine(rows, row_of_slot, weights, out)
    else:
        plain_combine(rows, row_of_slot, weights, out)


count_tokens = define_operator(
    "count_tokens(Tensor indices, int ranks, int experts, int digest) -> Tensor", _count, partial(_count, is_fake=True)
)
"""From `indices [T, K]`, where a rank has so many `experts`: the table of `send_counts`, with its first half filled."""

place_tokens = define_operator(
    "place_tokens(Tensor indices, Tensor payload, Tensor table, int experts, int own, int? chunks) -> Tensor[]",
    _place,
    partial(_place, is_fake=True),
)
"""`Permutation`'s `places` and `sent_slots`, and the routing to send, with room for the most that there can be.

That has a row for each dispatched token, by rank: its K local experts, with E for "none", and then its payload.
It runs before the host has read the table, so it finds the number of chunks itself, as `count_chunks` does.
"""

admit_tokens = define_operator(
    "admit_tokens(Tensor routing, Tensor table, ScalarType payload, int experts, int own, int chunks) -> Tensor[]",
    _admit,
    partial(_admit, is_fake=True),
)
"""From the routing that came, with any padding after it: the choices' groups, the payload, and `Permutation.ranked`.

All are by exchange. A group is `expert * chunks + chunk`, which is out of range for "none" and for the padding.
"""

dispatch_rows = define_operator(
    "dispatch_rows(Tensor values, Tensor places, Tensor(a!) staying, Tensor(b!) leaving) -> ()", _dispatch
)
"""Copy each token's `values` to its places, which count through `staying` and on through `leaving`, in their dtype."""

pick_slots = define_operator("pick_slots(Tensor values, Tensor sources, Tensor? order, Tensor(a!) out) -> ()", _pick)
"""Fill `out [T, K]` with the flat `values` at `sources`, or zero for -1. Row t goes to `order[t]` if that is given."""

combine_rows = define_operator(
    "combine_rows(Tensor rows, Tensor row_of_slot, Tensor? weights, Tensor(a!) out) -> ()", _combine
)
"""Fill `out [T, H]` with the sum of each token's `rows`, times `weights [T, K]` if they are given."""
