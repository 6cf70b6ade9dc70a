"""A stable counting sort of the slots by expert, without atomics: in three launches, or in one if they are few."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsemesh.core.fma import with_fma
from sparsemesh.moe.problem import Routing

SPAN = tl.constexpr(256)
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
    """One program counts, for each e from 0 to EXPERTS, the slots of one span whose expert is below e.

    It also gives each slot a key, by which the span would be sorted.
    """
    span = tl.program_id(0)
    slot = span * SPAN + tl.arange(0, SPAN)
    chosen = _load_experts(indices, slot, slots, EXPERTS)
    tl.store(keys + slot, chosen * SPAN + tl.arange(0, SPAN))
    seen = 0
    for base in range(0, EXPERTS + 1, BINS):
        bounds = base + tl.arange(0, BINS)
        inside = (chosen >= base) & (chosen < base + BINS)
        counts = tl.histogram(tl.where(inside, chosen - base, 0), BINS, mask=inside)
        cells = below + span.to(tl.int64) * (EXPERTS + 1) + bounds
        tl.store(cells, seen + tl.cumsum(counts, 0) - counts, mask=bounds <= EXPERTS)
        seen += tl.sum(counts)


@with_fma
@triton.jit(do_not_specialize=["spans"])
def _scan_kernel(below, earlier, offsets, spans, EXPERTS: tl.constexpr, BLOCK: tl.constexpr):
    """One program finds where an expert's rows end, and how many of them come before each span."""
    expert = tl.program_id(0)
    end, seen = 0, 0
    for base in range(0, spans, BLOCK):
        span = base + tl.arange(0, BLOCK)
        cell = span.to(tl.int64) * (EXPERTS + 1) + expert
        through = tl.load(below + cell + 1, mask=span < spans, other=0)
        own = through - tl.load(below + cell, mask=span < spans, other=0)
        tl.store(earlier + cell, seen + tl.cumsum(own, 0) - own, mask=span < spans)
        seen += tl.sum(own)
        end += tl.sum(through)
    tl.store(offsets + expert + 1, end)
    if expert == 0:
        tl.store(offsets, 0)


@with_fma
@triton.jit(do_not_specialize=["slots"])
def _place_kernel(keys, below, earlier, offsets, slot_of_row, row_of_slot, slots, EXPERTS: tl.constexpr):
    """One program gives each slot of a span its row: after all earlier slots with the same expert."""
    span = tl.program_id(0)
    slot = span * SPAN + tl.arange(0, SPAN)
    key = tl.load(keys + slot)
    chosen = key // SPAN
    routed, cell = chosen < EXPERTS, span.to(tl.int64) * (EXPERTS + 1) + chosen
    row = tl.load(offsets + chosen) + tl.load(earlier + cell, mask=routed, other=0) - tl.load(below + cell)
    for base in range(0, SPAN, STEP):
        other = tl.load(keys + span * SPAN + base + tl.arange(0, STEP))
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
    for base in range(0, slots, SPAN):
        other = base + tl.arange(0, SPAN)[None, :]
        theirs = _load_experts(indices, other, slots, EXPERTS)
        row += tl.sum((theirs < chosen[:, None] + (other < own[:, None])).to(tl.int32), axis=1)
        offset += tl.sum((theirs < own[:, None]).to(tl.int32), axis=1)
    tl.store(offsets + own, offset, mask=own <= EXPERTS)
    tl.store(slot_of_row + row, own, mask=chosen < EXPERTS)
    tl.store(row_of_slot + own, tl.where(chosen < EXPERTS, row, -1), mask=own < slots)


def sort_slots(indices: Tensor, out: Routing) -> None:
    """Fill `out` from contiguous `[T, K]` expert indices, of which no more may name an expert than it has rows."""
    slots, experts = indices.numel(), out.offsets.shape[0] - 1
    if slots <= FEW_SLOTS:
        _sort_few_kernel.launch(max(slots, experts) // STEP.value + 1, (indices, *out), (slots,), (experts,))
        return
    spans, new = -(-slots // SPAN.value), partial(indices.new_empty, dtype=torch.int32)
    keys, below, earlier = new(spans, SPAN.value), new(spans, experts + 1), new(spans, experts + 1)
    _count_kernel.launch(spans, (indices, keys, below), (slots,), (experts,))
    _scan_kernel.launch(experts, (below, earlier, out.offsets), (spans,), (experts, 512))
    _place_kernel.launch(spans, (keys, below, earlier, *out), (slots,), (experts,), warps=8)
