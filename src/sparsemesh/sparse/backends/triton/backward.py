"""The backward pass of `sparse_attention`, as three plain GEMMs for each query, a chunk of queries at a time.

The first writes the attention probabilities and the logits' gradient to scratch memory, and the others read them. One
fused kernel would have to hold q, dout and dq on chip, which leaves room for few heads. Here a tile spans up to 128, so
a row of the KV cache is gathered, and its gradient added, once for all of them.
"""

import math

import torch
import triton
import triton.language as tl
from torch import are_deterministic_algorithms_enabled

from sparsemesh.core.fma import with_fma
from sparsemesh.sparse.backends.triton.rows import describe, dot, load_columns, locate, padded, page_size
from sparsemesh.sparse.configs import LARGE_LSE, SCRATCH_BYTES, GradientConfig
from sparsemesh.sparse.problem import Attention, Gradients, add_rows, chunks

LOG2_E = tl.constexpr(math.log2(math.e))


@with_fma
@triton.jit(do_not_specialize=["pages", "length", "queries", "page_rows"])
def prepare_kernel(
    indices, index_strides, cache, table, strides, table_strides, pages, length, out, grad_out, grad_lse,
    sources, targets, deltas, queries, k, page_rows,
    PAGE: tl.constexpr, ALL_HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, VALUE: tl.constexpr,
):  # fmt: skip
    """For one query, find each slot's offset in the KV cache and its row of the gradient, or -1, and each head's delta.

    As in FlashAttention, delta is the mean of the probabilities' gradients, `dout · out`, here less that of the lse.
    """
    row = tl.program_id(0).to(tl.int64)
    sequence = row // queries
    indices += sequence * index_strides[0] + row % queries * index_strides[1]
    for first in range(tl.program_id(1) * 256, k, tl.num_programs(1) * 256):
        slots = first + tl.arange(0, 256)
        places = tl.load(indices + slots, mask=slots < k, other=-1)
        page, in_page, found = locate(places, sequence, table, table_strides, pages, length, PAGE)
        tl.store(sources + row * k + slots, tl.where(found, page * strides[0] + in_page * strides[1], -1), slots < k)
        tl.store(targets + row * k + slots, tl.where(found, page * page_rows + in_page, -1), slots < k)
    heads = tl.program_id(1) * 8 + tl.arange(0, 8)
    wanted, heads = heads < ALL_HEADS, row * ALL_HEADS + heads
    outs = load_columns(out + heads * VALUE_DIM, wanted, 0, VALUE_DIM, VALUE).to(tl.float32)
    mean = tl.sum(outs * load_columns(grad_out + heads * VALUE_DIM, wanted, 0, VALUE_DIM, VALUE).to(tl.float32), 1)
    tl.store(deltas + heads, mean - tl.load(grad_lse + heads, wanted), wanted)


@triton.jit
def _rows_at(cache, sources, slots, k, ALIGNMENT: tl.constexpr):
    offsets = tl.load(sources + slots, mask=slots < k, other=-1)
    return cache + tl.multiple_of(offsets, ALIGNMENT), offsets >= 0


@triton.jit
def _tile(rows, columns):
    """This program's query, and the numbers of its tile among `rows` by `columns`."""
    tile = tl.program_id(0)
    return (tile // (rows * columns)).to(tl.int64), tile // columns % rows, tile % columns


@triton.jit
def _logits(rows, found, q, grad_out, own, wanted, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, DEPTH: tl.constexpr):
    """The keys times q, and times dout: a tile of the logits before their scale, and of the probabilities' gradient."""
    logits = tl.zeros((rows.shape[0], own.shape[0]), tl.float32)
    grad_probs = tl.zeros_like(logits)
    for first in range(0, DIM, DEPTH):
        keys = load_columns(rows, found, first, DIM, DEPTH)
        logits = dot(keys, load_columns(q + own * DIM, wanted, first, DIM, DEPTH).T, logits)
        grad_probs = dot(keys, load_columns(grad_out + own * VALUE_DIM, wanted, first, VALUE_DIM, DEPTH).T, grad_probs)
    return logits, grad_probs


@with_fma
@triton.jit(do_not_specialize=["k"])
def normalize_kernel(
    q, cache, sources, grad_out, lse, grad_lse, tops, shifts, deltas, k, scale,
    ALL_HEADS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, ALIGNMENT: tl.constexpr,
    KEYS: tl.constexpr, HEADS: tl.constexpr, DEPTH: tl.constexpr, LARGE: tl.constexpr,
):  # fmt: skip
    """For some heads of one query, write what makes a probability `exp((logit - top) * scale - shift)`.

    That is 0 and the lse, unless one lse is LARGE. Then the softmax and the deltas are taken anew, from logits
    that are summed as `probabilities_kernel`'s are, so that the two see the same bits.
    """
    row, _, head_tile = _tile(1, (ALL_HEADS + HEADS - 1) // HEADS)
    heads = head_tile * HEADS + tl.arange(0, HEADS)
    wanted, own = heads < ALL_HEADS, row * ALL_HEADS + heads
    top, shift = tl.zeros((HEADS,), tl.float32), tl.load(lse + own, wanted, other=0.0)
    shift = tl.where(shift == -float("inf"), 0.0, shift)
    if tl.max(tl.abs(shift)) > LARGE:
        delta = tl.load(deltas + own, wanted, other=0.0)
        row_max = tl.full((HEADS,), -float("inf"), tl.float32)
        row_sum, excess = tl.zeros((HEADS,), tl.float32), tl.zeros((HEADS,), tl.float32)
        for first in range(0, k, KEYS):
            rows, found = _rows_at(cache, sources + row * k, first + tl.arange(0, KEYS), k, ALIGNMENT)
            logits, grad_probs = _logits(rows, found, q, grad_out, own, wanted, DIM, VALUE_DIM, DEPTH)
            logits = tl.where(found[:, None], logits, -float("inf"))
            before, row_max = row_max, tl.maximum(row_max, tl.max(logits, 0))
            top = tl.where(row_max == -float("inf"), 0.0, row_max)
            rescale, prob = tl.exp((before - top) * scale), tl.exp((logits - top) * scale)
            row_sum = row_sum * rescale + tl.sum(prob, 0)
            excess = excess * rescale + tl.sum(prob * (grad_probs - delta), 0)
        shift = tl.log(row_sum)
        tl.debug_barrier()  # Several threads have read each delta.
        tl.store(deltas + own, delta + excess / row_sum - tl.load(grad_lse + own, wanted, other=0.0), wanted)
    tl.store(tops + own, top, wanted)
    tl.store(shifts + own, shift, wanted)


@with_fma
@triton.jit(do_not_specialize=["k"])
def probabilities_kernel(
    q, cache, sources, grad_out, tops, shifts, deltas, probs, grad_logits, k, scale,
    ALL_HEADS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, ALIGNMENT: tl.constexpr,
    KEYS: tl.constexpr, HEADS: tl.constexpr, DEPTH: tl.constexpr, PRESCALE: tl.constexpr,
):  # fmt: skip
    """Write one tile of `probs` and of `grad_logits`, both `[queries, k, heads]`. The latter is times PRESCALE."""
    row, key_tile, head_tile = _tile(tl.cdiv(k, KEYS), (ALL_HEADS + HEADS - 1) // HEADS)
    slots, heads = key_tile * KEYS + tl.arange(0, KEYS), head_tile * HEADS + tl.arange(0, HEADS)
    rows, found = _rows_at(cache, sources + row * k, slots, k, ALIGNMENT)
    wanted, own = heads < ALL_HEADS, row * ALL_HEADS + heads
    logits, grad_probs = _logits(rows, found, q, grad_out, own, wanted, DIM, VALUE_DIM, DEPTH)

    top, shift = tl.load(tops + own, wanted, other=0.0), tl.load(shifts + own, wanted, other=0.0)
    prob = tl.exp2((tl.where(found[:, None], logits - top, -float("inf")) * scale - shift) * LOG2_E)
    grad = tl.where(found[:, None], prob * (grad_probs - tl.load(deltas + own, wanted, other=0.0)), 0.0)
    places, inside = (row * k + slots)[:, None] * ALL_HEADS + heads, (slots < k)[:, None] & wanted
    tl.store(grad_logits + places, grad * PRESCALE, inside)
    if probs is not None:
        tl.store(probs + places, prob, inside)


@with_fma
@triton.jit(do_not_specialize=["k"])
def query_gradient_kernel(
    grad_logits, cache, sources, grad_lse, grad_q, k, scale,
    ALL_HEADS: tl.constexpr, DIM: tl.constexpr, ALIGNMENT: tl.constexpr, FIRST: tl.constexpr, END: tl.constexpr,
    HEADS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PRESCALE: tl.constexpr,
):  # fmt: skip
    """Write one tile of `grad_logitsᵀ @ rows`, among the columns from FIRST to END.

    A head's `grad_logits` should sum to its `grad_lse`. They miss that by the rounding of `out`, and whatever all keys
    have in common would magnify the miss. So the miss times the mean key is taken off.
    """
    row, head_tile, column_tile = _tile((ALL_HEADS + HEADS - 1) // HEADS, (END - FIRST + COLUMNS - 1) // COLUMNS)
    first_column, acc = FIRST + column_tile * COLUMNS, tl.zeros((HEADS, COLUMNS), tl.float32)
    ones, count = tl.full((DEPTH, 16), 1, tl.float32).to(cache.dtype.element_ty), tl.zeros((DEPTH,), tl.int32)
    grad_sums, key_sums = tl.zeros((HEADS, 16), tl.float32), tl.zeros((COLUMNS, 16), tl.float32)
    for first in range(0, k, DEPTH):
        slots = first + tl.arange(0, DEPTH)
        rows, found = _rows_at(cache, sources + row * k, slots, k, ALIGNMENT)
        grads = load_columns(
            grad_logits + (row * k + slots) * ALL_HEADS, slots < k, head_tile * HEADS, ALL_HEADS, HEADS
        )
        keys = load_columns(rows, found, first_column, END, COLUMNS)
        acc, grad_sums, key_sums = (dot(grads.T, keys, acc), dot(grads.T, ones, grad_sums), dot(keys.T, ones, key_sums))
        count += found
    heads, columns = head_tile * HEADS + tl.arange(0, HEADS), first_column + tl.arange(0, COLUMNS)
    own, count = row * ALL_HEADS + heads, tl.sum(count)
    miss = tl.max(grad_sums, 1) - PRESCALE * tl.load(grad_lse + own, (heads < ALL_HEADS) & (count > 0), other=0.0)
    acc -= miss[:, None] * (tl.max(key_sums, 1) / tl.maximum(count, 1))
    tl.store(grad_q + own[:, None] * DIM + columns, acc * scale, (heads < ALL_HEADS)[:, None] & (columns < END))


@triton.jit
def _over_heads(
    acc, factors, wanted, matrix, first_column,
    ALL_HEADS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    for first in range(0, ALL_HEADS, DEPTH):
        heads = first + tl.arange(0, DEPTH)
        right = load_columns(matrix + heads * WIDTH, heads < ALL_HEADS, first_column, WIDTH, COLUMNS)
        acc = dot(load_columns(factors, wanted, first, ALL_HEADS, DEPTH), right, acc)
    return acc


@with_fma
@triton.jit(do_not_specialize=["k"])
def kv_gradient_kernel(
    probs, grad_logits, q, grad_out, targets, grad_kv, k, scale,
    ALL_HEADS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, FIRST: tl.constexpr, END: tl.constexpr,
    KEYS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Add one tile of `grad_logits @ q + probs @ dout` to its rows. Without `targets`, each slot has its own row."""
    row, key_tile, column_tile = _tile(tl.cdiv(k, KEYS), (END - FIRST + COLUMNS - 1) // COLUMNS)
    slots, first_column = key_tile * KEYS + tl.arange(0, KEYS), FIRST + column_tile * COLUMNS
    wanted, slots, acc = slots < k, row * k + slots, tl.zeros((KEYS, COLUMNS), tl.float32)
    q, grad_out = q + row * ALL_HEADS * DIM, grad_out + row * ALL_HEADS * VALUE_DIM
    acc = _over_heads(acc, grad_logits + slots * ALL_HEADS, wanted, q, first_column, ALL_HEADS, DIM, COLUMNS, DEPTH)
    acc *= scale
    if FIRST < VALUE_DIM:
        probs += slots * ALL_HEADS
        acc = _over_heads(acc, probs, wanted, grad_out, first_column, ALL_HEADS, VALUE_DIM, COLUMNS, DEPTH)

    columns = first_column + tl.arange(0, COLUMNS)
    if targets is None:
        tl.store(grad_kv + slots[:, None] * DIM + columns, acc, wanted[:, None] & (columns < END))
    else:
        rows = tl.load(targets + slots, wanted, other=-1)
        tl.atomic_add(grad_kv + rows[:, None] * DIM + columns, acc, (rows >= 0)[:, None] & (columns < END), "relaxed")


def _chunk_backward(attention: Attention, gradients: Gradients, config: GradientConfig, in_order: bool) -> None:
    (_, kv, indices, value_dim, scale), q = attention, attention.q.contiguous()
    out, lse, grad_out, grad_lse, grad_q, grad_kv = gradients
    (batch, queries, heads, dim), k = q.shape, indices.shape[2]
    rows = batch * queries
    sources, targets = indices.new_empty(2, rows, k, dtype=torch.int64)
    tops, shifts, deltas = (torch.empty_like(lse) for _ in range(3))
    grad_logits = q.new_empty(rows, k, heads)
    probs = None if grad_kv is None else torch.empty_like(grad_logits)
    grad_rows = lse.new_empty(batch, queries, k, dim) if in_order else None

    sizes = {"ALL_HEADS": heads, "DIM": dim, "num_warps": config.warps, "num_stages": config.stages}
    # So that the scale costs float16 no range, a large one is applied before the rounding, and a small one after it.
    prescale = 2.0 ** math.floor(math.log2(scale)) if q.dtype == torch.float16 and scale > 1 else 1.0
    rest = scale / prescale
    alignment = math.gcd(16, *kv.pages.stride()[:2])
    head_tile = min(config.heads, padded(heads))
    head_tiles, key_tiles = triton.cdiv(heads, head_tile), triton.cdiv(k, config.keys)
    prepare_kernel[rows, triton.cdiv(heads, 8)](
        indices, indices.stride()[:2], *describe(kv), out, grad_out, grad_lse, sources, targets, deltas,
        queries, k, kv.pages.shape[1],
        PAGE=page_size(kv), ALL_HEADS=heads, VALUE_DIM=value_dim, VALUE=padded(value_dim),
    )  # fmt: skip
    tiles = {"VALUE_DIM": value_dim, "ALIGNMENT": alignment, "KEYS": config.keys, "DEPTH": config.depth, **sizes}
    few_heads = min(head_tile, 32)  # More would spill.
    normalize_kernel[(rows * triton.cdiv(heads, few_heads),)](
        q, kv.pages, sources, grad_out, lse, grad_lse, tops, shifts, deltas, k, scale,
        HEADS=few_heads, LARGE=LARGE_LSE[q.element_size()], **tiles,
    )  # fmt: skip
    probabilities_kernel[(rows * key_tiles * head_tiles,)](
        q, kv.pages, sources, grad_out, tops, shifts, deltas, probs, grad_logits, k, scale,
        HEADS=head_tile, PRESCALE=prescale, **tiles,
    )  # fmt: skip
    # The value's columns and the others get tiles of their own, so that neither is padded to the other's width.
    for first, end in [(0, value_dim), (value_dim, dim)][: 1 + (dim > value_dim)]:
        columns = min(config.columns, padded(end - first))
        column_tiles, span = triton.cdiv(end - first, columns), {"FIRST": first, "END": end, "COLUMNS": columns}
        if grad_q is not None:
            query_gradient_kernel[(rows * head_tiles * column_tiles,)](
                grad_logits, kv.pages, sources, grad_lse, grad_q, k, rest,
                ALIGNMENT=alignment, HEADS=head_tile, DEPTH=config.depth, PRESCALE=prescale, **span, **sizes,
            )  # fmt: skip
        if grad_kv is not None:
            kv_gradient_kernel[(rows * key_tiles * column_tiles,)](
                probs, grad_logits, q, grad_out, *((None, grad_rows) if in_order else (targets, grad_kv)), k, rest,
                VALUE_DIM=value_dim, KEYS=config.keys, DEPTH=min(config.depth, padded(heads)), **span, **sizes,
            )  # fmt: skip
    if grad_kv is not None and grad_rows is not None:
        add_rows(grad_kv, targets.flatten(), grad_rows.flatten(0, 2))


def must_add_in_order(gradients: Gradients) -> bool:
    """Whether atomics are ruled out."""
    return gradients.grad_kv is not None and are_deterministic_algorithms_enabled()


def attend_backward(attention: Attention, gradients: Gradients, config: GradientConfig) -> None:
    """Fill `grad_q` and `grad_kv`."""
    q, k, in_order = attention.q, attention.indices.shape[2], must_add_in_order(gradients)
    if gradients.grad_kv is not None:
        gradients.grad_kv.zero_()
    bytes_each = k * (16 + 2 * q.shape[2] * q.element_size() + 4 * q.shape[3] * in_order)
    for part in chunks(q, bytes_each, SCRATCH_BYTES):
        _chunk_backward(attention.part(*part), gradients.part(*part, attention.kv.table is not None), config, in_order)
