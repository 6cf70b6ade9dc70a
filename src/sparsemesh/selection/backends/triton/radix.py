"""The steps of the paths that take any k: a radix search for the threshold, a byte a round, and the writing.

Scores arrive as the integers that share their bits. No float is compared, so no subnormal is flushed.
"""

import triton
import triton.language as tl

BINS = tl.constexpr(256)


@triton.jit
def load_keys(row, places, end, INFINITY: tl.constexpr):
    """Keys as wide as the scores, and which are candidates. A lower key is a higher score, and both zeros get one."""
    SIGN: tl.constexpr = 1 << (row.dtype.element_ty.primitive_bitwidth - 1)
    bits = tl.load(row + places, mask=places < end, other=-1).to(tl.int32)
    size = bits & (SIGN - 1)
    negated = tl.where(bits < 0, size, -size).to(tl.uint32, bitcast=True)
    return tl.add(negated, tl.full((), SIGN, tl.uint32), sanitize_overflow=False), size < INFINITY


@triton.jit
def count_bytes(row, first, end, prefix, shift, INFINITY: tl.constexpr, TILE: tl.constexpr):
    """A histogram of the byte at `shift`, over the candidates from `first` to `end` whose higher bytes are `prefix`."""
    counts = tl.zeros((BINS,), tl.int32)
    for start in range(first, end, TILE):
        keys, candidate = load_keys(row, start + tl.arange(0, TILE), end, INFINITY)
        leading = keys >> tl.cast(shift, tl.uint32)
        counts += tl.histogram((leading & 255).to(tl.int32), BINS, mask=candidate & (leading >> 8 == prefix))
    return counts


@triton.jit
def narrow(counts, prefix, wanted):
    """Find the byte of the last winner. Returns it, the longer prefix, and the winners that have and lack that prefix.

    With fewer candidates than are wanted, all win.
    """
    wanted = tl.minimum(wanted, tl.sum(counts))
    passed = tl.cumsum(counts, 0) < wanted
    byte, better = tl.sum(passed.to(tl.int32)), tl.sum(tl.where(passed, counts, 0))
    return byte, (prefix << 8) + byte.to(tl.uint32), wanted - better, better


@triton.jit
def write_winners(
    out, row, first, end, threshold, wanted, better_ahead, tied_ahead, k,
    INFINITY: tl.constexpr, POOL: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Write the winners from `first` to `end`: the keys below `threshold`, and the row's first `wanted` at it.

    A winner's slot is the number of winners ahead of it, so there is nothing to sort, and no buffer to fill.
    """
    for start in range(first, end, TILE):
        places = start + tl.arange(0, TILE)
        keys, candidate = load_keys(row, places, end, INFINITY)
        better, tied = candidate & (keys < threshold), candidate & (keys == threshold)
        # One scan counts both kinds, each in 16 bits.
        both = better.to(tl.int32) + (tied.to(tl.int32) << 16)
        ahead, whole = tl.cumsum(both, 0) - both, tl.sum(both)
        ties = tied_ahead + (ahead >> 16 & 0xFFFF)
        slots = better_ahead + (ahead & 0xFFFF) + tl.minimum(ties, wanted)
        # The bound on k matters only if the scores change under the kernel.
        wins = (better | tied & (ties < wanted)) & (slots < k)
        for member in range(POOL):
            tl.store(out + slots * POOL + member, places * POOL + member, mask=wins)
        better_ahead += whole & 0xFFFF
        tied_ahead += whole >> 16 & 0xFFFF
