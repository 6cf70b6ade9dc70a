"""Reading a query's list inside a kernel."""

import triton
import triton.language as tl


@triton.jit
def place_of_program(queries, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEADS: tl.constexpr):
    """Its sequence, query, KV head, and heads in the group. Queries vary fastest, so one KV head stays in L2."""
    TILES: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    number = (tl.program_id(0) // TILES).to(tl.int64)
    in_group = tl.program_id(0) % TILES * HEADS + tl.arange(0, HEADS)
    return number // queries // KV_HEADS, number % queries, number // queries % KV_HEADS, in_group


@triton.jit
def _within(pointer, least, most):
    return tl.minimum(tl.maximum(tl.load(pointer), least), most).to(tl.int32)


@triton.jit
def bounds_of(bounds, row, tokens):
    """A query's origin, start and end, in 32 bits. The last two lie within the KV cache."""
    if bounds is None:
        return 0, 0, tokens
    else:
        bounds += 3 * row
        return _within(bounds, -(2**30), tokens), _within(bounds + 1, 0, tokens), _within(bounds + 2, 0, tokens)


@triton.jit
def used_length(own, n):
    """The length of the list at `own`, without the -1 at its end."""
    last = tl.zeros((512,), tl.int32)
    for first in range(0, n, 512):
        slots = first + tl.arange(0, 512)
        last = tl.where(tl.load(own + slots, slots < n, other=-1) >= 0, slots + 1, last)
    return tl.max(last)


@triton.jit
def listed_tokens(own, used, slots, origin, start, end, BLOCK: tl.constexpr):
    """The tokens at `slots` of a list in which each block is spelled out, and which of them are seen."""
    blocks = tl.load(own + slots // BLOCK, slots // BLOCK < used, other=-1)
    tokens = origin + blocks * BLOCK + slots % BLOCK
    # Without a sign, one comparison checks both ends. The first rules out the blocks whose tokens overflow.
    exists = blocks.to(tl.uint32) < tl.full((), (2**31 - 1) // BLOCK + 1, tl.uint32)
    return tokens.to(tl.int64), exists & ((tokens - start).to(tl.uint32) < tl.maximum(end - start, 0).to(tl.uint32))
