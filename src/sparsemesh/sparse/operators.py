"""Each op as a torch operator. They are opaque to `torch.compile`, so the choice of a config guards on nothing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, are_deterministic_algorithms_enabled

from sparsemesh.core.backends import kernels_run, launching, without_autocast
from sparsemesh.core.devices import gpu_of
from sparsemesh.core.fp8 import E4M3
from sparsemesh.core.graphs import prepare_cublas
from sparsemesh.core.operators import define_operator
from sparsemesh.selection.configs import bucket_of
from sparsemesh.selection.operators import select
from sparsemesh.selection.problem import MAX_TOKENS
from sparsemesh.sparse import reference
from sparsemesh.sparse.backends.torch import attend, attend_backward, score
from sparsemesh.sparse.configs import AttendShape, PoolShape, ScoreShape
from sparsemesh.sparse.menu import ATTEND, GRADIENT, POOL, SCORE
from sparsemesh.sparse.problem import (
    WIDEST_INDEX_KEY,
    WIDEST_REST,
    WIDEST_VALUE,
    Attention,
    Gradients,
    KVCache,
    Scales,
    Scoring,
    chunks,
)
from sparsemesh.tuning.lookup import Op

SCORES_AT_ONCE = 2**29
"""The bytes of scores that `select_keys` holds."""
_MANY_QUERIES = 4096
_ROUNDED_AT_ONCE = 2**24
"""Values. Rounding takes three float32 copies of them."""

_SCORING = (
    "Tensor q, Tensor keys, Tensor? page_table, Tensor weights, Tensor? positions, SymInt first_pos, int pool, "
    "float scale, Tensor? q_scales=None, Tensor? key_scales=None"
)
_ATTENTION = "Tensor q, Tensor kv, Tensor? page_table, Tensor indices, int value_dim, float scale"


def run_op(
    op: Op[Any, Any], shape: Any, like: Tensor, in_torch: Callable[[], object], *work: Any, unfit: str | None = None,
    **options: Any,
) -> Any:  # fmt: skip
    """Give `work` to the function of `dispatch` that has the op's name, or if no kernel runs, call `in_torch`."""
    device = like.device
    if kernels_run(op.name, device, like.dtype, unfit):
        from sparsemesh.sparse import dispatch

        gpu = gpu_of(device)
        with launching(device):
            return op.run(partial(getattr(dispatch, op.name), *work, gpu=gpu, **options), shape, gpu)
    op.from_environment()  # A malformed setting should show on the laptop, not first on the cluster.
    prepare_cublas(like)
    with without_autocast(device):
        return in_torch()


def run_attention(
    op: Op[Any, Any], shape: Any, in_torch: Callable[..., None], call: Any, out: Tensor, lse: Tensor, unfit: str | None
) -> tuple[Tensor, Tensor]:
    """Fill `out` and `lse`, and return them. With no `shape` there is nothing to attend to."""
    if shape is None:
        return out.zero_(), lse.fill_(-torch.inf)
    # A query keeps its bits in any batch if neither the config nor the splits of its list follow the batch.
    if is_invariant := are_deterministic_algorithms_enabled():
        shape = shape._replace(queries=_MANY_QUERIES)
    run_op(op, shape, out, partial(in_torch, call, out, lse), call, out, lse, unfit=unfit, may_split=not is_invariant)
    return out, lse


def by_rows(tensor: Tensor) -> Tensor:
    """With its last dimension contiguous."""
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)


def _cache(name: str, pages: Tensor, table: Tensor | None, pool: int = 1) -> KVCache:
    """Outside the operator the limit would be a guard."""
    cache = KVCache(by_rows(pages), table)
    if cache.length * pool > MAX_TOKENS:
        raise ValueError(f"{name} has room for {cache.length * pool} tokens a sequence, and the limit is 2**30: cut it")
    return cache


def _new_pooled(keys: Tensor, gate: Tensor, bias: Tensor) -> Tensor:
    return keys.new_empty(keys.shape[0], keys.shape[1] // bias.shape[0], keys.shape[2])


def _pool_keys(keys: Tensor, gate: Tensor, bias: Tensor) -> Tensor:
    out = _new_pooled(keys, gate, bias)
    if out.numel():
        shape, given = PoolShape(bucket_of(out.shape[0] * out.shape[1]), *bias.shape), (keys, gate, bias)
        run_op(POOL, shape, keys, lambda: out.copy_(reference.pool_keys(*given)), *map(by_rows, given), out)
    return out


def _new_quantized(x: Tensor, hadamard: bool) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=E4M3), x.new_empty(x.shape[:-1], dtype=torch.float32)


def _quantize_index(x: Tensor, hadamard: bool) -> tuple[Tensor, Tensor]:
    """Plain PyTorch on every device. Outside an operator, `torch.compile` would ask Triton for e4m3 on sm_80 too."""
    (codes, scales), dim = _new_quantized(x, hadamard), x.shape[-1]
    rows, step = x.reshape(-1, dim), max(_ROUNDED_AT_ONCE // dim, 1)
    if hadamard:
        prepare_cublas(x)
    with without_autocast(x.device):
        for part in (slice(first, first + step) for first in range(0, len(rows), step)):
            codes.view(-1, dim)[part], scales.view(-1)[part] = reference.quantize_index(rows[part], hadamard=hadamard)
    return codes, scales


def _new_scores(q: Tensor, keys: Tensor, page_table: Tensor | None, *_: Any) -> Tensor:
    return q.new_empty(*q.shape[:2], KVCache(keys, page_table).length, dtype=torch.float32)


def _scoring(
    q: Tensor, keys: Tensor, table: Tensor | None, weights: Tensor, positions: Tensor | None,
    first_pos: int, pool: int, scale: float, q_scales: Tensor | None = None, key_scales: Tensor | None = None,
) -> tuple[Scoring, Scales | None]:  # fmt: skip
    positions = None if positions is None else positions.expand(q.shape[0])
    call = Scoring(by_rows(q), _cache("keys", keys, table, pool), by_rows(weights), positions, first_pos, pool, scale)
    return call, None if q_scales is None or key_scales is None else Scales(q_scales, key_scales)


def _score(scoring: Scoring, scales: Scales | None) -> Tensor:
    q, keys = scoring.q, scoring.keys
    out = _new_scores(q, *keys)
    if not (out.numel() and keys.pages.numel()):
        return out.fill_(-torch.inf)
    batch, queries, heads, dim = q.shape
    shape = ScoreShape(batch, bucket_of(queries), bucket_of(keys.length), heads, dim, q.element_size())
    unfit = f"the kernels take keys up to {WIDEST_INDEX_KEY} wide" if dim > WIDEST_INDEX_KEY else None
    run_op(SCORE, shape, q, partial(score, scoring, out, scales), scoring, out, unfit=unfit, scales=scales)
    return out


def _new_selected(select_k: int, width: int, q: Tensor, *_: Any) -> Tensor:
    return q.new_empty(*q.shape[:2], width, dtype=torch.int32)


def _select_keys(select_k: int, width: int, *arguments: Any) -> Tensor:
    """There is a tail if `width` has room for one."""

    def from_part(part: Scoring, scales: Scales | None) -> Tensor:
        positions, first_pos, pool = part.positions, part.first_pos, part.pool
        if positions is None:
            part = part._replace(keys=part.keys.up_to((first_pos + part.q.shape[1]) // pool))
        elif first_pos:
            positions = reference.moved(positions, first_pos)
        tail = (positions, first_pos) if width > select_k * pool else (None, None)
        tokens: Tensor = select(_score(part, scales), select_k, pool, width, None, *tail)
        return tokens

    whole, scales = _scoring(*arguments)
    parts = list(chunks(whole.q, 4 * whole.keys.length, SCORES_AT_ONCE))
    if len(parts) == 1:
        return from_part(whole, scales)
    out = _new_selected(select_k, width, whole.q)
    for part in parts:
        out[part] = from_part(whole.part(*part), scales and scales.part(*part, whole.keys.table is not None))
    return out


def _attention(
    q: Tensor, kv: Tensor, page_table: Tensor | None, indices: Tensor, value_dim: int, scale: float
) -> tuple[Attention, AttendShape | None, str | None]:
    """The call; its shape, unless there is nothing to attend to; and why the kernels cannot take it."""
    attention = Attention(by_rows(q), _cache("kv", kv, page_table), by_rows(indices), value_dim, scale)
    (batch, queries, heads, dim), k = q.shape, indices.shape[2]
    has_work = q.numel() and k and kv.numel() and attention.kv.length
    shape = AttendShape(bucket_of(batch * queries), k, heads, dim, value_dim, q.element_size()) if has_work else None
    too_wide = value_dim > WIDEST_VALUE or dim - value_dim > WIDEST_REST
    limits = f"the kernels take values up to {WIDEST_VALUE} wide, and keys up to {WIDEST_REST} wider"
    return attention, shape, limits if too_wide else None


def _new_attended(
    q: Tensor, kv: Tensor, page_table: Tensor | None, indices: Tensor, value_dim: int, scale: float
) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(q.dtype, torch.float32)
    return q.new_empty(*q.shape[:3], value_dim), q.new_empty(q.shape[:3], dtype=wide)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    attention, shape, unfit = _attention(*arguments)
    return run_attention(ATTEND, shape, attend, attention, *_new_attended(*arguments), unfit)


def _new_gradients(
    out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor, needed: list[bool], q: Tensor, kv: Tensor, *_: Any
) -> list[Tensor]:
    return [each.new_empty(each.shape) for each, is_needed in zip((q, kv), needed, strict=True) if is_needed]


def _backward(
    out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor, needed: list[bool], q: Tensor, kv: Tensor, *rest: Any
) -> list[Tensor]:
    """The gradients that are `needed`, of q and kv."""
    (attention, shape, unfit), (needs_q, needs_kv) = _attention(q, kv, *rest), needed
    if shape is None:
        return [each.zero_() for each in _new_gradients(out, lse, grad_out, grad_lse, needed, q, kv)]
    grad_q = q.new_empty(q.shape) if needs_q else None
    grad_kv = kv.new_empty(kv.shape, dtype=lse.dtype) if needs_kv else None
    given = (each.contiguous() for each in (out, lse, grad_out, grad_lse))
    work = attention, Gradients._make([*given, grad_q, grad_kv])
    grad_kv = run_op(GRADIENT, shape, q, partial(attend_backward, *work), *work, unfit=unfit)
    return [each.to(q.dtype) for each in (grad_q, grad_kv) if each is not None]


pool_keys = define_operator("pool_keys(Tensor keys, Tensor gate, Tensor bias) -> Tensor", _pool_keys, _new_pooled)
quantize_index = define_operator(
    "quantize_index(Tensor x, bool hadamard) -> (Tensor, Tensor)", _quantize_index, _new_quantized
)
index_scores = define_operator(
    f"index_scores({_SCORING}) -> Tensor", lambda *call: _score(*_scoring(*call)), _new_scores
)
select_keys = define_operator(
    f"select_keys(SymInt select_k, SymInt width, {_SCORING}) -> Tensor", _select_keys, _new_selected
)
sparse_forward = define_operator(f"sparse_forward({_ATTENTION}) -> (Tensor, Tensor)", _forward, _new_attended)
sparse_backward = define_operator(
    f"sparse_backward(Tensor out, Tensor lse, Tensor grad_out, Tensor grad_lse, bool[] needed, {_ATTENTION})"
    " -> Tensor[]",
    _backward,
    _new_gradients,
)
