"""Which tokens go to which rank in which all-to-all. Working that out takes forward's one wait for the device.

A token is dispatched once to each rank that has any of its experts. A rank's dispatched tokens lie in **exchanges**:
first those to itself, which need no transfer, and then for each range of its tokens those to all others.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from sparsemesh.core.agreement import Terms
from sparsemesh.moe.parallel.chunks import count_chunks
from sparsemesh.moe.parallel.terms import Table, agree, upload

PIECES = 12
"""Dispatched tokens are counted in this many ranges, before the ranks know how many exchanges to make of them."""


class Exchange(NamedTuple):
    """One all-to-all: its rows of the outbound and of the inbound buffer, and how many of them each rank has."""

    outbound: slice
    inbound: slice
    to_each: list[int]
    from_each: list[int]
    tokens: slice
    """This rank's tokens whose results are all here once it is back."""


class Schedule(NamedTuple):
    """The host's part of a dispatch plan."""

    exchanges: list[Exchange]
    whole: Exchange
    """All dispatched tokens in order of rank, this rank's own among them. That is how the routing travels."""
    chunks: int
    rows: int
    """The slots that this rank's experts get."""
    usual_rows: int
    """Those that the average rank's get."""

    def by_chunk(self) -> Iterator[tuple[int, list[Exchange]]]:
        """Each exchange is a chunk, unless there is only one."""
        return enumerate([self.exchanges] if self.chunks == 1 else [[exchange] for exchange in self.exchanges])


class Permutation(NamedTuple):
    """The device's part. Each is int32, with -1 for "none"."""

    token_of_dispatched: Tensor
    """`[outbound]`, in order of exchange."""
    dispatched_of_token: Tensor
    """`[T, K]`: where a token lies among those for each of its ranks, at the first choice that asks for it."""
    ranked_dispatched_of_slot: Tensor
    """`[T, K]`: the dispatched token of each choice, in order of rank."""
    arrival_of_ranked: Tensor
    """`[inbound]`: where each token that comes in order of rank lies in order of exchange."""


class DispatchPlan(NamedTuple):
    """Both parts, and the routing of the tokens that this rank receives."""

    schedule: Schedule
    permutation: Permutation
    groups: Tensor
    """int32 `[inbound, K]`: `expert * chunks + chunk` for the choices of local experts, and more for the others."""
    weights: Tensor
    """`[inbound, K]`."""


def transfer(
    inbound: Tensor, outbound: Tensor, exchange: Exchange, group: dist.ProcessGroup, back: bool = False
) -> Any:
    """Start an exchange on its way out, or on its way `back`. The tensors are its rows only."""
    if back:
        return dist.all_to_all_single(outbound, inbound, exchange.to_each, exchange.from_each, group, async_op=True)
    return dist.all_to_all_single(inbound, outbound, exchange.from_each, exchange.to_each, group, async_op=True)


def meet(group: dist.ProcessGroup, device: torch.device, terms: Terms) -> None:
    """`agree` with no counts, where other ranks may be in `plan`. Their all-to-all must be of the same size."""
    agree(group, device, terms, [torch.zeros(group.size(), PIECES + 2, dtype=torch.int64, device=device)])


def _in_exchanges(by_piece: Table, cuts: list[int], rank: int) -> Table:
    """From the dispatched tokens of each rank and piece to those of each exchange and rank."""
    own = [sum(row[:PIECES]) * (other == rank) for other, row in enumerate(by_piece)]
    others = ([sum(row[a:b]) * (other != rank) for other, row in enumerate(by_piece)] for a, b in pairwise(cuts))
    return [own, *others]


def _transposed(counts: Table) -> Table:
    return [list(column) for column in zip(*counts, strict=True)]


def _reorderings(tables: Sequence[Table], device: torch.device) -> Sequence[Tensor]:
    """Each table has the lengths of runs of items. For each item, its place if the runs lay column by column."""
    lengths, shifts, start = list(chain.from_iterable(chain.from_iterable(tables))), [], 0
    for counts in tables:
        targets = list(accumulate(chain.from_iterable(_transposed(counts)), initial=0))
        for number, row in enumerate(counts):
            for column, length in enumerate(row):
                shifts.append(targets[column * len(counts) + number] - start)
                start += length
    runs = upload(shifts + lengths, device).view(2, -1)
    places = runs[0].int().repeat_interleave(runs[1], output_size=start)
    places += torch.arange(start, dtype=torch.int32, device=device)
    return places.split([sum(map(sum, counts)) for counts in tables])  # type: ignore[no-any-return]


def _exchanges(sent: Table, received: Table, token_ends: list[int]) -> list[Exchange]:
    def slices(ends: list[int]) -> list[slice]:
        return [slice(*pair) for pair in pairwise([0, *ends])]

    outbound, inbound = (slices(list(accumulate(map(sum, counts)))) for counts in (sent, received))
    return list(map(Exchange, outbound, inbound, sent, received, slices(token_ends)))


def _agree_on_schedule(
    slots: Tensor,
    tokens: int,
    top_k: int,
    local_experts: int,
    chunks: int | None,
    group: dist.ProcessGroup,
    terms: Terms,
) -> Schedule:
    """`slots [P, PIECES * piece]` has how many of each token's choices each rank holds."""
    ranks, piece = group.size(), slots.shape[1] // PIECES
    notes = [(slots > 0).view(ranks, PIECES, piece).sum(2), slots.sum(1, keepdim=True)]
    sent, received = agree(group, slots.device, terms, [*notes, notes[1].new_full((ranks, 1), tokens * top_k)])
    rows, everyones_slots = (sum(row[column] for row in received) for column in (PIECES, PIECES + 1))
    chunks = count_chunks(everyones_slots // ranks, local_experts, ranks, chunks)
    cuts = [] if ranks == 1 else [PIECES * cut // max(chunks - 1, 1) for cut in range(max(chunks, 2))]
    sent, received = (_in_exchanges(each, cuts, group.rank()) for each in (sent, received))
    exchanges = _exchanges(sent, received, [min(cut * piece, tokens) for cut in cuts] or [tokens])
    (whole,) = _exchanges([list(map(sum, _transposed(sent)))], [list(map(sum, _transposed(received)))], [tokens])
    return Schedule(exchanges, whole, chunks, rows, everyones_slots // ranks)


def plan(
    indices: Tensor, weights: Tensor, local_experts: int, chunks: int | None, group: dist.ProcessGroup, terms: Terms
) -> DispatchPlan:
    """From one rank's `indices [T, K]` and `weights [T, K]`, where each rank has so many `local_experts`."""
    (tokens, top_k), ranks, device = indices.shape, group.size(), indices.device
    is_routed = (indices >= 0) & (indices < local_experts * ranks)
    owners = torch.where(is_routed, indices // local_experts, ranks).long().T
    slots = torch.zeros(ranks + 1, PIECES * max(-(-tokens // PIECES), 1), dtype=torch.int16, device=device)
    slots.scatter_add_(0, owners, slots.new_ones(top_k, tokens))
    # Dispatched tokens count from 1 here, so that row 0 of each table takes the choices of no expert.
    ranked = (slots > 0).view(-1).cumsum(0, dtype=torch.int32).view_as(slots).gather(0, owners).T * is_routed
    ranked = ranked.long().contiguous()
    is_repeat = (ranked[:, :, None] == ranked[:, None, :]).tril(-1).any(2)
    choices = (indices % local_experts).to(torch.uint8 if local_experts < 256 else torch.int32)

    # After this wait the device is idle until the host queues more, so all that needs no counts comes before it.
    schedule = _agree_on_schedule(slots[:ranks], tokens, top_k, local_experts, chunks, group, terms)
    whole, dispatched = schedule.whole, schedule.whole.outbound.stop
    routing = choices.new_full((1 + dispatched, top_k), local_experts), weights.new_zeros(1 + dispatched, top_k)
    arrivals, works = [each.new_empty(whole.inbound.stop, top_k) for each in routing], []
    for arrival, by_dispatched, by_token in zip(arrivals, routing, (choices, weights), strict=True):
        works.append(transfer(arrival, by_dispatched.scatter_(0, ranked, by_token)[1:], whole, group))

    sent, received = (
        [exchange.to_each for exchange in schedule.exchanges],
        [exchange.from_each for exchange in schedule.exchanges],
    )
    exchanged, ranked_of_arrival, arrival_of_ranked = _reorderings(
        [_transposed(sent), received, _transposed(received)], device
    )
    dispatched_of_slot = pad(exchanged, (1, 0), value=-1)[ranked]
    numbers = torch.arange(tokens, dtype=torch.int32, device=device)
    token_of_dispatched = numbers.new_empty(1 + dispatched)
    token_of_dispatched.scatter_(
        0, dispatched_of_slot.flatten().long() + 1, numbers[:, None].expand(-1, top_k).flatten()
    )
    permutation = Permutation(
        token_of_dispatched[1:], dispatched_of_slot.masked_fill(is_repeat, -1), ranked.int() - 1, arrival_of_ranked
    )

    for work in works:
        work.wait()
    choices, weights = (each.index_select(0, ranked_of_arrival) for each in arrivals)
    groups = choices.int() * schedule.chunks
    for chunk, (exchange, *_) in list(schedule.by_chunk())[1:]:
        groups[exchange.inbound].add_(chunk)
    return DispatchPlan(schedule, permutation, groups, weights)
