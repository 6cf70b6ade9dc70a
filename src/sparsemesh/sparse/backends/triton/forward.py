"""The forward pass of `sparse_attention`: flash attention over gathered rows, with the heads as the queries."""

import math

import triton
import triton.language as tl
from torch import Tensor

from sparsemesh.core.devices import GPU
from sparsemesh.core.fma import with_fma
from sparsemesh.sparse.backends.triton.merging import in_splits
from sparsemesh.sparse.backends.triton.rows import describe, dot, load_columns, locate, padded, page_size
from sparsemesh.sparse.configs import MOST_SPLITS, AttendConfig, count_splits
from sparsemesh.sparse.problem import Attention

LN_2 = tl.constexpr(math.log(2))


@with_fma
@triton.jit(do_not_specialize=["pages", "length", "queries", "k"])
def attend_kernel(
    q, q_strides, indices, index_strides, cache, table, strides, table_strides, pages, length,
    out, lse, queries, k, scale,
    PAGE: tl.constexpr, ALL_HEADS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    HEADS: tl.constexpr, KEYS: tl.constexpr, VALUE: tl.constexpr, REST: tl.constexpr,
):  # fmt: skip
    """Attend HEADS heads of one query to one split of its list. `out` is `[splits, batch, t_q, heads, VALUE_DIM]`."""
    HEAD_TILES: tl.constexpr = (ALL_HEADS + HEADS - 1) // HEADS
    row = (tl.program_id(0) // HEAD_TILES).to(tl.int64)
    sequence, query, heads = row // queries, row % queries, tl.program_id(0) % HEAD_TILES * HEADS + tl.arange(0, HEADS)
    q += sequence * q_strides[0] + query * q_strides[1] + heads.to(tl.int64) * q_strides[2]
    indices += sequence * index_strides[0] + query * index_strides[1]
    q_value = load_columns(q, heads < ALL_HEADS, 0, VALUE_DIM, VALUE)
    if DIM > VALUE_DIM:
        q_rest = load_columns(q, heads < ALL_HEADS, VALUE_DIM, DIM, REST)

    row_max = tl.full((HEADS,), -float("inf"), tl.float32)
    row_sum, acc = tl.zeros((HEADS,), tl.float32), tl.zeros((HEADS, VALUE), tl.float32)
    # Splits take tiles round-robin, so that a list that ends in many -1 is still divided evenly.
    for first in range(tl.program_id(1) * KEYS, k, tl.num_programs(1) * KEYS):
        slots = first + tl.arange(0, KEYS)
        places = tl.load(indices + slots, mask=slots < k, other=-1)
        page, in_page, found = locate(places, sequence, table, table_strides, pages, length, PAGE)
        rows = cache + page * strides[0] + in_page * strides[1]
        values = load_columns(rows, found, 0, VALUE_DIM, VALUE)
        logits = dot(q_value, values.T)
        if DIM > VALUE_DIM:
            logits = dot(q_rest, load_columns(rows, found, VALUE_DIM, DIM, REST).T, logits)
        logits = tl.where(found, logits * (scale / LN_2), -float("inf"))
        before, row_max = row_max, tl.maximum(row_max, tl.max(logits, 1))
        shift = tl.where(row_max == -float("inf"), 0.0, row_max)
        rescale, probs = tl.exp2(before - shift), tl.exp2(logits - shift[:, None])
        row_sum = row_sum * rescale + tl.sum(probs, 1)
        acc = dot(probs.to(values.dtype), values, acc * rescale[:, None])

    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    places = (tl.program_id(1).to(tl.int64) * (tl.num_programs(0) // HEAD_TILES) + row) * ALL_HEADS + heads
    columns = tl.arange(0, VALUE)
    wanted = (heads < ALL_HEADS)[:, None] & (columns < VALUE_DIM)
    tl.store(out + places[:, None] * VALUE_DIM + columns, acc / row_sum[:, None], mask=wanted)
    tl.store(lse + places, (row_max + tl.log2(row_sum)) * LN_2, mask=heads < ALL_HEADS)


def attend(attention: Attention, out: Tensor, lse: Tensor, config: AttendConfig, gpu: GPU) -> None:
    """Fill `out` and `lse`."""
    q, kv, indices, value_dim, scale = attention
    (batch, queries, heads, dim), k = q.shape, indices.shape[2]
    blocks = batch * queries * triton.cdiv(heads, config.heads)
    splits = count_splits(blocks, triton.cdiv(k, config.keys), config.resident * gpu.sms, MOST_SPLITS)
    with in_splits(out, lse, splits) as results:
        attend_kernel[blocks, splits](
            q, q.stride()[:3], indices, indices.stride()[:2], *describe(kv), *results, queries, k, scale,
            PAGE=page_size(kv), ALL_HEADS=heads, DIM=dim, VALUE_DIM=value_dim,
            HEADS=config.heads, KEYS=config.keys, VALUE=padded(value_dim), REST=padded(dim - value_dim),
            num_warps=config.warps, num_stages=config.stages,
        )  # fmt: skip
