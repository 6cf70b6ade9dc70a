"""Launching attend.cu, gradients.cu and unshuffle.cu, and which calls they take."""

import math
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from sparsemesh.core.devices import GPU
from sparsemesh.hopper import launch
from sparsemesh.hopper.compiler import Constant, Constants, source_of
from sparsemesh.hopper.descriptors import Launch
from sparsemesh.hopper.launch import View, views
from sparsemesh.hopper.pipeline import SHARED_BYTES
from sparsemesh.sparse.backends.hopper.words import NO_PAGES, VECTOR, addresses, float_word, is_aligned, outer_strides
from sparsemesh.sparse.backends.triton.merging import in_splits
from sparsemesh.sparse.configs import LARGE_LSE, MOST_SPLITS, AttendConfig, attends_on_hopper, count_splits
from sparsemesh.sparse.problem import Attention, Gradients

ATTEND_KERNEL, GRADIENTS_KERNEL, UNSHUFFLE_KERNEL = (
    Path(__file__).with_name(name) for name in ("attend.cu", "gradients.cu", "unshuffle.cu")
)
_HEADS, _FORWARD_KEYS = 64, 48
"""Of a tile."""


class _Lists(NamedTuple):
    """What lists.cuh is told."""

    q: View
    kv: View
    indices: View
    table: View | None

    def launch(self, kernel: Path, blocks: int, warps: int, words: tuple[int, ...], **own: Constant) -> Launch:
        """The kernel's own `words` follow those of `Lists`."""
        q, kv, indices, table = self
        (_, queries, heads, dim), (pages, page_size, _) = q.shape, kv.shape
        words = (
            *addresses(*self),
            *(*q.strides[:2], *indices.strides[:2], table.strides[0] if table else 0),
            *(stride // VECTOR for stride in (outer_strides(q)[2], *outer_strides(kv))),
            *(pages, page_size * (table.shape[1] if table else 1), queries, indices.shape[2], *words),
        )
        constants: Constants = {
            **{"Element": q.dtype, "Index": indices.dtype, "Entry": table.dtype if table else torch.int32},
            **{"DIM": dim, "HEADS": heads, "PAGE": page_size if table else NO_PAGES, "PAGED": bool(table)},
            **{"WARPS": warps, "SHARED_BYTES": SHARED_BYTES, "ARGUMENT_WORDS": len(words), **own},
        }
        return Launch(source_of(kernel, constants), blocks, 32 * warps, SHARED_BYTES, (), words)


def _lists(attention: Attention, table: Tensor | None) -> _Lists:
    return _Lists._make(views(attention.q, attention.kv.pages, attention.indices, table))


def _contiguous_table(attention: Attention) -> Tensor | None:
    return None if attention.kv.table is None else attention.kv.table.contiguous()


def can_attend(attention: Attention) -> bool:
    """The kernels copy 16 bytes at a time, and count those, and the output's rows, in 32 bits."""
    q, (kv, _), indices, value_dim, _ = attention
    reach = sum((size - 1) * stride for size, stride in zip(kv.shape, kv.stride(), strict=True))
    is_small = max(reach, q.shape[2] * outer_strides(q)[2]) < VECTOR * (2**32 - 2**10)
    is_small = is_small and max(math.prod(q.shape[:3]), indices.shape[2]) <= 2**30 and q.shape[2] <= 2**20
    return attends_on_hopper(q.shape[3], value_dim, q.element_size()) and is_aligned(q) and is_aligned(kv) and is_small


def _plan_forward(lists: _Lists, out: View, lse: View, scale: float, splits: int, sms: int) -> list[Launch]:
    queries = math.prod(lists.q.shape[:2])
    items = splits * queries * -(-lists.q.shape[2] // _HEADS)
    words = (out.address, lse.address, queries, splits, items, float_word(scale * math.log2(math.e)))
    return [lists.launch(ATTEND_KERNEL, min(items, sms), 16, words, Result=out.dtype)]


def attend(attention: Attention, out: Tensor, lse: Tensor, config: AttendConfig, gpu: GPU) -> None:
    """Fill `out` and `lse`."""
    q, table = attention.q, _contiguous_table(attention)
    blocks, tiles = math.prod(q.shape[:2]) * -(-q.shape[2] // _HEADS), -(-attention.indices.shape[2] // _FORWARD_KEYS)
    splits = count_splits(blocks, tiles, min(config.resident, 1) * gpu.sms, MOST_SPLITS)
    with in_splits(out, lse, splits) as results:
        arguments = _lists(attention, table), *views(*results), attention.scale, splits, gpu.sms
        launch.run(_plan_forward, out.device, *arguments)


def can_differentiate(attention: Attention, gradients: Gradients) -> bool:
    """The kernel always gives both gradients."""
    has_both = gradients.grad_q is not None and gradients.grad_kv is not None
    return has_both and can_attend(attention) and is_aligned(gradients.out) and is_aligned(gradients.grad_out)


def _plan_backward(lists: _Lists, tensors: tuple[int, ...], grad_kv: int, scale: float, sms: int) -> list[Launch]:
    items = math.prod(lists.q.shape[:2]) * -(-lists.q.shape[2] // _HEADS)
    log2_prescale = min(max(-math.frexp(scale)[1], 0), 14) if lists.q.dtype == torch.float16 else 0
    words = (*tensors, grad_kv, lists.kv.shape[1], sms, *map(float_word, (scale, log2_prescale)))
    vectors, unshuffle = math.prod(lists.kv.shape) // 4, source_of(UNSHUFFLE_KERNEL, {"WARPS": 8, "THREAD_VECTORS": 4})
    return [
        lists.launch(GRADIENTS_KERNEL, items, 12, words, LARGE_LSE=LARGE_LSE[2]),
        Launch(unshuffle, -(-vectors // (32 * 8 * 4)), 32 * 8, 0, (), (grad_kv, vectors)),
    ]


def attend_backward(attention: Attention, gradients: Gradients, gpu: GPU) -> None:
    """Fill `grad_q` and `grad_kv`."""
    (out, lse, grad_out, grad_lse, grad_q, grad_kv), table = gradients, _contiguous_table(attention)
    assert grad_kv is not None
    spare_rows, progress = grad_kv.new_empty(gpu.sms, grad_kv.shape[2]), out.new_zeros(1, dtype=torch.int32)
    tensors = tuple(addresses(*views(out, grad_out, lse, grad_lse, grad_q, spare_rows, progress)))
    arguments = _lists(attention, table), tensors, grad_kv.zero_().data_ptr(), attention.scale, gpu.sms
    launch.run(_plan_backward, out.device, *arguments)
