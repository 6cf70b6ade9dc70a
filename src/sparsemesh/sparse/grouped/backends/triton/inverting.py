"""From each query's list of keys to each tile of keys' list of queries, with no shape that depends on the lists."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsemesh.core.fma import with_fma
from sparsemesh.sparse.grouped.backends.triton.lists import bounds_of
from sparsemesh.sparse.grouped.problem import Grouped

_STEP = 512


class Inverse(NamedTuple):
    """All are int32, and begin `[batch, lists, tiles]`."""

    bits: Tensor
    """`[..., keys // 32, t_q]`: a bit for each key that a query sees."""
    members: Tensor
    """`[..., t_q]`: first come the queries that see any key of the tile, in ascending order."""
    counts: Tensor
    """How many they are."""


@with_fma
@triton.jit(do_not_specialize=["queries", "tokens", "n", "words"])
def mark_kernel(
    lists, bounds, bits, queries, tokens, n, words, LISTS: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr
):
    """Set the bits of one list. An OR gives the same in any order."""
    number = tl.program_id(0).to(tl.int64)
    row = number // LISTS
    origin, start, end = bounds_of(bounds, row, tokens)
    bits += (row // queries * LISTS + number % LISTS) * words * queries + row % queries
    SPANNED: tl.constexpr = (BLOCK + 30) // 32 + 1
    for first in range(0, n * SPANNED, STEP):
        slots = first + tl.arange(0, STEP)
        blocks = tl.load(lists + number * n + slots // SPANNED, slots // SPANNED < n, other=-1)
        begin = origin + blocks.to(tl.int64) * BLOCK
        low, high = tl.maximum(begin, start), tl.minimum(begin + BLOCK, end)
        word = low // 32 + slots % SPANNED
        low, high = tl.maximum(low - 32 * word, 0), tl.minimum(high - 32 * word, 32)
        one = tl.full((STEP,), 1, tl.int64)
        run = ((one << tl.maximum(high, 0)) - (one << low)).to(tl.int32)
        tl.atomic_or(bits + word * queries, run, (blocks >= 0) & (low < high), "relaxed")


@with_fma
@triton.jit(do_not_specialize=["queries"])
def members_kernel(bits, members, counts, queries, WORDS: tl.constexpr, STEP: tl.constexpr):
    """List the queries of one tile."""
    tile, count = tl.program_id(0).to(tl.int64), 0
    for first in range(0, queries, STEP):
        own, any_bits = first + tl.arange(0, STEP), tl.zeros((STEP,), tl.int32)
        for word in tl.static_range(WORDS):
            any_bits |= tl.load(bits + (tile * WORDS + word) * queries + own, own < queries, other=0)
        is_member = (any_bits != 0).to(tl.int32)
        tl.store(members + tile * queries + count + tl.cumsum(is_member, 0) - 1, own, any_bits != 0)
        count += tl.sum(is_member)
    tl.store(counts + tile, count)


def invert(call: Grouped, keys: int) -> Inverse:
    """For tiles of `keys` keys."""
    (batch, queries, lists, n), tokens = call.lists.shape, call.k.shape[1]
    tiles, words = (batch, lists, triton.cdiv(tokens, keys)), keys // 32
    bits = torch.zeros(*tiles, words, queries, dtype=torch.int32, device=call.lists.device)
    inverse = Inverse(bits, bits.new_empty(*tiles, queries), bits.new_empty(tiles))
    mark_kernel[(batch * queries * lists,)](
        call.lists, call.bounds, bits, queries, tokens, n, tiles[2] * words, LISTS=lists, BLOCK=call.block, STEP=128
    )
    members_kernel[(inverse.counts.numel(),)](*inverse, queries, WORDS=words, STEP=_STEP)
    return inverse
