"""Launching the kernels of attention's backward, and which calls they take.

The atomic additions to dkv set the pace. So where a query's tiles of heads come in pairs, two kernels make one addition
for both. Otherwise one kernel does all, and no probability passes through memory.
"""

import math
from pathlib import Path

import torch
from torch import Tensor

from sparsemesh.core.devices import GPU
from sparsemesh.hopper import launch
from sparsemesh.hopper.compiler import Constants, source_of
from sparsemesh.hopper.descriptors import Launch
from sparsemesh.hopper.launch import View, view, views
from sparsemesh.sparse.backends.hopper.attention import HEADS, Lists, can_attend, contiguous_table, lists_of
from sparsemesh.sparse.backends.hopper.words import addresses, float_word, is_aligned
from sparsemesh.sparse.configs import LARGE_LSE, SCRATCH_BYTES, fuses_backward
from sparsemesh.sparse.problem import Attention, Gradients

PROBABILITIES_KERNEL, GRADIENTS_KERNEL, FUSED_KERNEL, UNSHUFFLE_KERNEL = (
    Path(__file__).with_name(f"{name}.cu") for name in ("probabilities", "gradients", "fused_gradients", "unshuffle")
)
_KEYS = 64
"""Of a tile."""
_LEAD_TOKENS = 2048
"""How far a fused block may be ahead of the others in the KV cache, if the lists are spread evenly over it."""
_MOST_SPLITS = 8
"""One block adds them up, so more would take longer than they save."""
_PARTIAL_FLOATS = 256 * 148
"""What a split leaves of dq: the accumulators of two warpgroups."""
_UNSHUFFLE_WARPS, _THREAD_VECTORS = 8, 4
_SPARE_ROWS = 128
_COMMON: Constants = {"LARGE_LSE": LARGE_LSE[2], "SPARE_ROWS": _SPARE_ROWS}


def can_differentiate(attention: Attention, gradients: Gradients) -> bool:
    """The kernels always give both gradients."""
    has_both = gradients.grad_q is not None and gradients.grad_kv is not None
    return has_both and can_attend(attention) and is_aligned(gradients.out) and is_aligned(gradients.grad_out)


def _first_words(lists: Lists, tensors: tuple[int, ...], scale: float, sms: int) -> tuple[int, ...]:
    """Those of backward.cuh."""
    log2_prescale = min(max(-math.frexp(scale)[1], 0), 14) if lists.q.dtype == torch.float16 else 0
    return *tensors, lists.kv.shape[1], sms, *map(float_word, (scale, log2_prescale, 2.0**-log2_prescale))


def _split_last_wave(lists: Lists, sms: int) -> tuple[int, int]:
    """The lists of a last wave that leaves SMs idle, and the blocks that each is split over: a power of two.

    A list here is that of one tile of heads. A split gets two tiles of keys at least.
    """
    rest = math.prod(lists.q.shape[:2]) * -(-lists.q.shape[2] // HEADS) % sms
    most = min(sms // max(rest, 1), lists.indices.shape[2] // (2 * _KEYS), _MOST_SPLITS)
    return (rest, 2 ** (most.bit_length() - 1)) if most > 1 else (0, 1)


def _plan_fused(
    lists: Lists, tensors: tuple[int, ...], counters: int, partials: int, rounded: int, scale: float, sms: int
) -> list[Launch]:
    rest, splits = _split_last_wave(lists, sms)
    whole = math.prod(lists.q.shape[:2]) * -(-lists.q.shape[2] // HEADS) - rest
    tiles = -(-lists.indices.shape[2] // _KEYS)
    lead = min(max(tiles * _LEAD_TOKENS // lists.length, 1), tiles)
    words = (*_first_words(lists, tensors, scale, sms), counters, counters + 4, partials)
    words += (whole, splits.bit_length() - 1, lead)
    vectors, threads = math.prod(lists.kv.shape) // 4, 32 * _UNSHUFFLE_WARPS
    constants: Constants = {"WARPS": _UNSHUFFLE_WARPS, "THREAD_VECTORS": _THREAD_VECTORS}
    unshuffle = source_of(UNSHUFFLE_KERNEL, constants | {"Element": lists.q.dtype})
    fused = _COMMON | {"PARTIAL_FLOATS": _PARTIAL_FLOATS, "MOST_SPLITS": _MOST_SPLITS}
    return [
        lists.launch(FUSED_KERNEL, whole + rest * splits, 12, words, **fused),
        Launch(unshuffle, -(-vectors // (threads * _THREAD_VECTORS)), threads, 0, (), (tensors[-1], rounded, vectors)),
    ]


def _plan_chunks(
    lists: Lists, tensors: tuple[int, ...], scratch: View, misses: int, done: int, scale: float, sms: int
) -> list[Launch]:
    batch, queries, _, dim = lists.q.shape
    (at_once, _, head_tiles, *_), block_panels = scratch.shape, 3 if dim == 576 else 2
    launches, constants = [], _COMMON | {"BLOCK_PANELS": block_panels}
    for number, first in enumerate(range(0, batch * queries, at_once)):
        count = min(at_once, batch * queries - first)
        words = (*_first_words(lists, tensors, scale, sms), scratch.address, misses, done, number, first, count)
        blocks = count * (head_tiles // 2) * (dim // 64 // block_panels)
        launches += [
            lists.launch(PROBABILITIES_KERNEL, min(count * head_tiles, sms), 12, words, **constants),
            lists.launch(GRADIENTS_KERNEL, blocks, 16, words, **constants),
        ]
    return launches


def attend_backward(attention: Attention, gradients: Gradients, gpu: GPU) -> Tensor:
    """Fill `grad_q`, and return dkv: `grad_kv`, or else what was summed there, rounded to q's dtype.

    Chunks of queries are whole waves of blocks where they can be.
    """
    (q, _, indices, _, scale), table = attention, contiguous_table(attention)
    out, lse, grad_out, grad_lse, grad_q, grad_kv = gradients
    assert grad_kv is not None
    spare_rows = grad_kv.new_empty(_SPARE_ROWS, grad_kv.shape[2])
    tensors = tuple(addresses(*views(out, grad_out, lse, grad_lse, grad_q, spare_rows, grad_kv.zero_())))
    lists = lists_of(attention, table)
    if fuses_backward(q.shape[2]):
        rest, splits = _split_last_wave(lists, gpu.sms)
        counters, partials = q.new_zeros(1 + rest, dtype=torch.int32), lse.new_empty(rest * splits, _PARTIAL_FLOATS)
        rounded = q.new_empty(grad_kv.shape)
        launch.run(
            _plan_fused, q.device, lists, tensors, *addresses(*views(counters, partials, rounded)), scale, gpu.sms
        )
        return rounded
    each = (-(-indices.shape[2] // _KEYS), -(-q.shape[2] // HEADS), 2, HEADS, _KEYS)
    most = max(SCRATCH_BYTES // (q.element_size() * math.prod(each)), 1)
    scratch = q.new_empty(min(most - most % gpu.sms or most, math.prod(q.shape[:2])), *each)
    misses, done = lse.new_empty(len(scratch), each[1], HEADS), q.new_zeros(len(scratch), 2, dtype=torch.int32)
    own = view(scratch), misses.data_ptr(), done.data_ptr()
    launch.run(_plan_chunks, q.device, lists, tensors, *own, scale, gpu.sms)
    return grad_kv
