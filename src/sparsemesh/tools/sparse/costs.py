"""Scoring and sparse attention, costed as their GPU kernels: the nearest row of a tuning table, scaled by FLOPs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsemesh.core.devices import GPU, TYPICAL_GPUS
from sparsemesh.core.fp8 import E4M3
from sparsemesh.selection.configs import SelectShape, bucket_of
from sparsemesh.sim.compute.meter import unmetered
from sparsemesh.sim.compute.roofline import Call, Charge, Charges, Context, kernel_seconds, matmul_rate, size_of
from sparsemesh.sim.compute.shapes import has_values
from sparsemesh.sim.mesh.topology import Device
from sparsemesh.sparse.configs import MOST_SPLITS, SCRATCH_BYTES, AttendShape, ScoreShape, count_splits, fuses_backward
from sparsemesh.sparse.menu import ATTEND, GRADIENT, SCORE
from sparsemesh.sparse.operators import SCORES_AT_ONCE
from sparsemesh.sparse.problem import KVCache, chunks
from sparsemesh.tools.selection.costs import selection_seconds
from sparsemesh.tools.sparse.grouped.costs import GROUPED_CHARGES
from sparsemesh.tuning.lookup import Op

_BACKWARD_FLOPS = 2.5
_HOPPER_HEADS = 64


def _gpu(device: Device) -> GPU:
    return TYPICAL_GPUS[device.tables or "portable"]


def _flops(op: Op[Any, Any], shape: Any) -> float:
    """Of a call of just this shape. The tuner's queries see every key."""
    if op is SCORE:
        return float(2 * shape.sequences * shape.queries * shape.keys * shape.heads * shape.dim)
    forward = 2 * shape.queries * shape.k * shape.heads * (shape.dim + shape.value_dim)
    return float(forward * (_BACKWARD_FLOPS if op is GRADIENT else 1))


def _seconds(op: Op[Any, Any], shape: Any, flops: float, rate: float, moved: int, context: Context) -> float:
    """A row's launch is not scaled."""
    device = context.device
    row = op.choose(shape, _gpu(device)).row if device.tables else None
    if row is None or "random" not in row["ms"]:
        context.note(f"no tuning table times this {op.name} on {device.name}, so it is costed by its roofline")
        return kernel_seconds(device, moved, flops / rate)
    work = max(row["ms"]["random"] / 1e3 - device.launch, 0)
    return float(device.launch + work * flops / _flops(op, op.shape_type(**row["shape"])))


def _first_positions(given: dict[str, Any], length: int, context: Context) -> Any:
    q, positions, first_pos, pool = (given[name] for name in ("q", "positions", "first_pos", "pool"))
    if positions is None:
        return np.full(len(q), first_pos)
    if not has_values(positions):
        context.note("first_pos has no values, so it assumed that the queries are the last of a full cache")
        return np.full(len(q), length * pool - q.shape[1])
    with unmetered():
        return np.broadcast_to(positions.numpy().astype(np.int64), len(q)) + first_pos


def _scoring(q: Tensor, firsts: Any, queries: int, length: int, pool: int, context: Context) -> Charge:
    """Of `queries` queries like q's from each first position. Only the visible pairs are work."""
    (heads, dim), size = q.shape[2:], q.element_size()
    if not (seen := np.clip((firsts[:, None] + np.arange(1, queries + 1)) // pool, 0, length)).size or not length:
        return Charge(0, 0)
    moved = (seen.size * heads + int(seen[:, -1].sum())) * dim * size + 4 * seen.size * (heads + length)
    shape = ScoreShape(len(firsts), bucket_of(queries), bucket_of(length), heads, dim, size)
    flops, device, dtype = 2 * int(seen.sum()) * heads * dim, context.device, q.dtype
    if dtype == E4M3:
        moved += 4 * (seen.size * heads + int(seen[:, -1].sum()))
        if not (device.tables and SCORE.choose(shape, _gpu(device)).row):
            context.note(f"no tuning table times index_scores in FP8 on {device.name}, so it gets the rate of 16 bits")
            shape, dtype = shape._replace(element_size=2), torch.bfloat16
    return Charge(_seconds(SCORE, shape, flops, matmul_rate(device, dtype), moved, context), moved)


def _index_scores(call: Call, context: Context) -> Charge:
    given = call.named
    q, length = given["q"], KVCache(given["keys"], given["page_table"]).length
    return _scoring(q, _first_positions(given, length, context), q.shape[1], length, given["pool"], context)


def _select_keys(call: Call, context: Context) -> Charge:
    """Scoring and selection for each of the operator's chunks. It holds one chunk's scores at a time."""
    given = call.named
    q, keys, table, pool, width = (given[name] for name in ("q", "keys", "page_table", "pool", "width"))
    whole, page = KVCache(keys, table).length, 1 if table is None else max(keys.shape[1], 1)
    all_firsts = _first_positions(given, whole, context)
    parts, seconds, moved, held = list(chunks(q, 4 * whole, SCORES_AT_ONCE)), 0.0, 0, 0
    for sequences, stretch in parts:
        firsts, queries = all_firsts[sequences] + stretch.start, len(range(q.shape[1])[stretch])
        visible = (given["first_pos"] + stretch.start + queries) // pool
        length = whole if given["positions"] is not None else min(-(-visible // page) * page, whole)
        rows, scoring = len(firsts) * queries, _scoring(q, firsts, queries, length, pool, context)
        passed = 4 * rows * (length + width)
        selecting = kernel_seconds(context.device, passed)
        if rows and length and (select_k := given["select_k"]):
            selecting = selection_seconds(SelectShape(rows, bucket_of(length), select_k), selecting, context)
        seconds, moved = seconds + scoring.seconds + selecting, moved + scoring.bytes + passed
        held = max(held, 4 * rows * (length + width * (len(parts) > 1)))
    return Charge(seconds, moved, held)


def _split_lists(queries: int, shape: AttendShape, device: Device) -> int:
    """About the bytes of the parts' results."""
    config = ATTEND.choose(shape, gpu := _gpu(device)).config
    heads = _HOPPER_HEADS if config.hopper else config.heads
    blocks, slots = queries * -(-shape.heads // heads), config.resident * gpu.sms
    parts = count_splits(blocks, -(-shape.k // config.keys), slots, MOST_SPLITS)
    return 0 if parts == 1 else 4 * parts * queries * shape.heads * (shape.value_dim + 1)


def _attention(call: Call, context: Context) -> Charge:
    """Every index is taken to be valid, and its row to come from memory."""
    device, given, backward = context.device, call.named, call.name == GRADIENT.name
    q, kv, indices, value_dim = (given[name] for name in ("q", "kv", "indices", "value_dim"))
    (batch, length, heads, dim), k, size = q.shape, indices.shape[2], q.element_size()
    queries, op = batch * length, GRADIENT if backward else ATTEND
    moved = sum(size_of(each) for each in call.inputs if each is not kv) + sum(map(size_of, call.outputs))
    if not (queries and k and kv.numel()):
        return Charge(kernel_seconds(device, moved), moved)
    exact = AttendShape(queries, k, heads, dim, value_dim, size)
    shape, adds = exact._replace(queries=bucket_of(queries)), backward and given["needed"][1]
    moved += queries * k * dim * (size + 4 * adds)
    if backward:
        is_fused = all(given["needed"]) and fuses_backward(heads) and op.choose(shape, _gpu(device)).config.hopper
        scratch = 0 if is_fused else k * (16 + (1 + adds) * heads * size)
        at_once = min(queries, max(SCRATCH_BYTES // (k * (16 + 2 * heads * size)), 1))
        held = at_once * scratch + 4 * kv.numel() * (adds and size < 4)
    else:
        held = _split_lists(queries, shape, device)
    rate = device.attention if size <= 2 else device.matmul_32bit
    return Charge(_seconds(op, shape, _flops(op, exact), rate, moved, context), moved, held)


def _loss(call: Call, context: Context) -> Charge:
    """Of the indexer, by its roofline. Every index is taken to be valid, and its rows to come from memory."""
    given, device = call.named, context.device
    index_q, slots = given["index_q"], given["indices"].numel()
    (heads, dim), size = index_q.shape[2:], index_q.element_size()
    if "q" in given:
        products, gathered = heads * dim + given["q"].shape[2:].numel(), size * (dim + given["q"].shape[3])
    else:
        products, gathered = 3 * heads * dim, (size + 4) * dim
    moved = sum(map(size_of, (*call.inputs, *call.outputs))) + slots * gathered
    context.note("no tuning table times indexer_loss, so it is costed by its roofline")
    return Charge(kernel_seconds(device, moved, 2 * slots * products / matmul_rate(device, index_q.dtype)), moved)


CHARGES: Charges = {
    "indexer_loss": _loss,
    "indexer_loss_backward": _loss,
    SCORE.name: _index_scores,
    "select_keys": _select_keys,
    ATTEND.name: _attention,
    GRADIENT.name: _attention,
    **GROUPED_CHARGES,
}
"""`pool_keys` and `quantize_index` are one pass over their tensors, as any op is."""
