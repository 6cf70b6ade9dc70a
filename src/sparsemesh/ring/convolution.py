"""A short causal convolution over a sharded sequence. Only the halo travels: the few tokens before each span."""

from bisect import bisect_right
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sparsemesh.ring.exchange import Message, all_to_all, once_for
from sparsemesh.ring.partition import Partition
from sparsemesh.ring.plan import SequencePlan


class _Halo(NamedTuple):
    leaving: Tensor
    """The shard's rows that others need, rank after rank."""
    sent: list[int]
    received: list[int]
    spread: Tensor
    """The convolution's rows, from those of: the shard, what came, and a row of zeros."""
    own: Tensor
    """The shard's rows among those."""


def with_halo(convolve: Callable[[Tensor], Tensor], plan: SequencePlan, x: Tensor, reach: int) -> Tensor:
    """This rank's shard of `convolve`, which reads `reach` tokens back, run on each document alone.

    It takes and gives `[batch, tokens, channels]`, like x.
    """
    (batch, _, channels), halo = x.shape, once_for(plan, _plan_halo, reach, x.device)
    counts = ([rows * batch * channels for rows in each] for each in (halo.sent, halo.received))
    leaving = Message(x.transpose(0, 1).index_select(0, halo.leaving).flatten(), *counts)
    (arrived,) = all_to_all("a convolution's halo", plan, (batch, channels, reach), leaving)
    rows = x, arrived.view(sum(halo.received), batch, channels).transpose(0, 1), x.new_zeros(batch, 1, channels)
    return convolve(torch.cat(rows, 1).index_select(1, halo.spread)).index_select(1, halo.own)


def _needed(partition: Partition, rank: int, reach: int) -> list[int]:
    """The tokens of the same document that lie within reach before one of the rank's spans."""
    starts = (span.start for span in partition.spans[rank])
    firsts = {start: partition.bounds[bisect_right(partition.bounds, start) - 1] for start in starts}
    return sorted({token for start, first in firsts.items() for token in range(max(start - reach, first), start)})


def _plan_halo(plan: SequencePlan, reach: int, device: torch.device) -> _Halo:
    partition, me = plan.local.partition, plan.local.rank
    owners = sorted((span.start, rank) for rank, spans in enumerate(partition.spans) for span in spans)
    segments, ranks = partition.segments(partition.spans[me]), range(len(plan.sizes))

    def owner_of(token: int) -> int:
        return owners[bisect_right(owners, token, key=lambda each: each[0]) - 1][1]

    def row_of(token: int) -> int:
        return token + segments[bisect_right(segments, token, key=lambda each: each.tokens.start) - 1].offset

    leaving = [[row_of(token) for token in _needed(partition, rank, reach) if owner_of(token) == me] for rank in ranks]
    coming = sorted(_needed(partition, me, reach), key=owner_of)
    places, zeros = {token: plan.sizes[me] + at for at, token in enumerate(coming)}, plan.sizes[me] + len(coming)
    spread: list[int] = []
    own: list[int] = []
    for document, tokens, offset in segments:
        first = partition.bounds[document]
        spread += [zeros if token < first else places[token] for token in range(tokens.start - reach, tokens.start)]
        own += range(len(spread), len(spread) + len(tokens))
        spread += range(tokens.start + offset, tokens.stop + offset)

    def rows(numbers: list[int]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.int64, device=device)

    received = [sum(owner_of(token) == rank for token in coming) for rank in ranks]
    sent = [row for each in leaving for row in each]
    return _Halo(rows(sent), list(map(len, leaving)), received, rows(spread), rows(own))
