"""Launching score.cu, and which calls it takes."""

from pathlib import Path

import torch
from torch import Tensor

from sparsemesh.core.devices import GPU
from sparsemesh.hopper import launch
from sparsemesh.hopper.compiler import Constants, source_of
from sparsemesh.hopper.descriptors import Launch, TensorMap
from sparsemesh.hopper.launch import View, views
from sparsemesh.sparse.backends.hopper.words import NO_PAGES, addresses, float_word, is_aligned, outer_strides
from sparsemesh.sparse.configs import ScoreConfig, count_splits, scores_on_hopper
from sparsemesh.sparse.problem import Scoring

KERNEL = Path(__file__).with_name("score.cu")
_TILE, _MOST_COLUMNS = 64, 256
"""An MMA's rows, and the widest MMA."""


def _plan(
    q: View, keys: View, table: View | None, weights: View, positions: View | None, out: View,
    first_pos: int, pool: int, scale: float, held: int, sms: int,
) -> list[Launch]:  # fmt: skip
    (batch, queries, heads, dim), (pages, page_size, _), length = q.shape, keys.shape, out.shape[2]
    blocks = batch * -(-queries // held)
    splits = count_splits(blocks, -(-length // _TILE), sms, most=sms, merge=0)
    page_stride, row_stride = outer_strides(keys)
    maps = (
        TensorMap(q.address, q.dtype, (dim, queries * heads, batch), (dim, queries * heads * dim), (held * heads, 1)),
        TensorMap(keys.address, keys.dtype, (dim, page_size, pages), (row_stride, page_stride), (_TILE, 1)),
    )
    words = (
        *addresses(weights, positions, table, out),
        *weights.strides[:2],
        *(each.strides[0] if each else 0 for each in (positions, table)),
        *(first_pos, pages, length, queries, splits, float_word(scale)),
    )
    shared_bytes = 1024 + 2 * dim * (held * heads + 8 * _TILE)
    constants: Constants = {
        **{"Element": q.dtype, "Weight": weights.dtype},
        **{"Position": positions.dtype if positions else torch.int32, "Entry": table.dtype if table else torch.int32},
        **{"DIM": dim, "HEADS": heads, "QUERIES": held, "POOL": pool, "PAGE": page_size if table else NO_PAGES},
        **{"PAGED": bool(table), "WARPS": 12, "SHARED_BYTES": shared_bytes, "ARGUMENT_WORDS": 32 + len(words)},
    }
    return [Launch(source_of(KERNEL, constants), blocks * splits, 32 * 12, shared_bytes, maps, words)]


def can_score(scoring: Scoring) -> bool:
    """TMA takes only aligned keys that do not repeat, and a tile must lie within one page.

    A block counts the scores of its queries, up to 32, in 32 bits.
    """
    (_, queries, heads, dim), (keys, table) = scoring.q.shape, scoring.keys
    is_tiled = is_aligned(keys) and all(outer_strides(keys)) and (table is None or keys.shape[1] % _TILE == 0)
    is_small = queries * heads < 2**31 and scoring.keys.length <= 2**27
    return scores_on_hopper(heads, dim, keys.element_size()) and is_tiled and is_small


def index_scores(scoring: Scoring, out: Tensor, config: ScoreConfig, gpu: GPU) -> None:
    """Fill `out`."""
    q, (keys, table), weights, positions, first_pos, pool, scale = scoring
    if not (q.is_contiguous() and is_aligned(q)):
        q = q.clone(memory_format=torch.contiguous_format)
    if weights.dtype == torch.float64:
        weights = weights.to(torch.float32, memory_format=torch.contiguous_format)
    table = None if table is None else table.contiguous()
    held = min(config.queries, _MOST_COLUMNS // q.shape[2])
    tensors = views(q, keys, table, weights, positions, out)
    launch.run(_plan, out.device, *tensors, first_pos, pool, scale, held, gpu.sms)
