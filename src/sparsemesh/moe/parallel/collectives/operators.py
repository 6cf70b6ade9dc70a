"""The steps around the all-to-alls, as torch operators, so that the simulator can follow and cost them.

Dispatched tokens have two orders. **By rank** is how the routing travels, in one all-to-all. **By exchange** is how
the rows do: first a rank's own, and then for each range of pieces, those of all other ranks.

The plan's steps take and give integers only, which is what the simulator keeps the values of. All tensors are
contiguous.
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


def _place(
    indices: Tensor, sent: Tensor, dispatched: int, experts: int, own: int, chunks: int, is_fake: bool = False
) -> list[Tensor]:
    new, (tokens, top_k) = indices.new_empty, indices.shape
    results = [new(tokens, top_k, dtype=torch.int32), new(tokens, top_k, dtype=torch.int32)]
    results.append(new(dispatched, top_k, dtype=torch.uint8 if experts < 256 else torch.int32))
    if tokens and not is_fake:
        _run("place", None, indices, sent, *results, experts, own, chunks)
    return results


def _admit(
    choices: Tensor, received: Tensor, capacity: int, own: int, chunks: int, is_fake: bool = False
) -> list[Tensor]:
    results = [received.new_empty(capacity, choices.shape[1]), received.new_empty(capacity)]
    if capacity and not is_fake:
        _run("admit", None, choices, received, *results, own, chunks)
    return results


def _dispatch(values: Tensor, places: Tensor, staying: Tensor, *others: Tensor | None) -> None:
    if values.numel():
        _run("dispatch", staying.dtype, values, places, staying, *others)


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
"""From `indices [T, K]`, where a rank has so many `experts`: `terms.compare`'s table, with the half to send filled."""

place_tokens = define_operator(
    "place_tokens(Tensor indices, Tensor sent, int dispatched, int experts, int own, int chunks) -> Tensor[]",
    _place,
    partial(_place, is_fake=True),
)
"""`Permutation`'s `places` and `sent_slots`, and by rank the `[dispatched, K]` local experts, with E for "none"."""

admit_tokens = define_operator(
    "admit_tokens(Tensor choices, Tensor received, int capacity, int own, int chunks) -> Tensor[]",
    _admit,
    partial(_admit, is_fake=True),
)
"""From the local experts that came by rank, two tensors by exchange, each padded to `capacity` tokens.

One has `expert * chunks + chunk` for each choice, which is out of range for "none". The other is `Permutation.ranked`.
"""

dispatch_rows = define_operator(
    "dispatch_rows(Tensor values, Tensor places, Tensor(a!) staying, Tensor(b!) leaving, Tensor? weights,"
    " Tensor sent_slots, Tensor(c!)? sent_weights) -> ()",
    _dispatch,
)
"""Copy each token's `values` to its places, which count through `staying` and on through `leaving`, in their dtype.

Any routing `weights` go to their `sent_slots`. The slots of other ranks' experts get no value.
"""

pick_slots = define_operator("pick_slots(Tensor values, Tensor sources, Tensor? order, Tensor(a!) out) -> ()", _pick)
"""Fill `out [T, K]` with the flat `values` at `sources`, or zero for -1. Row t goes to `order[t]` if that is given."""

combine_rows = define_operator(
    "combine_rows(Tensor rows, Tensor row_of_slot, Tensor? weights, Tensor(a!) out) -> ()", _combine
)
"""Fill `out [T, H]` with the sum of each token's `rows`, times `weights [T, K]` if they are given."""
