"""The steps of the loss. What a kernel sums over is on its matmul's columns, and so almost within a thread."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor, are_deterministic_algorithms_enabled

from sparsemesh.core.fma import with_fma
from sparsemesh.sparse.backends.triton.rows import dot, load_columns, padded
from sparsemesh.sparse.configs import SCRATCH_BYTES
from sparsemesh.sparse.loss.menu import LossConfig
from sparsemesh.sparse.loss.problem import Flow, Student, Teacher
from sparsemesh.sparse.problem import add_rows, chunks

LOG2_E = tl.constexpr(math.log2(math.e))
PRESCALE = tl.constexpr(2.0**14)
"""A slope is at most 1, and most are far less. This moves them up into float16's normal range."""


@triton.jit
def _listed(indices, row, slots, queries, tokens, k):
    """The rows that some slots of a query's list name, counted over all sequences, and which of them exist."""
    places = tl.load(indices + row * k + slots, mask=slots < k, other=-1)
    return row // queries * tokens + places, (places >= 0) & (places < tokens)


@with_fma
@triton.jit(do_not_specialize=["queries", "tokens", "k"])
def mass_kernel(
    q, kv, lse, indices, out, queries, tokens, k, scale,
    ALL_HEADS: tl.constexpr, DIM: tl.constexpr, KEYS: tl.constexpr, HEADS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """For KEYS slots of one query, recompute the attention probabilities and sum them over the heads."""
    tiles = tl.cdiv(k, KEYS)
    row, slots = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * KEYS + tl.arange(0, KEYS)
    places, found = _listed(indices, row, slots, queries, tokens, k)
    mass = tl.zeros((KEYS,), tl.float32)
    for first_head in range(0, ALL_HEADS, HEADS):
        heads = first_head + tl.arange(0, HEADS)
        wanted, own = heads < ALL_HEADS, row * ALL_HEADS + heads
        logits = tl.zeros((KEYS, HEADS), tl.float32)
        for first in range(0, DIM, DEPTH):
            keys = load_columns(kv + places * DIM, found, first, DIM, DEPTH)
            logits = dot(keys, load_columns(q + own * DIM, wanted, first, DIM, DEPTH).T, logits)
        mass += tl.sum(tl.exp2((logits * scale - tl.load(lse + own, wanted, other=float("inf"))) * LOG2_E), 1)
    tl.store(out + row * k + slots, tl.where(found, mass, 0.0), slots < k)


@triton.jit
def _index_heads(q, weights, ALL_HEADS: tl.constexpr, DIM: tl.constexpr, HEADS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's query, the numbers of its heads among all queries', which exist, and their q and weights."""
    row, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    wanted, own = heads < ALL_HEADS, row * ALL_HEADS + heads
    tile = load_columns(q + own * DIM, wanted, 0, DIM, COLUMNS)
    return row, own, wanted, tile, tl.load(weights + own, wanted, other=0.0)


@with_fma
@triton.jit(do_not_specialize=["queries", "tokens", "k"])
def listed_score_kernel(
    q, keys, weights, indices, out, queries, tokens, k, scale,
    ALL_HEADS: tl.constexpr, DIM: tl.constexpr, KEYS: tl.constexpr, HEADS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Score one query's list with HEADS of its heads. `out` is `[tiles of heads, batch, t_q, k]`."""
    row, _, _, tile, weight = _index_heads(q, weights, ALL_HEADS, DIM, HEADS, COLUMNS)
    out += (tl.program_id(1).to(tl.int64) * tl.num_programs(0) + row) * k
    for first in range(0, k, KEYS):
        slots = first + tl.arange(0, KEYS)
        places, found = _listed(indices, row, slots, queries, tokens, k)
        logits = dot(load_columns(keys + places * DIM, found, 0, DIM, COLUMNS), tile.T)
        score = tl.sum(tl.maximum(logits, 0.0, propagate_nan=tl.PropagateNan.ALL) * weight, 1) * scale
        tl.store(out + slots, tl.where(found, score, -float("inf")), slots < k)


@with_fma
@triton.jit(do_not_specialize=["queries", "tokens", "k"])
def index_gradient_kernel(
    q, keys, weights, indices, grad_loss, slopes, grad_q, grad_weights, grad_keys, targets, queries, tokens, k, scale,
    ALL_HEADS: tl.constexpr, DIM: tl.constexpr, KEYS: tl.constexpr, HEADS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """All three gradients from HEADS heads of one query. With `targets`, each slot has a row of `grad_keys` to itself.

    Only the slopes, where the relu passes them, are rounded for the matmuls. The loss's gradient and the size of the
    weights come afterwards, in float32, so that neither can underflow.
    """
    row, own, wanted, tile, weight = _index_heads(q, weights, ALL_HEADS, DIM, HEADS, COLUMNS)
    factor, largest = tl.load(grad_loss + row) * scale / PRESCALE, tl.maximum(tl.max(tl.abs(weight)), 1e-30)
    weighted = (tile * (weight / largest)[:, None]).to(tile.dtype)
    columns = tl.arange(0, COLUMNS)
    for_q, for_weight = tl.zeros((HEADS, COLUMNS), tl.float32), tl.zeros((HEADS,), tl.float32)
    for first in range(0, k, KEYS):
        slots = first + tl.arange(0, KEYS)
        places, found = _listed(indices, row, slots, queries, tokens, k)
        rows = load_columns(keys + places * DIM, found, 0, DIM, COLUMNS)
        slope = tl.load(slopes + row * k + slots, slots < k, other=0.0) * PRESCALE
        logits = dot(tile, rows.T)
        passed = tl.where(logits > 0, slope, 0.0)
        for_weight += tl.sum(passed * logits, 1)
        rounded = passed.to(tile.dtype)
        for_q = dot(rounded, rows, for_q)
        grad = dot(rounded.T, weighted) * (factor * largest)
        if targets is None:
            tl.atomic_add(
                grad_keys + places[:, None] * DIM + columns, grad, found[:, None] & (columns < DIM), "relaxed"
            )
        else:
            apart = (tl.program_id(1).to(tl.int64) * tl.num_programs(0) + row) * k + slots
            tl.store(targets + apart, tl.where(found, places, -1), slots < k)
            tl.store(grad_keys + apart[:, None] * DIM + columns, grad, (slots < k)[:, None] & (columns < DIM))
    tl.store(grad_weights + own, for_weight * factor, wanted)
    for_q *= (weight * factor)[:, None]
    tl.store(grad_q + own[:, None] * DIM + columns, for_q, wanted[:, None] & (columns < DIM))


def masses(teacher: Teacher, indices: Tensor, config: LossConfig) -> Tensor:
    """`[batch, t_q, k]`: each slot's attention probabilities, summed over the heads."""
    q, kv, lse, scale = teacher
    (batch, queries, heads, dim), k, out = q.shape, indices.shape[2], lse.new_empty(indices.shape)
    mass_kernel[(batch * queries * triton.cdiv(k, config.keys),)](
        q, kv, lse, indices, out, queries, kv.shape[1], k, scale,
        ALL_HEADS=heads, DIM=dim, KEYS=config.keys, HEADS=min(config.heads, padded(heads)), DEPTH=config.depth,
        num_warps=config.warps, num_stages=config.stages,
    )  # fmt: skip
    return out


def _head_tiles(student: Student, config: LossConfig) -> int:
    return -(-student.q.shape[2] // config.index_heads)


def _launch(kernel: triton.JITFunction, student: Student, config: LossConfig, *tensors: Tensor | None) -> None:
    """One program for each query and tile of the indexer's heads."""
    q, keys, weights, indices, scale = student
    batch, queries, heads, dim = q.shape
    kernel[batch * queries, _head_tiles(student, config)](
        q, keys, weights, indices, *tensors, queries, keys.shape[1], indices.shape[2], scale,
        ALL_HEADS=heads, DIM=dim, KEYS=config.index_keys, HEADS=min(config.index_heads, padded(heads)),
        COLUMNS=padded(dim), num_warps=config.index_warps, num_stages=config.index_stages,
    )  # fmt: skip


def scores(student: Student, config: LossConfig) -> Tensor:
    """`[batch, t_q, k]`, with -inf in the slots that name no key."""
    out = student.weights.new_empty(_head_tiles(student, config), *student.indices.shape)
    _launch(listed_score_kernel, student, config, out)
    return out[0] if len(out) == 1 else out.sum(0)


def gradients(student: Student, flow: Flow, config: LossConfig) -> None:
    """Fill those of q and the weights, and add to that of the keys."""
    if not are_deterministic_algorithms_enabled():
        _launch(index_gradient_kernel, student, config, *flow, None)
        return
    tiles, dim = _head_tiles(student, config), student.q.shape[3]
    for part in chunks(student.q, tiles * student.indices.shape[2] * (8 + 4 * dim), SCRATCH_BYTES):
        own, (*by_query, grad_keys) = student.part(*part), flow.part(*part)
        targets = own.indices.new_empty(tiles * own.indices.numel(), dtype=torch.int64)
        rows = grad_keys.new_empty(len(targets), dim)
        _launch(index_gradient_kernel, own, config, *by_query, rows, targets)
        add_rows(grad_keys, targets, rows)
