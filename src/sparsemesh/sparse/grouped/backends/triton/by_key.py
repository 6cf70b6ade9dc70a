"""The gradients of k and v. A program owns a tile of keys, and gathers the queries that see it.

The heads of several queries lie side by side in a step, so the GEMMs are full for any size of group.
"""

import triton
import triton.language as tl
from torch import Tensor

from sparsemesh.core.fma import with_fma
from sparsemesh.sparse.backends.triton.forward import LN_2
from sparsemesh.sparse.backends.triton.rows import dot, load_columns
from sparsemesh.sparse.configs import SCRATCH_BYTES
from sparsemesh.sparse.grouped.backends.triton.by_query import sizes_of, strided
from sparsemesh.sparse.grouped.backends.triton.inverting import invert
from sparsemesh.sparse.grouped.configs import InverseConfig, inverse_bytes
from sparsemesh.sparse.grouped.problem import Grouped
from sparsemesh.sparse.problem import chunks


@triton.jit
def _add(rows, wanted, acc, DIM: tl.constexpr):
    """No other program has these rows, so the sum repeats. Loading them would take as many registers as `acc`."""
    columns = tl.arange(0, acc.shape[1])
    tl.atomic_add(rows[:, None] + columns, acc, wanted[:, None] & (columns < DIM), "relaxed")


@with_fma
@triton.jit(do_not_specialize=["batch", "queries", "tokens"])
def grouped_kv_gradient_kernel(
    q, q_strides, k, k_strides, v, v_strides, bits, members, counts, grad_out, shifts, deltas, factors,
    grad_k, grad_v, batch, queries, tokens, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, LISTS: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr,
    KEYS: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    """Add to one tile of `grad_k` and `grad_v`, unless it is None. Early tiles have most queries, and start first."""
    number = tl.program_id(0).to(tl.int64)
    kv_head, sequence, tile = number % KV_HEADS, number // KV_HEADS % batch, number // KV_HEADS // batch
    listed = (sequence * LISTS + kv_head % LISTS) * tl.cdiv(tokens, KEYS) + tile
    count = tl.load(counts + listed)
    if count == 0:
        return
    places = tile * KEYS + tl.arange(0, KEYS)
    k += sequence * k_strides[0] + kv_head * k_strides[2] + places * k_strides[1]
    keys = load_columns(k, places < tokens, 0, DIM, COLUMNS)
    if grad_k is not None:
        v += sequence * v_strides[0] + kv_head * v_strides[2] + places * v_strides[1]
        values = load_columns(v, places < tokens, 0, DIM, COLUMNS)
    q += sequence * q_strides[0] + kv_head * GROUP * q_strides[2]
    first_head = (sequence * queries * KV_HEADS + kv_head) * GROUP
    grad_out, shifts, deltas = grad_out + first_head * DIM, shifts + first_head, deltas + first_head
    members += listed * queries
    words = bits + (listed * (KEYS // 32) + tl.arange(0, KEYS // 32)[:, None]) * queries
    every = tl.full((HEADS,), True, tl.int1)
    bit = (tl.full((KEYS,), 1, tl.int32) << tl.arange(0, KEYS) % 32)[:, None]

    acc_k, acc_v = tl.zeros((KEYS, COLUMNS), tl.float32), tl.zeros((KEYS, COLUMNS), tl.float32)
    for first in range(0, count * GROUP, HEADS):
        # The last query fills the last step up, and then sees no key. That spares every load its mask.
        slots = (first + tl.arange(0, HEADS)).to(tl.uint32)
        member, in_group = (slots // GROUP).to(tl.int32), (slots % GROUP).to(tl.int32)
        query = tl.load(members + tl.minimum(member, count - 1))
        own = query * (KV_HEADS * GROUP) + in_group
        offsets = query.to(tl.int64) * q_strides[1] + in_group.to(tl.int64) * q_strides[2]
        qs = load_columns(q + offsets, every, 0, DIM, COLUMNS)
        grad_outs = load_columns(grad_out + own.to(tl.int64) * DIM, every, 0, DIM, COLUMNS)
        spread = tl.where(member < count, tl.load(words + query), 0)
        spread = tl.broadcast_to(spread[:, None, :], (KEYS // 32, 32, HEADS))
        seen = (tl.reshape(spread, (KEYS, HEADS)) & bit) != 0
        exponents = dot(keys, qs.T) * (scale / LN_2) - tl.load(shifts + own)
        probs = tl.where(seen, tl.exp2(tl.minimum(exponents, 1.0)), 0.0)
        if factors is not None:
            probs *= tl.load(factors + first_head + own)
        if grad_v is not None:
            acc_v = dot(probs.to(qs.dtype), grad_outs, acc_v)
        if grad_k is not None:
            grad_logits = probs * (dot(values, grad_outs.T) - tl.load(deltas + own))
            acc_k = dot(tl.where(seen, grad_logits, 0.0).to(qs.dtype), qs, acc_k)

    rows = ((sequence * tokens + places) * KV_HEADS + kv_head) * DIM
    if grad_k is not None:
        _add(grad_k + rows, places < tokens, acc_k * scale, DIM)
    if grad_v is not None:
        _add(grad_v + rows, places < tokens, acc_v, DIM)


def kv_gradient(whole: Grouped, by_head: list[Tensor | None], grad_kv: Tensor, config: InverseConfig) -> None:
    """Fill `grad_kv`, in chunks of queries. `by_head` is the output's gradient, and what `query_gradient` gave."""
    tokens, kv_heads = whole.k.shape[1:3]
    grad_kv.zero_()
    # The second term keeps the heads of a chunk countable in 32 bits.
    bytes_each = max(inverse_bytes(whole.lists.shape[2], tokens, config.keys), whole.q.shape[2])
    for part in chunks(whole.q, bytes_each, SCRATCH_BYTES):
        call, (grad_k, grad_v) = whole.part(*part), grad_kv[:, part[0]]
        inverse, (batch, queries) = invert(call, config.keys), call.q.shape[:2]
        own = [each if each is None else each[part] for each in by_head]
        for grads in [(grad_k, None), (None, grad_v)] if config.apart else [(grad_k, grad_v)]:
            grouped_kv_gradient_kernel[(triton.cdiv(tokens, config.keys) * batch * kv_heads,)](
                *strided(call), *inverse, *own, *grads, batch, queries, tokens, call.scale,
                KEYS=config.keys, HEADS=config.heads, num_warps=config.warps, num_stages=config.stages, maxnreg=255,
                **sizes_of(call),
            )  # fmt: skip
        del inverse  # Before the next one is made.
