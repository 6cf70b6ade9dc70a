"""The steps of the loss in plain PyTorch, for where the kernels cannot run. Chunks of queries bound the memory."""

import torch
from torch import Tensor

from sparsemesh.sparse.loss.problem import Flow, Student, Teacher
from sparsemesh.sparse.problem import add_rows, chunks
from sparsemesh.sparse.reference import gather, locate

_BUDGET = 2**27


def _parts(q: Tensor, indices: Tensor) -> list[tuple[slice, slice]]:
    return list(chunks(q, 16 * indices.shape[2] * sum(q.shape[2:]), _BUDGET))


def _products(q: Tensor, keys: Tensor, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`[batch, t_q, k, heads]` in float32 or wider, the listed keys, and which of them exist."""
    rows, found = gather(keys, None, indices)
    rows = rows.to(torch.promote_types(q.dtype, torch.float32))
    return rows @ q.to(rows.dtype).mT, rows, found


def masses(teacher: Teacher, indices: Tensor) -> Tensor:
    """`[batch, t_q, k]`: each slot's attention probabilities, summed over the heads."""
    out = teacher.lse.new_empty(indices.shape)
    for part in _parts(teacher.q, indices):
        q, kv, lse, scale = teacher.part(*part)
        logits, _, found = _products(q, kv, indices[part])
        out[part] = (logits * scale - lse[:, :, None]).exp().sum(3).where(found, 0)
    return out


def scores(student: Student) -> Tensor:
    """`[batch, t_q, k]`, with -inf in the slots that name no key."""
    out = student.weights.new_empty(student.indices.shape)
    for part in _parts(student.q, student.indices):
        q, keys, weights, indices, scale = student.part(*part)
        logits, _, found = _products(q, keys, indices)
        out[part] = ((logits.relu() * weights[:, :, None]).sum(3) * scale).where(found, -torch.inf)
    return out


def gradients(student: Student, flow: Flow) -> None:
    """Fill those of q and the weights, and add to that of the keys."""
    for part in _parts(student.q, student.indices):
        q, keys, weights, indices, scale = student.part(*part)
        grad_loss, slopes, grad_q, grad_weights, grad_keys = flow.part(*part)
        logits, rows, _ = _products(q, keys, indices)
        grad_scores = (slopes * (grad_loss * scale)[:, :, None])[..., None]
        grad_weights.copy_((grad_scores * logits.relu()).sum(2))
        grad_logits = grad_scores * weights[:, :, None] * (logits > 0)
        grad_q.copy_(grad_logits.mT @ rows)
        sequence, row, found = locate(keys, None, indices)
        targets = torch.where(found, sequence * keys.shape[1] + row, -1)
        add_rows(grad_keys, targets.flatten(), (grad_logits @ q.to(rows.dtype)).flatten(0, 2))
