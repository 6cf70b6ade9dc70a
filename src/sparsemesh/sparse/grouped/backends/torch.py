"""Both passes in plain PyTorch, on gathered rows. Chunks of queries bound the memory."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sparsemesh.sparse.grouped.problem import Grouped, GroupedGradients
from sparsemesh.sparse.problem import add_rows, chunks

_BUDGET = 2**27


class _Chunk(NamedTuple):
    """Each tensor begins `[batch, t_q, kv_heads]`."""

    part: tuple[slice, slice]
    targets: Tensor
    """Each slot's row among those of all sequences and KV heads, or -1."""
    q: Tensor
    k: Tensor
    v: Tensor
    probs: Tensor
    lse: Tensor


def _tokens(call: Grouped) -> tuple[Tensor, Tensor]:
    """`[batch, t_q, lists, n * block]`: those that the lists name, and which of them are seen."""
    blocks = call.lists.long()[..., None]
    origin, start, end = (
        (0, 0, call.k.shape[1]) if call.bounds is None else call.bounds[:, :, None, None, None].unbind(5)
    )
    tokens = origin + blocks * call.block + torch.arange(call.block, device=blocks.device)
    seen = (blocks >= 0) & (tokens >= start) & (tokens < end) & (tokens >= 0) & (tokens < call.k.shape[1])
    return (tokens * seen).flatten(3), seen.flatten(3)


def _chunks(whole: Grouped, dtype: torch.dtype) -> Iterator[_Chunk]:
    (batch, length, kv_heads, dim), device = whole.k.shape, whole.k.device
    sequences, heads = (
        torch.arange(batch, device=device).view(-1, 1, 1, 1),
        torch.arange(kv_heads, device=device)[:, None],
    )
    for part in chunks(whole.q, 24 * whole.lists.shape[3] * whole.block * (kv_heads * dim + whole.q.shape[2]), _BUDGET):
        call, own = whole.part(*part), sequences[part[0]]
        tokens, seen = _tokens(call)
        k, v = (torch.where(seen[..., None], each[own, tokens, heads], 0).to(dtype) for each in (whole.k, whole.v))
        q = call.q.unflatten(2, (kv_heads, -1)).to(dtype)
        logits = (q @ k.mT * call.scale).masked_fill_(~seen[:, :, :, None], -torch.inf)
        probs = logits.softmax(4).masked_fill_(~seen[:, :, :, None], 0)
        targets = torch.where(seen, (own * length + tokens) * kv_heads + heads, -1)
        yield _Chunk(part, targets, q, k, v, probs, logits.logsumexp(4))


def attend(call: Grouped, out: Tensor, lse: Tensor) -> None:
    """Fill `out` and `lse`, computing in the dtype of `lse`."""
    for chunk in _chunks(call, lse.dtype):
        out[chunk.part], lse[chunk.part] = (chunk.probs @ chunk.v).flatten(2, 3), chunk.lse.flatten(2)


def attend_backward(call: Grouped, gradients: GroupedGradients) -> None:
    """Fill `grad_q` and `grad_kv`."""
    if gradients.grad_kv is not None:
        gradients.grad_kv.zero_()
    for part, targets, q, k, v, probs, lse in _chunks(call, gradients.lse.dtype):
        grad_out = gradients.grad_out[part].view(q.shape).to(q.dtype)
        grad_probs = grad_out @ v.mT
        for _ in range(2):  # The second round takes off what rounding left of the mean.
            grad_probs -= (probs * grad_probs).sum(4, keepdim=True)
        grad_logits = probs * (grad_probs + gradients.grad_lse[part].view(*lse.shape, 1)) * call.scale
        gradients.grad_q[part] = (grad_logits @ k).flatten(2, 3)
        if gradients.grad_kv is not None:
            for grad, rows in zip(gradients.grad_kv, (grad_logits.mT @ q, probs.mT @ grad_out), strict=True):
                add_rows(grad.flatten(1, 2), targets.flatten(), rows.flatten(0, 3))
