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
from sparsemesh.core.operators import define_step
from sparsemesh.moe.parallel.collectives.backends import torch as plain
from sparsemesh.moe.parallel.terms import COLUMNS
from sparsemesh.moe.quantized.activations import is_packed


@cache
def _kernels() -> Any:
    """Triton is loaded at the first launch."""
    return import_module("sparsemesh.moe.parallel.collectives.backends.triton")


def _run(step: str, dtype: torch.dtype | None, first: Tensor, *arguments: Any) -> None:
    if kernels_run("ExpertParallel", device := first.device, dtype):
        with launching(device):
            getattr(_kernels(), step)(first, *arguments)
    else:
        getattr(plain, step)(first, *arguments)


def _count(indices: Tensor, ranks: int, experts: int, digest: int, is_fake: bool = False) -> Tensor:
    table = indices.new_empty(2, ranks, COLUMNS, dtype=torch.int32)
    if not is_fake:
        _run("count", None, indices, table, experts, digest)
    return table


def _word(payload: torch.dtype, experts: int) -> torch.dtype:
    """It holds a local expert, or a weight's bits."""
    return payload if experts < 2**15 else torch.promote_types(payload, torch.int32)


def _place(
    indices: Tensor, payload: Tensor, table: Tensor, experts: int, own: int, chunks: int | None, is_fake: bool = False
) -> list[Tensor]:
    (tokens, top_k), word = indices.shape, _word(payload.dtype, experts)
    places = table.new_empty(tokens, top_k)
    routing = table.new_empty(tokens * min(top_k, table.shape[1]), top_k * word.itemsize // 2)  # NCCL has no int16.
    if tokens and not is_fake:
        _run("place", None, indices, payload, table, places, routing.view(word), experts, own, chunks)
    return [places, routing]


def _admit(
    routing: Tensor, table: Tensor, payload: torch.dtype, experts: int, own: int, chunks: int, is_fake: bool = False
) -> list[Tensor]:
    word, new = _word(payload, experts), table.new_empty
    capacity, top_k = routing.shape[0], routing.shape[1] * 2 // word.itemsize
    results = [new(capacity, top_k), new(capacity, top_k, dtype=payload)]
    if capacity and not is_fake:
        _run("admit", None, routing.view(word), table, *results, own, chunks)
    return results


def _dispatch(values: Tensor, places: Tensor, inbound: Tensor, outbound: Tensor, staying: int, zeros: Tensor) -> None:
    if values.numel():
        _run(
            "dispatch",
            (values if is_packed(inbound) else inbound).dtype,
            values,
            places,
            inbound,
            outbound,
            staying,
            zeros,
        )
    else:
        zeros.zero_()


def _return(row_of_slot: Tensor, first: int, end: int, *others: Any) -> None:
    if end > first:
        _run("send_back", others[-1].dtype, row_of_slot, first, end, *others)


def _collect(places: Tensor, first: int, end: int, returned: Tensor, *results: Tensor | None) -> None:
    if end > first:
        _run("collect", returned.dtype, places, first, end, returned, *results)


count_tokens = define_step(
    "count_tokens(Tensor indices, int ranks, int experts, int digest) -> Tensor", _count, partial(_count, is_fake=True)
)
"""From `indices [T, K]`, where a rank has so many `experts`: the table of `send_counts`, with its first half filled."""

place_tokens = define_step(
    "place_tokens(Tensor indices, Tensor payload, Tensor table, int experts, int own, int? chunks) -> Tensor[]",
    _place,
    partial(_place, is_fake=True),
)
"""The `places [T, K]`, and the routing to send, with room for the most that there can be.

A token's place is its outbound row for one of its ranks. It stands at the first choice that asks for that rank, and the
other choices have -1.

The routing has a row for each dispatched token, by rank: its K local experts, with E for "none", and then its payload.
This runs before the host has read the table, so it finds the number of chunks itself, as `count_chunks` does.
"""

admit_tokens = define_step(
    "admit_tokens(Tensor routing, Tensor table, ScalarType payload, int experts, int own, int chunks) -> Tensor[]",
    _admit,
    partial(_admit, is_fake=True),
)
"""From the routing that came, with any padding after it: the choices' groups and the payload, by exchange.

A group is `expert * chunks + chunk`, which is out of range for "none" and for the padding.
"""

dispatch_rows = define_step(
    "dispatch_rows(Tensor values, Tensor places, Tensor(a!) inbound, Tensor(b!) outbound, int staying,"
    " Tensor(c!) zeros) -> ()",
    _dispatch,
)
"""Copy each token's `values` to its places: in `inbound` for those that are `staying`, and else in `outbound`.

Buffers of packed rows get them rounded to FP8. It also fills `zeros`, which saves the pass a launch.
"""

return_rows = define_step(
    "return_rows(Tensor row_of_slot, int first, int end, Tensor? rows, Tensor? weights, Tensor? by_row, Tensor(a!) out)"
    " -> ()",
    _return,
)
"""Give a range of inbound tokens the first rows of `out`.

Each begins with the sum of its `rows`, times `weights` if they are given. It ends with its slots' values in `by_row`,
in that tensor's dtype, or zero for no expert. `returned_width` says how long it is.
"""

collect_rows = define_step(
    "collect_rows(Tensor places, int first, int end, Tensor returned, Tensor(a!)? out, Tensor(b!)? by_slot) -> ()",
    _collect,
)
"""For a range of tokens, sum the rows that came back: their beginnings into `out`, and their ends into `by_slot`."""
