"""Launching attend.cu, and which calls it takes."""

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
from sparsemesh.sparse.configs import MOST_SPLITS, AttendConfig, attends_on_hopper, count_splits
from sparsemesh.sparse.problem import Attention

ATTEND_KERNEL = Path(__file__).with_name("attend.cu")
HEADS, _KEYS = 64, 48
"""Of a tile."""


class Lists(NamedTuple):
    """What lists.cuh is told."""

    q: View
    kv: View
    indices: View
    table: View | None

    @property
    def length(self) -> int:
        """The tokens that a sequence has room for."""
        return self.kv.shape[1] * (self.table.shape[1] if self.table else 1)

    def launch(self, kernel: Path, blocks: int, warps: int, words: tuple[int, ...], **own: Constant) -> Launch:
        """The kernel's own `words` follow those of `Lists`."""
        q, kv, indices, table = self
        (_, queries, heads, dim), (pages, page_size, _) = q.shape, kv.shape
        words = (
            *addresses(*self),
            *(*q.strides[:2], *indices.strides[:2], table.strides[0] if table else 0),
            *(stride // VECTOR for stride in (outer_strides(q)[2], *outer_strides(kv))),
            *(pages, self.length, queries, indices.shape[2], *words),
        )
        constants: Constants = {
            **{"Element": q.dtype, "Index": indices.dtype, "Entry": table.dtype if table else torch.int32},
            **{"DIM": dim, "HEADS": heads, "PAGE": page_size if table else NO_PAGES, "PAGED": bool(table)},
            **{"WARPS": warps, "SHARED_BYTES": SHARED_BYTES, "ARGUMENT_WORDS": len(words), **own},
        }
        return Launch(source_of(kernel, constants), blocks, 32 * warps, SHARED_BYTES, (), words)


def lists_of(attention: Attention, table: Tensor | None) -> Lists:
    """`table` is from `contiguous_table`, and the caller keeps it alive."""
    return Lists._make(views(attention.q, attention.kv.pages, attention.indices, table))


def contiguous_table(attention: Attention) -> Tensor | None:
    """The page table, if there is one."""
    return None if attention.kv.table is None else attention.kv.table.contiguous()


def can_attend(attention: Attention) -> bool:
    """The kernels copy 16 bytes at a time, and count those, and the output's rows, in 32 bits."""
    q, (kv, _), indices, value_dim, _ = attention
    reach = sum((size - 1) * stride for size, stride in zip(kv.shape, kv.stride(), strict=True))
    is_small = max(reach, q.shape[2] * outer_strides(q)[2]) < VECTOR * (2**32 - 2**10)
    is_small = is_small and max(math.prod(q.shape[:3]), indices.shape[2]) <= 2**30 and q.shape[2] <= 2**20
    return attends_on_hopper(q.shape[3], value_dim, q.element_size()) and is_aligned(q) and is_aligned(kv) and is_small


def _plan_forward(lists: Lists, out: View, lse: View, scale: float, splits: int, sms: int) -> list[Launch]:
    queries = math.prod(lists.q.shape[:2])
    items = splits * queries * -(-lists.q.shape[2] // HEADS)
    words = (out.address, lse.address, queries, splits, items, float_word(scale * math.log2(math.e)))
    return [lists.launch(ATTEND_KERNEL, min(items, sms), 16, words, Result=out.dtype)]


def attend(attention: Attention, out: Tensor, lse: Tensor, config: AttendConfig, gpu: GPU) -> None:
    """Fill `out` and `lse`."""
    q, table = attention.q, contiguous_table(attention)
    blocks, tiles = math.prod(q.shape[:2]) * -(-q.shape[2] // HEADS), -(-attention.indices.shape[2] // _KEYS)
    splits = count_splits(blocks, tiles, min(config.resident, 1) * gpu.sms, MOST_SPLITS)
    with in_splits(out, lse, splits) as results:
        arguments = lists_of(attention, table), *views(*results), attention.scale, splits, gpu.sms
        launch.run(_plan_forward, out.device, *arguments)
