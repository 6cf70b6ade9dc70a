"""A recurrence over a sharded sequence: each rank takes all the tokens of some heads, as in DeepSpeed-Ulysses."""

from collections.abc import Callable
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from sparsemesh.ring.exchange import Message, all_to_all, once_for
from sparsemesh.ring.partition import even_split
from sparsemesh.ring.plan import SequencePlan


def by_heads(recur: Callable[..., Tensor], plan: SequencePlan, *shards: Tensor, like: int) -> Tensor:
    """This rank's shard of `recur(heads, *tensors)`, run on each document alone. `heads` is the slice that it gets.

    Shards are `[batch, tokens, heads, ...]`. Some may have fewer heads, each of which serves consecutive ones of the
    others. The result has the shape and the dtype of the shard with the number `like`.
    """
    (batch, tokens, heads, *width), ranks, rank = shards[like].shape, len(plan.sizes), plan.local.rank
    # The heads are dealt out in units. One that is shared goes to each rank that needs it, once if that comes out even.
    fewest = min(each.shape[2] for each in shards)
    units = next((n for n in range(fewest, heads, fewest) if heads % n == 0 and n % ranks == 0), heads)
    held = even_split(units, ranks)
    shards = tuple(x.repeat_interleave(units // x.shape[2], 2) if x.shape[2] < units else x for x in shards)
    to_sequence, to_shards = once_for(plan, _orders, shards[0].device)
    sizes = [size for each in shards for size in (batch, *each.shape[2:])]

    def counts(x: Tensor) -> tuple[list[int], list[int]]:
        unit = batch * x.shape[2:].numel() // units
        return [tokens * count * unit for count in held], [size * held[rank] * unit for size in plan.sizes]

    def leaving(x: Tensor) -> Message:
        parts = x.transpose(0, 1).split([count * x.shape[2] // units for count in held], 2)
        return Message(torch.cat([part.flatten() for part in parts]), *counts(x))

    wholes = [
        flat.view(plan.length, batch, held[rank] * x.shape[2] // units, *x.shape[3:])
        .transpose(0, 1)
        .index_select(1, to_sequence)
        for x, flat in zip(shards, all_to_all("a recurrence's tokens", plan, sizes, *map(leaving, shards)), strict=True)
    ]
    out = wholes[like]  # With more ranks than heads it may be empty, and still leads backward to the exchanges.
    if held[rank]:
        first, last = (count * heads // units for count in list(accumulate(held, initial=0))[rank : rank + 2])
        lengths = [stop - start for start, stop in pairwise(plan.local.partition.bounds)]
        documents = zip(*(each.split(lengths, 1) for each in wholes), strict=True)
        out = torch.cat([recur(slice(first, last), *(x.contiguous() for x in each)) for each in documents], 1)
    del wholes

    coming, going = counts(shards[like])
    back = Message(out.to(shards[like].dtype).transpose(0, 1).index_select(0, to_shards).flatten(), going, coming)
    (flat,) = all_to_all("a recurrence's heads", plan, sizes, back)
    parts = zip(flat.split(coming), held, strict=True)
    return torch.cat([x.view(tokens, batch, n * heads // units, *width).transpose(0, 1) for x, n in parts], 2)


def _orders(plan: SequencePlan, device: torch.device) -> tuple[Tensor, Tensor]:
    """The rows to take for the sequence's order from that of the shards end to end, and for the reverse."""
    spans = (span for spans in plan.local.partition.spans for span in spans)
    to_shards = torch.cat([torch.arange(span.start, span.stop, device="cpu") for span in spans])
    return to_shards.argsort().to(device), to_shards.to(device)
