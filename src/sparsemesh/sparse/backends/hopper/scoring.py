"""Launching score.cu, and which calls it takes."""

from pathlib import Path

import torch
from torch import Tensor

from sparsemesh.core.devices import GPU
from sparsemesh.hopper import launch
from sparsemesh.hopper.compiler import Constants, source_of
from sparsemesh.hopper.descriptors import SWIZZLE_BYTES, Launch, TensorMap, box_width
from sparsemesh.hopper.launch import View, views
from sparsemesh.sparse.backends.hopper.words import NO_PAGES, addresses, float_word, is_aligned, outer_strides
from sparsemesh.sparse.configs import ScoreConfig, count_splits, scores_on_hopper
from sparsemesh.sparse.problem import Scales, Scoring

KERNEL = Path(__file__).with_name("score.cu")
_TILE, _MOST_COLUMNS = 64, 256
"""An MMA's rows, and the widest MMA."""
_MOST_QUERIES = 8
"""Each query of a block has a place in every 8 columns."""


def _plan(
    q: View, keys: View, table: View | None, weights: View, positions: View | None, out: View,
    q_scales: View | None, key_scales: View | None, first_pos: int, pool: int, scale: float, held: int, sms: int,
) -> list[Launch]:  # fmt: skip
    (batch, queries, heads, dim), (pages, page_size, _), length = q.shape, keys.shape, out.shape[2]
    blocks = batch * -(-queries // held)
    splits = count_splits(blocks, -(-length // _TILE), sms, most=sms, merge=0)
    page_stride, row_stride = outer_strides(keys)
    q_box = _MOST_QUERIES // held, held
    maps = (
        TensorMap(q.address, q.dtype, (dim, heads, batch * queries), (dim, heads * dim), q_box),
        TensorMap(keys.address, keys.dtype, (dim, page_size, pages), (row_stride, page_stride), (_TILE, 1)),
    )
    words = (
        *addresses(weights, positions, table, q_scales, key_scales, out),
        *(q_scales.strides if q_scales else (0, 0, 0)),
        *weights.strides[:2],
        *(each.strides[0] if each else 0 for each in (positions, table)),
        first_pos,
        *(key_scales.strides if key_scales else (0, 0)),
        *(pages, length, queries, splits, float_word(scale)),
    )
    shared_bytes = 1024 + SWIZZLE_BYTES * -(-dim // box_width(q.dtype)) * (held * heads + 8 * _TILE)
    constants: Constants = {
        **{"Element": q.dtype, "Weight": weights.dtype},
        **{"Position": positions.dtype if positions else torch.int32, "Entry": table.dtype if table else torch.int32},
        **{"DIM": dim, "HEADS": heads, "QUERIES": held, "POOL": pool, "PAGE": page_size if table else NO_PAGES},
        **{"PAGED": bool(table), "WARPS": 12, "SHARED_BYTES": shared_bytes, "ARGUMENT_WORDS": 32 + len(words)},
    }
    return [Launch(source_of(KERNEL, constants), blocks * splits, 32 * 12, shared_bytes, maps, words)]


def can_score(scoring: Scoring, scales: Scales | None = None) -> bool:
    """TMA takes only aligned keys that do not repeat, and a tile must lie within one page.

    A block counts the scores of its queries in 32 bits, and the place of a key's scale too.
    """
    (batch, queries, heads, dim), (keys, table) = scoring.q.shape, scoring.keys
    is_tiled = is_aligned(keys) and all(outer_strides(keys)) and (table is None or keys.shape[1] % _TILE == 0)
    places = zip(keys.shape, scales.keys.stride() if scales else (), strict=False)
    last_scale = sum((size - 1) * stride for size, stride in places)
    is_small = batch * queries < 2**31 and scoring.keys.length <= 2**27 and last_scale < 2**32
    return scores_on_hopper(heads, dim, keys.element_size()) and is_tiled and is_small


def index_scores(scoring: Scoring, out: Tensor, config: ScoreConfig, gpu: GPU, scales: Scales | None) -> None:
    """Fill `out`."""
    q, (keys, table), weights, positions, first_pos, pool, scale = scoring
    if not (q.is_contiguous() and is_aligned(q)):
        q = q.clone(memory_format=torch.contiguous_format)
    if weights.dtype == torch.float64:
        weights = weights.to(torch.float32, memory_format=torch.contiguous_format)
    table = None if table is None else table.contiguous()
    held = 2 ** (min(config.queries, _MOST_QUERIES, _MOST_COLUMNS // q.shape[2]).bit_length() - 1)
    tensors = views(q, keys, table, weights, positions, out, *(scales or (None, None)))
    launch.run(_plan, out.device, *tensors, first_pos, pool, scale, held, gpu.sms)
