"""The op as three torch operators: sorting the lists, forward and backward."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsemesh.core.operators import define_operator
from sparsemesh.selection.configs import bucket_of
from sparsemesh.selection.problem import MAX_TOKENS
from sparsemesh.sparse.configs import SCRATCH_BYTES
from sparsemesh.sparse.grouped.backends.torch import attend, attend_backward
from sparsemesh.sparse.grouped.configs import GroupedShape
from sparsemesh.sparse.grouped.menu import GROUPED_BACKWARD, GROUPED_FORWARD
from sparsemesh.sparse.grouped.problem import WIDEST_HEAD, Grouped, GroupedGradients
from sparsemesh.sparse.operators import by_rows, run_attention, run_op
from sparsemesh.sparse.problem import chunks

SORTING_BYTES = 24
"""The scratch memory that sorting takes for each index."""
_CALL = "Tensor q, Tensor k, Tensor v, Tensor lists, Tensor? bounds, int block, float scale"


def _new_lists(indices: Tensor) -> Tensor:
    return indices.new_empty(indices.shape, dtype=torch.int32)


def _lists(indices: Tensor) -> Tensor:
    """In descending order, so that the kernels can stop where the -1 begin, and with -1 for each repeat."""
    lists = _new_lists(indices)
    for part in chunks(indices, SORTING_BYTES * indices.shape[2] * indices.shape[3], SCRATCH_BYTES):
        own = indices[part].clamp(-1, 2**31 - 1).int().sort(descending=True).values
        own[..., 1:].masked_fill_(own[..., 1:] == own[..., :-1], -1)
        lists[part] = own
    return lists


def shape_of(call: Grouped) -> GroupedShape:
    """What the operators look up."""
    (batch, queries, heads, dim), kv_heads, k = call.q.shape, call.k.shape[2], call.lists.shape[3] * call.block
    lists = bucket_of(batch * queries * kv_heads)
    return GroupedShape(lists, k, call.block, heads // kv_heads, dim, call.q.element_size())


def _call(
    q: Tensor, k: Tensor, v: Tensor, lists: Tensor, bounds: Tensor | None, block: int, scale: float
) -> tuple[Grouped | None, str | None]:
    """The call, unless there is nothing to attend to; and why the kernels cannot take it."""
    for name, tokens in ("k", k.shape[1]), ("a list of indices", lists.shape[3] * block):
        if tokens > MAX_TOKENS:
            raise ValueError(f"{name} has room for {tokens} tokens, and the limit is 2**30: cut it")
    bounds = None if bounds is None else bounds.contiguous()
    call = Grouped(by_rows(q), by_rows(k), by_rows(v), lists.contiguous(), bounds, block, scale)
    unfit = f"the kernels take heads up to {WIDEST_HEAD} wide" if q.shape[3] > WIDEST_HEAD else None
    return call if lists.numel() and k.numel() else None, unfit


def new_results(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """The output and its log-sum-exp, unfilled."""
    return q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    call, unfit = _call(*arguments)
    shape = None if call is None else shape_of(call)
    return run_attention(GROUPED_FORWARD, shape, attend, call, *new_results(*arguments), unfit)


def _new_gradients(
    out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor, needs_kv: bool, *call: Any
) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in call[: 3 if needs_kv else 1]]


def _backward(out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor, needs_kv: bool, *rest: Any) -> list[Tensor]:
    """The gradient of q, and perhaps those of k and v."""
    call, unfit = _call(*rest)
    if call is None:
        return [each.zero_() for each in _new_gradients(out, lse, grad_out, grad_lse, needs_kv, *rest)]
    grad_q, grad_kv = out.new_empty(out.shape), lse.new_empty(2, *call.k.shape) if needs_kv else None
    work = (
        call,
        GroupedGradients._make([*(each.contiguous() for each in (out, lse, grad_out, grad_lse)), grad_q, grad_kv]),
    )
    run_op(GROUPED_BACKWARD, shape_of(call), out, partial(attend_backward, *work), *work, unfit=unfit)
    return [grad_q] if grad_kv is None else [grad_q, *(each.to(out.dtype, copy=True) for each in grad_kv)]


grouped_lists = define_operator("grouped_lists(Tensor indices) -> Tensor", _lists, _new_lists)
grouped_forward = define_operator(f"grouped_forward({_CALL}) -> (Tensor, Tensor)", _forward, new_results)
grouped_backward = define_operator(
    f"grouped_backward(Tensor out, Tensor lse, Tensor grad_out, Tensor grad_lse, bool needs_kv, {_CALL}) -> Tensor[]",
    _backward,
    _new_gradients,
)
