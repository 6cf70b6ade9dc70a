"""`index_scores`. Keys are on the matmul's rows, so the sum over heads stays almost wholly within a thread."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsemesh.core.devices import GPU
from sparsemesh.core.fma import with_fma
from sparsemesh.core.fp8_operands import e4m3_operand, has_fp8_mma
from sparsemesh.sparse.backends.triton.rows import describe, dot, load_columns, locate, padded, page_size
from sparsemesh.sparse.configs import ScoreConfig
from sparsemesh.sparse.problem import Scales, Scoring

_LEAST_FP8_COLUMNS = 32
"""The depth of an FP8 MMA."""


@with_fma
@triton.jit(do_not_specialize=["pages", "length", "position_stride", "first_pos", "queries"])
def score_kernel(
    q, q_strides, weights, weight_strides, cache, table, strides, table_strides, pages, length,
    positions, position_stride, first_pos, out, queries, scale,
    q_scales, q_scale_strides, key_scales, key_scale_strides,
    POOL: tl.constexpr, PAGE: tl.constexpr, ALL_HEADS: tl.constexpr, DIM: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, HEADS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Hold KEYS keys, and score them for up to QUERIES queries in turn.

    With scales, q and the keys are e4m3, or its bytes. Each dot starts from zero, and all that follows is in float32.
    """
    key_tiles, query_tiles = tl.cdiv(length, KEYS), tl.cdiv(queries, QUERIES)
    first_key, rest = tl.program_id(0) % key_tiles * KEYS, tl.program_id(0) // key_tiles
    first, sequence = rest % query_tiles * QUERIES, (rest // query_tiles).to(tl.int64)
    end, position = tl.minimum(first + QUERIES, queries), first_pos.to(tl.int64)
    if positions is not None:
        LIMIT: tl.constexpr = 2**40  # Beyond it nothing changes, and within it nothing overflows.
        position += tl.minimum(tl.maximum(tl.load(positions + sequence * position_stride).to(tl.int64), -LIMIT), LIMIT)

    places = first_key + tl.arange(0, KEYS)
    seen_from = (places.to(tl.int64) + 1) * POOL - 1 - position
    start = tl.minimum(tl.maximum(tl.min(seen_from), first), end).to(tl.int32)
    out += sequence * queries * length + places
    for blind in range(first, start):
        tl.store(out + tl.cast(blind, tl.int64) * length, -float("inf"), mask=places < length)

    page, row, found = locate(places, sequence, table, table_strides, pages, length, PAGE)
    keys = load_columns(cache + page * strides[0] + row * strides[1], found & (seen_from < end), 0, DIM, COLUMNS)
    if key_scales is not None:
        keys, own_scales = e4m3_operand(keys, True), key_scales + page * key_scale_strides[0]
        scale *= tl.load(own_scales + row * key_scale_strides[1], mask=found & (seen_from < end), other=0.0)
    for step in range(start, end):
        query = tl.cast(step, tl.int64)
        own_q = q + sequence * q_strides[0] + query * q_strides[1]
        own_weights = weights + sequence * weight_strides[0] + query * weight_strides[1]
        scores = tl.zeros((KEYS,), tl.float32)
        for first_head in range(0, ALL_HEADS, HEADS):
            heads = first_head + tl.arange(0, HEADS)
            tile = load_columns(own_q + heads.to(tl.int64) * q_strides[2], heads < ALL_HEADS, 0, DIM, COLUMNS)
            weight = tl.load(own_weights + heads, mask=heads < ALL_HEADS, other=0.0).to(tl.float32)
            if q_scales is not None:
                tile, factors = e4m3_operand(tile, True), q_scales + sequence * q_scale_strides[0]
                factors += query * q_scale_strides[1] + heads.to(tl.int64) * q_scale_strides[2]
                weight *= tl.load(factors, mask=heads < ALL_HEADS, other=0.0)
            terms = tl.maximum(dot(keys, tile.T), 0.0, propagate_nan=tl.PropagateNan.ALL) * weight
            if ALL_HEADS % HEADS:  # The zeros that stand for absent heads would turn an infinite key into NaN.
                terms = tl.where(heads < ALL_HEADS, terms, 0.0)
            scores += tl.sum(terms, 1)
        scores = tl.where(found & (seen_from <= query), scores * scale, -float("inf"))
        tl.store(out + query * length, scores, mask=places < length)


def index_scores(scoring: Scoring, out: Tensor, config: ScoreConfig, gpu: GPU, scales: Scales | None) -> None:
    """Fill `out`."""
    q, keys, weights, positions, first_pos, pool, scale = scoring
    batch, queries, heads, dim = q.shape
    columns = max(padded(dim), _LEAST_FP8_COLUMNS) if scales else padded(dim)
    scaling = (scales.q, scales.q.stride(), scales.keys, scales.keys.stride()) if scales else (None,) * 4
    if scales and not has_fp8_mma(gpu):
        q, keys = q.view(torch.uint8), keys._replace(pages=keys.pages.view(torch.uint8))
    score_kernel[(batch * triton.cdiv(queries, config.queries) * triton.cdiv(keys.length, config.keys),)](
        q, q.stride()[:3], weights, weights.stride()[:2], *describe(keys),
        positions, 0 if positions is None else positions.stride(0), first_pos, out, queries, scale, *scaling,
        POOL=pool, PAGE=page_size(keys), ALL_HEADS=heads, DIM=dim,
        QUERIES=config.queries, KEYS=config.keys, HEADS=min(padded(heads), config.keys, 64),
        COLUMNS=columns, num_warps=config.warps, num_stages=config.stages,
    )  # fmt: skip
