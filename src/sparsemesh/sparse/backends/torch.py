"""Scoring and attention in plain PyTorch, for where the kernels cannot run. Chunks of queries bound the memory."""

import torch
from torch import Tensor

from sparsemesh.sparse import reference
from sparsemesh.sparse.problem import Attention, Gradients, Scales, Scoring, add_rows, chunks

_BUDGET = 2**27


def score_at_once(scoring: Scoring, scales: Scales | None = None) -> Tensor:
    """The reference's scores for a call."""
    q, keys, weights, positions, first_pos, pool, scale = scoring
    first = first_pos if positions is None else reference.moved(positions, first_pos)
    q_scales, key_scales = scales or (None, None)
    return reference.index_scores(
        q, keys.pages, weights, first_pos=first, pool=pool, scale=scale, page_table=keys.table,
        q_scales=q_scales, key_scales=key_scales,
    )  # fmt: skip


def score(scoring: Scoring, out: Tensor, scales: Scales | None = None) -> None:
    """Fill `out [batch, t_q, keys]`."""
    for part in chunks(out, 12 * scoring.q.shape[2] * out.shape[2], _BUDGET):
        out[part] = score_at_once(scoring.part(*part), scales and scales.part(*part, scoring.keys.table is not None))


def _bytes_a_query(attention: Attention) -> int:
    heads, dim = attention.q.shape[2:]
    return 16 * attention.indices.shape[2] * (dim + heads)


def _logits(attention: Attention, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The gathered rows and the scaled logits, in `dtype`."""
    rows, found = reference.gather(*attention.kv, attention.indices)
    rows = rows.to(dtype)
    logits = attention.q.to(dtype) @ rows.mT * attention.scale
    return rows, logits.masked_fill_(~found[:, :, None], -torch.inf)


def _probabilities(logits: Tensor, lse: Tensor) -> Tensor:
    """Not `exp(logits - lse)`: the rounding of a large `lse` would scale all the probabilities."""
    return logits.softmax(-1).masked_fill_(lse.isneginf()[..., None], 0)


def attend(attention: Attention, out: Tensor, lse: Tensor) -> None:
    """Fill `out` and `lse`, computing in the dtype of `lse`."""
    for part in chunks(out, _bytes_a_query(attention), _BUDGET):
        rows, logits = _logits(attention.part(*part), lse.dtype)
        lse[part] = logits.logsumexp(-1)
        out[part] = _probabilities(logits, lse[part]) @ rows[..., : attention.value_dim]


def attend_backward(attention: Attention, gradients: Gradients) -> Tensor | None:
    """Fill `grad_q` and `grad_kv`, and return the latter."""
    if gradients.grad_kv is not None:
        gradients.grad_kv.zero_()
    for part in chunks(attention.q, _bytes_a_query(attention), _BUDGET):
        q, kv, indices, value_dim, scale = own = attention.part(*part)
        _, lse, grad_out, grad_lse, grad_q, grad_kv = gradients.part(*part, kv.table is not None)
        (rows, logits), grad_out = _logits(own, lse.dtype), grad_out.to(lse.dtype)
        probs, grad_probs = _probabilities(logits, lse), grad_out @ rows[..., :value_dim].mT
        # The second round takes off what rounding left of the mean, which large keys would magnify.
        grad_probs -= (probs * grad_probs).sum(-1, keepdim=True)
        grad_probs -= (probs * grad_probs).sum(-1, keepdim=True) - grad_lse[..., None]
        grad_logits = probs * grad_probs * scale
        if grad_q is not None:
            grad_q.copy_(grad_logits @ rows)
        if grad_kv is not None:
            grad_rows = grad_logits.mT @ q.to(lse.dtype)
            grad_rows[..., :value_dim] += probs.mT @ grad_out
            page, row, found = reference.locate(*kv, indices)
            add_rows(grad_kv, torch.where(found, page * grad_kv.shape[1] + row, -1).flatten(), grad_rows.flatten(0, 2))
    return gradients.grad_kv
