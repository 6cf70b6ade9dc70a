"""Launching score.cu and attend.cu, and which calls they take."""

import math
import struct
from pathlib import Path

import torch
from torch import Tensor

from sparsemesh.card import Card
from sparsemesh.hopper import launch
from sparsemesh.hopper.compiler import Constants, source_of
from sparsemesh.hopper.launch import Launch, TensorMap, View, views
from sparsemesh.sparse.configs import (
    MOST_PARTS,
    AttendConfig,
    ScoreConfig,
    attends_on_hopper,
    count_splits,
    scores_on_hopper,
)
from sparsemesh.sparse.kernels.merging import in_parts
from sparsemesh.sparse.problem import Attention, Scoring

SCORE_KERNEL, ATTEND_KERNEL = (Path(__file__).with_name(name) for name in ("score.cu", "attend.cu"))
_NO_PAGES = 2**30
"""Without a table, a sequence is one page that holds any length."""
_TILE, _ATTENDED = 64, 48
"""An MMA's rows, which are keys in scoring and heads in attention; and the keys in a tile of attention."""
_CHUNK, _MOST_COLUMNS = 8, 256
"""The values in 16 bytes, and the widest MMA."""


def _word(number: float) -> int:
    return int.from_bytes(struct.pack("f", number), "little")


def _integer(tensor: View | None) -> str:
    return "i64" if tensor and tensor.dtype == torch.int64 else "int"


def _strides(tensor: View | Tensor) -> list[int]:
    """All but the last. That of a dimension of size 1 may be anything, so it becomes one that always passes."""
    strides = tensor.strides if isinstance(tensor, View) else tensor.stride()
    return [stride if size > 1 else _CHUNK for size, stride in zip(tensor.shape[:-1], strides, strict=False)]


def _is_aligned(tensor: Tensor) -> bool:
    return tensor.data_ptr() % 16 == 0 and all(stride % _CHUNK == 0 for stride in _strides(tensor))


def _plan_scores(
    q: View, keys: View, table: View | None, weights: View, positions: View | None, out: View,
    first_pos: int, pool: int, scale: float, held: int, multiprocessors: int,
) -> list[Launch]:  # fmt: skip
    (batch, queries, heads, dim), (pages, page_size, _), length = q.shape, keys.shape, out.shape[2]
    blocks = batch * -(-queries // held)
    parts = count_splits(blocks, -(-length // _TILE), multiprocessors, most=multiprocessors)
    page_stride, row_stride = _strides(keys)
    maps = (
        TensorMap(q.address, (dim, queries * heads, batch), (dim, queries * heads * dim), (held * heads, 1)),
        TensorMap(keys.address, (dim, page_size, pages), (row_stride, page_stride), (_TILE, 1)),
    )
    words = (
        *(each.address if each else 0 for each in (weights, positions, table, out)),
        *weights.strides[:2],
        *(each.strides[0] if each else 0 for each in (positions, table)),
        *(first_pos, pages, length, queries, parts, _word(scale)),
    )
    shared_bytes = 1024 + 2 * dim * (held * heads + 8 * _TILE)
    constants: Constants = {
        **{"Element": q.dtype, "Weight": weights.dtype, "Position": _integer(positions), "Entry": _integer(table)},
        **{"DIM": dim, "HEADS": heads, "QUERIES": held, "POOL": pool, "PAGE": page_size if table else _NO_PAGES},
        **{"PAGED": bool(table), "WARPS": 12, "SHARED_BYTES": shared_bytes, "ARGUMENT_WORDS": 32 + len(words)},
    }
    return [Launch(source_of(SCORE_KERNEL, constants), blocks * parts, 32 * 12, shared_bytes, maps, words)]


def can_score(scoring: Scoring) -> bool:
    """TMA takes only aligned keys that do not repeat, and a tile must lie within one page."""
    (_, queries, heads, dim), (keys, table) = scoring.q.shape, scoring.keys
    is_tiled = _is_aligned(keys) and all(_strides(keys)) and (table is None or keys.shape[1] % _TILE == 0)
    return scores_on_hopper(heads, dim, keys.element_size()) and is_tiled and queries * heads < 2**31


def index_scores(scoring: Scoring, out: Tensor, config: ScoreConfig, card: Card) -> None:
    """Fill `out`."""
    q, (keys, table), weights, positions, *numbers = scoring
    if not (q.is_contiguous() and _is_aligned(q)):
        q = q.clone(memory_format=torch.contiguous_format)
    if weights.dtype == torch.float64:
        weights = weights.to(torch.float32, memory_format=torch.contiguous_format)
    table = None if table is None else table.contiguous()
    held = min(config.queries, _MOST_COLUMNS // q.shape[2])
    tensors = views(q, keys, table, weights, positions, out)
    launch.run(_plan_scores, out.device, *tensors, *numbers, held, card.multiprocessors)


def _plan_attention(
    q: View, kv: View, indices: View, table: View | None, out: View, lse: View,
    length: int, scale: float, parts: int, multiprocessors: int,
) -> list[Launch]:  # fmt: skip
    (batch, queries, heads, dim), (pages, page_size, _) = q.shape, kv.shape
    items = parts * batch * queries * -(-heads // _TILE)
    words = (
        *(each.address if each else 0 for each in (q, kv, indices, table, out, lse)),
        *(*q.strides[:2], *indices.strides[:2], table.strides[0] if table else 0),
        *(stride // _CHUNK for stride in (_strides(q)[2], *_strides(kv))),
        *(pages, length, queries, batch * queries, indices.shape[2], parts, items, _word(scale * math.log2(math.e))),
    )
    shared_bytes = 211 * 1024
    constants: Constants = {
        **{"Element": q.dtype, "Result": out.dtype, "Index": _integer(indices), "Entry": _integer(table)},
        **{"DIM": dim, "HEADS": heads, "PAGE": page_size if table else _NO_PAGES},
        **{"PAGED": bool(table), "WARPS": 16, "SHARED_BYTES": shared_bytes, "ARGUMENT_WORDS": len(words)},
    }
    return [Launch(source_of(ATTEND_KERNEL, constants), min(items, multiprocessors), 32 * 16, shared_bytes, (), words)]


def can_attend(attention: Attention) -> bool:
    """The kernel copies 16 bytes at a time, and counts those, and the output's rows, in 32 bits."""
    q, (kv, _), indices, value_dim, _ = attention
    reach = sum((size - 1) * stride for size, stride in zip(kv.shape, kv.stride(), strict=True))
    is_small = max(reach, q.shape[2] * _strides(q)[2]) < _CHUNK * (2**32 - 2**10)
    is_small = is_small and max(math.prod(q.shape[:3]), indices.shape[2]) <= 2**30
    return (
        attends_on_hopper(q.shape[3], value_dim, q.element_size()) and _is_aligned(q) and _is_aligned(kv) and is_small
    )


def attend(attention: Attention, out: Tensor, lse: Tensor, config: AttendConfig, card: Card) -> None:
    """Fill `out` and `lse`."""
    q, kv, indices, _, scale = attention
    blocks, tiles = math.prod(q.shape[:2]) * -(-q.shape[2] // _TILE), -(-indices.shape[2] // _ATTENDED)
    parts = count_splits(blocks, tiles, min(config.resident, 1) * card.multiprocessors, MOST_PARTS)
    table = None if kv.table is None else kv.table.contiguous()
    with in_parts(out, lse, parts) as results:
        tensors = views(q, kv.pages, indices, table, *results)
        launch.run(_plan_attention, out.device, *tensors, kv.length, scale, parts, card.multiprocessors)
