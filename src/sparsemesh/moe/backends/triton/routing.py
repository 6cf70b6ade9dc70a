"""A stable counting sort of the slots by expert, without atomics: in three launches, or in one if they are few."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsemesh.core.fma import with_fma
from sparsemesh.moe.problem import Routing

CHUNK = tl.constexpr(256)
BINS = tl.constexpr(128)
STEP = tl.constexpr(32)
FEW_SLOTS = 1024
"""Up to here, comparing all pairs takes less time than two more launches."""


@triton.jit
def _load_experts(indices, slot, slots, EXPERTS: tl.constexpr):
    """The expert of each slot, with EXPERTS for "none". The range is tested before an int64 is narrowed."""
    index = tl.load(indices + slot, mask=slot < slots, other=-1)
    return tl.where((index >= 0) & (index < EXPERTS), index, EXPERTS).to(tl.int32)


@with_fma
@triton.jit(do_not_specialize=["slots"])
def _count_kernel(indices, keys, below, slots, EXPERTS: tl.constexpr):
    """One program counts, for each e from 0 to EXPERTS, the slots of one chunk whose expert is below e.

    It also gives each slot a key, by which the chunk would be sorted.
    """
    chunk = tl.program_id(0)
    slot = chunk * CHUNK + tl.arange(0, CHUNK)
    chosen = _load_experts(indices, slot, slots, EXPERTS)
    tl.store(keys + slot, chosen * CHUNK + tl.arange(0, CHUNK))
    seen = 0
    for base in range(0, EXPERTS + 1, BINS):
        bounds = base + tl.arange(0, BINS)
        inside = (chosen >= base) & (chosen < base + BINS)
        counts = tl.histogram(tl.where(inside, chosen - base, 0), BINS, mask=inside)
        cells = below + chunk.to(tl.int64) * (EXPERTS + 1) + bounds
        tl.store(cells, seen + tl.cumsum(counts, 0) - counts, mask=bounds <= EXPERTS)
        seen += tl.sum(counts)


@with_fma
@triton.jit(do_not_specialize=["chunks"])
def _scan_kernel(below, earlier, offsets, chunks, EXPERTS: tl.constexpr, BLOCK: tl.constexpr):
    """One program finds where an expert's rows end, and how many of them come before each chunk."""
    expert = tl.program_id(0)
    end, seen = 0, 0
    for base in range(0, chunks, BLOCK):
        chunk = base + tl.arange(0, BLOCK)
        cell = chunk.to(tl.int64) * (EXPERTS + 1) + expert
        through = tl.load(below + cell + 1, mask=chunk < chunks, other=0)
        own = through - tl.load(below + cell, mask=chunk < chunks, other=0)
        tl.store(earlier + cell, seen + tl.cumsum(own, 0) - own, mask=chunk < chunks)
        seen += tl.sum(own)
        end += tl.sum(through)
    tl.store(offsets + expert + 1, end)
    if expert == 0:
        tl.store(offsets, 0)


@with_fma
@triton.jit(do_not_specialize=["slots"])
def _place_kernel(keys, below, earlier, offsets, slot_of_row, row_of_slot, slots, EXPERTS: tl.constexpr):
    """One program gives each slot of a chunk its row: after all earlier slots with the same expert."""
    chunk = tl.program_id(0)
    slot = chunk * CHUNK + tl.arange(0, CHUNK)
    key = tl.load(keys + slot)
    chosen = key // CHUNK
    routed, cell = chosen < EXPERTS, chunk.to(tl.int64) * (EXPERTS + 1) + chosen
    row = tl.load(offsets + chosen) + tl.load(earlier + cell, mask=routed, other=0) - tl.load(below + cell)
    for base in range(0, CHUNK, STEP):
        other = tl.load(keys + chunk * CHUNK + base + tl.arange(0, STEP))
        row -= tl.sum((other[:, None] - key[None, :]) >> 31, axis=0)  # A comparison would take twice the instructions.
    tl.store(slot_of_row + row, slot, mask=routed)
    tl.store(row_of_slot + slot, tl.where(routed, row, -1), mask=slot < slots)


@with_fma
@triton.jit(do_not_specialize=["slots"])
def _sort_few_kernel(indices, offsets, slot_of_row, row_of_slot, slots, EXPERTS: tl.constexpr):
    """One program counts the slots that come before each of STEP slots, and before each of STEP experts."""
    own = tl.program_id(0) * STEP + tl.arange(0, STEP)
    chosen = _load_experts(indices, own, slots, EXPERTS)
    row, offset = tl.zeros_like(own), tl.zeros_like(own)
    for base in range(0, slots, CHUNK):
        other = base + tl.arange(0, CHUNK)[None, :]
        theirs = _load_experts(indices, other, slots, EXPERTS)
        row += tl.sum((theirs < chosen[:, None] + (other < own[:, None])).to(tl.int32), axis=1)
        offset += tl.sum((theirs < own[:, None]).to(tl.int32), axis=1)
    tl.store(offsets + own, offset, mask=own <= EXPERTS)
    tl.store(slot_of_row + row, own, mask=chosen < EXPERTS)
    tl.store(row_of_slot + own, tl.where(chosen < EXPERTS, row, -1), mask=own < slots)


def sort_slots(indices: Tensor, experts: int, rows: int | None = None) -> Routing:
    """Sort contiguous `[T, K]` expert indices. With `rows`, at most that many of them may name an expert."""
    slots, new = indices.numel(), partial(indices.new_empty, dtype=torch.int32)
    routing = Routing(new(experts + 1), new(rows or slots), new(indices.shape))
    if slots <= FEW_SLOTS:
        _sort_few_kernel[(max(slots, experts) // STEP.value + 1,)](indices, *routing, slots, experts)
        return routing
    chunks = -(-slots // CHUNK.value)
    keys, below, earlier = new(chunks, CHUNK.value), new(chunks, experts + 1), new(chunks, experts + 1)
    _count_kernel[(chunks,)](indices, keys, below, slots, experts)
    _scan_kernel[(experts,)](below, earlier, routing.offsets, chunks, experts, BLOCK=512)
    _place_kernel[(chunks,)](keys, below, earlier, *routing, slots, experts, num_warps=8)
    return routing
