"""Choosing the best k of a tile of scores that one program holds in registers. It only counts: there is no histogram.

A tile is `[GROUP, groups]` in float32, with -inf for whatever is no candidate. A column is four neighbours in the row,
and lies in one thread. Each warp has one stretch of the row, of which its lanes take columns in turn. So the loads are
coalesced, no score moves between threads, and only one number for each warp goes through shared memory.
"""

import triton
import triton.language as tl

from sparsemesh.selection import configs

GROUP = tl.constexpr(configs.GROUP)
_NOTHING = tl.constexpr(-0x7F800000)
"""The rank of -inf."""
_TRUSTED_ROUNDS = tl.constexpr(12)
"""After these, every second round bisects the ranks, so that no scores take more than 64 further ones."""


@triton.jit
def _rank(score):
    """An integer that sorts as the score does. The next float has the next rank, and both zeros have 0."""
    bits = score.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _score(rank):
    """Rank 0 gives -0.0, since subtracting that from either zero leaves no sign."""
    return tl.where(rank > 0, rank, -rank | -0x80000000).to(tl.float32, bitcast=True)


@triton.jit
def _column_starts(WARPS: tl.constexpr, KEYS: tl.constexpr):
    """Where in the tile each column begins, as two terms: its thread's, and a constant that needs no register."""
    STEPS: tl.constexpr = KEYS // GROUP
    column = tl.arange(0, STEPS * WARPS * 32)
    step, warp, lane = column // (WARPS * 32), column // 32 % WARPS, column % 32
    return (warp * STEPS * 32 + lane) * GROUP, step * 32 * GROUP


@triton.jit
def _flat(tile):
    return tl.reshape(tile, (tile.numel,))


@triton.jit
def load_tile(part, size, INFINITY: tl.constexpr, ALIGNED: tl.constexpr, WARPS: tl.constexpr, KEYS: tl.constexpr):
    """The first `size` scores at `part`. If `ALIGNED`, a column is one load, and the last may be read to its end."""
    thread, step = _column_starts(WARPS, KEYS)
    members = tl.arange(0, GROUP)
    inside = step[None, :] + members[:, None] < (size - thread)[None, :]
    if ALIGNED:
        BYTES: tl.constexpr = part.dtype.element_ty.primitive_bitwidth // 8
        columns = tl.multiple_of(part + thread[:, None] + (step[:, None] + members[None, :]), [BYTES, GROUP * BYTES])
        bits = tl.trans(tl.load(columns, mask=(step < size - thread)[:, None], other=-1))
    else:
        # In two dimensions, Triton would give a column to four threads.
        places = _flat(part + thread[None, :] + (step[None, :] + members[:, None]))
        bits = tl.reshape(tl.load(places, mask=_flat(inside), other=-1), inside.shape)
    if INFINITY == 0x7C00:
        scores = bits.to(tl.float16, bitcast=True).to(tl.float32)
    else:
        scores = (bits.to(tl.int32) << (32 - bits.dtype.primitive_bitwidth)).to(tl.float32, bitcast=True)
    scores = tl.where(tl.abs(scores) < float("inf"), scores, float("-inf"))
    if ALIGNED:  # noqa: SIM102 (the first is settled when compiling)
        if size % GROUP != 0:
            scores = tl.where(inside, scores, float("-inf"))
    return scores


@triton.jit
def _by_thread(tile, WARPS: tl.constexpr):
    return tl.reshape(tile, (tile.numel // (32 * WARPS), 32 * WARPS))


@triton.jit
def _to_every_warp(each):
    """Repeat `each [warps]` over the lanes of all warps. Reducing that saves a barrier over a block's reduction."""
    return tl.gather(each, tl.arange(0, 32) % each.numel, 0)


@triton.jit
def _by_warp(each):
    return tl.reshape(each, (each.numel // 32, 32))


@triton.jit
def _ends(lower, upper):
    """The ranks of the least of `lower` and the greatest of `upper`. A warp reduces integers in one instruction."""
    least, greatest = tl.min(_by_warp(_rank(tl.min(lower, 0))), 1), tl.max(_by_warp(_rank(tl.max(upper, 0))), 1)
    return tl.min(_to_every_warp(least)), tl.max(_to_every_warp(greatest))


@triton.jit
def _count_from(scores, rank):
    """How many of `scores [keys, threads]` have this rank or a higher one.

    A difference has the right sign even if it overflows, and Triton flushes no subnormal one. Counting signs takes one
    instruction of the floating-point unit and one of the integer unit, where comparing takes two or more of the latter.
    """
    signs = (scores - _score(rank)).to(tl.uint32, bitcast=True) >> 31
    below = tl.sum(_by_warp(tl.sum(signs, 0)), 1)
    return scores.numel - (tl.sum(_to_every_warp(below)) // (32 // below.numel)).to(tl.int32)


@triton.jit
def _search(scores, k):
    """The threshold's rank, how many scores reach it, and, if that is more than k, how many pass it.

    The threshold stays between the ranks `low` and `high`. A round counts at a pivot, and moves one of them there. The
    pivot is by false position on the counts' square roots, which are near a line for flat and bell-shaped scores alike.
    An end that stays put twice has its weight halved (the Illinois rule). A pivot decides only how soon this ends.
    """
    low, high = _ends(scores, scores)
    reach, passed, round = tl.full((), scores.numel, tl.int32), 0, 0
    goal = tl.sqrt(k.to(tl.float32))
    surplus, lack, rose = tl.sqrt(reach.to(tl.float32)) - goal, goal, -1
    while ((reach > k) | (low == _NOTHING)) & (low < high):
        share = tl.fdiv(surplus, tl.maximum(surplus + lack, 1e-9))
        pivot = _rank(_score(tl.maximum(low, _NOTHING + 1)) * (1 - share) + _score(high) * share)
        pivot = tl.where((round >= _TRUSTED_ROUNDS) & (round % 2 == 1), (low >> 1) + (high >> 1) + 1, pivot)
        # There is no line from -inf, so the first round sets aside what is no candidate.
        pivot = tl.where(low == _NOTHING, low + 1, tl.minimum(tl.maximum(pivot, low + 1), high))
        count = _count_from(scores, pivot)
        is_loose = (count == reach) | (count == passed) | (low == _NOTHING)
        miss = tl.abs(tl.sqrt(count.to(tl.float32)) - goal)
        rises = count >= k
        weight = tl.where(rises.to(tl.int32) == rose, 0.5, 1.0)
        low, high = tl.where(rises, pivot, low), tl.where(rises, high, pivot - 1)
        reach, passed = tl.where(rises, count, reach), tl.where(rises, passed, count)
        surplus, lack = tl.where(rises, miss, surplus * weight), tl.where(rises, lack * weight, miss)
        rose, round = rises.to(tl.int32), round + 1
        if is_loose & (reach > k) & (low < high):
            # The round passed over no score. Pulling both ends in to real ones crosses any gap, and finds a tie.
            low, high = _ends(
                tl.where(scores >= _score(low), scores, float("inf")),
                tl.where(scores <= _score(high), scores, float("-inf")),
            )
    return low, reach, passed


@triton.jit
def _marks(marked):
    """A bit for each place of each column."""
    return tl.sum(tl.where(marked, 1 << tl.arange(0, GROUP)[:, None], 0), 0)


@triton.jit
def _count_ahead(marks, WARPS: tl.constexpr):
    """For each column, how many places are marked in the columns that are ahead of it in the row."""
    STEPS: tl.constexpr = marks.numel // (32 * WARPS)
    PACKED: tl.constexpr = min(STEPS, 4)
    # A warp marks at most 128 places in a step, so one scan over its lanes serves four steps, with a byte for each.
    shifts = 8 * tl.arange(0, PACKED).to(tl.uint32)[:, None]
    words = tl.sum(tl.reshape(marks.to(tl.uint32), (PACKED, marks.numel // PACKED)) << shifts, 0)
    pairs = words - (words >> 1 & 0x05050505)
    counts = _by_warp((pairs & 0x03030303) + (pairs >> 2 & 0x03030303))
    lanes = tl.cumsum(counts, 1) - counts
    whole = tl.broadcast_to(tl.sum(counts, 1, keep_dims=True), counts.shape)
    in_lanes = _by_thread(tl.reshape(lanes, (1, words.numel)) >> shifts & 255, WARPS)
    steps = _by_thread(tl.reshape(whole, (1, words.numel)) >> shifts & 255, WARPS)
    warps = _by_warp(tl.sum(steps, 0))
    in_warps = _by_thread(tl.cumsum(warps, 0) - warps, WARPS)
    return _flat(in_warps + (tl.cumsum(steps, 0) - steps) + in_lanes).to(tl.int32)


@triton.jit
def list_winners(out, scores, k, SPACING: tl.constexpr, WARPS: tl.constexpr):
    """Write the places of the tile's best k in order, to every `SPACING`-th slot of `out`. Returns how many."""
    threshold, reach, passed = _search(_by_thread(scores, WARPS), tl.minimum(k, scores.numel))
    least = _score(tl.maximum(threshold, _NOTHING + 1))
    wins = _marks(scores >= least)
    if (reach > k) & (threshold > _NOTHING):
        # Of the tied ones, each column unmarks its first for as long as there are slots. The rest lose.
        tied = _marks(scores == least)
        spare = k - passed - _count_ahead(tied, WARPS)
        for taken in tl.static_range(GROUP):
            tied &= tied - (taken < spare).to(tl.int32)
        wins ^= tied
    slots = _count_ahead(wins, WARPS)
    thread, step = _column_starts(WARPS, scores.numel // (32 * WARPS))
    for member in range(GROUP):
        won = wins >> member & 1
        tl.store(out + slots * SPACING, thread + member + step, mask=won != 0)
        slots += won
    return tl.where(threshold > _NOTHING, tl.minimum(reach, k), passed)
