"""Each direction of the loss as a torch operator."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsemesh.core.backends import kernels_run, launching, without_autocast
from sparsemesh.core.devices import gpu_of
from sparsemesh.core.graphs import prepare_cublas
from sparsemesh.core.operators import define_operator, materialized
from sparsemesh.sparse.loss import passes
from sparsemesh.sparse.loss.menu import LOSS, LossConfig, LossShape
from sparsemesh.sparse.loss.problem import Flow, Student, Teacher
from sparsemesh.sparse.problem import WIDEST_INDEX_KEY

_STUDENT = "Tensor index_q, Tensor index_keys, Tensor weights, Tensor indices, float index_scale"


def _run(work: Callable[[LossConfig | None], None], student: Student) -> None:
    q, (heads, dim) = student.q, student.q.shape[2:]
    unfit = f"the kernels take index keys up to {WIDEST_INDEX_KEY} wide" if dim > WIDEST_INDEX_KEY else None
    with without_autocast(q.device):
        if kernels_run(LOSS.name, q.device, q.dtype, unfit):
            with launching(q.device):
                LOSS.run(work, LossShape(student.indices.shape[2], heads, dim, q.element_size()), gpu_of(q.device))
        else:
            LOSS.from_environment()
            prepare_cublas(q)
            work(None)


def _student(q: Tensor, keys: Tensor, weights: Tensor, indices: Tensor, scale: float) -> Student | None:
    """None if no query can have a key."""
    has_work = indices.numel() and keys.numel()
    return Student._make([*map(materialized, (q, keys, weights, indices)), scale]) if has_work else None


def _new_results(index_q: Tensor, keys: Tensor, weights: Tensor, indices: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return weights.new_empty(indices.shape[:2]), weights.new_empty(indices.shape)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    (*given, q, kv, lse, scale), (loss, slopes) = arguments, _new_results(*arguments)
    if (student := _student(*given)) is None:
        return loss.zero_(), slopes.zero_()
    teacher = Teacher(materialized(q), materialized(kv), materialized(lse), scale)
    _run(partial(passes.forward, student, teacher, loss, slopes), student)
    return loss, slopes


def _new_gradients(grad_loss: Tensor, slopes: Tensor, *student: Any) -> tuple[Tensor, ...]:
    return tuple(each.new_empty(each.shape) for each in student[:3])


def _backward(grad_loss: Tensor, slopes: Tensor, *given: Any) -> tuple[Tensor, ...]:
    if (student := _student(*given)) is None:
        return tuple(each.zero_() for each in _new_gradients(grad_loss, slopes, *given))
    filled = torch.empty_like(student.q), torch.empty_like(student.weights), slopes.new_empty(student.keys.shape)
    flow = Flow(materialized(grad_loss), materialized(slopes), *filled)
    _run(partial(passes.backward, student, flow), student)
    return flow.grad_q, flow.grad_keys.to(student.keys.dtype), flow.grad_weights


loss_forward = define_operator(
    f"indexer_loss({_STUDENT}, Tensor q, Tensor kv, Tensor lse, float scale) -> (Tensor, Tensor)",
    _forward,
    _new_results,
)
loss_backward = define_operator(
    f"indexer_loss_backward(Tensor grad_loss, Tensor slopes, {_STUDENT}) -> (Tensor, Tensor, Tensor)",
    _backward,
    _new_gradients,
)
