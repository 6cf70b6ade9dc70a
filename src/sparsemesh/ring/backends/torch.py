"""Blocks and their merging in plain PyTorch, with masks. It computes in float32, and holds few scores at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sparsemesh.ring.blocks import OPEN
from sparsemesh.ring.problem import Problem

_SCORES_AT_ONCE = 2**23


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp as `[batch, heads, rows]`."""
    q, k, v = (_grouped(each, problem) for each in problem.qkv)
    out, lse = q.new_empty(*q.shape[:4], v.shape[4]), q.new_empty(*q.shape[:4], 1)
    for rows, keys, scores in _scores(q, k, problem):
        lse[rows] = scores.logsumexp(-1, keepdim=True)
        # A large `lse` is rounded coarsely. Rows that do not sum to 1 would spoil the cancellation in backward.
        out[rows] = scores.softmax(-1) @ v[keys]
    return _ungrouped(out, problem), lse.flatten(1, 2).squeeze(-1)


def backward(grad_out: Tensor, out: Tensor, lse: Tensor, problem: Problem) -> tuple[Tensor, ...]:
    """This block's part of the gradients of q, k and v. `out` and `lse` are those of all blocks together."""
    grad_out, out, q, k, v = (_grouped(each, problem) for each in (grad_out, out, *problem.qkv))
    # For a query with few keys, `delta` nearly cancels what it is taken from. So both need more bits than the inputs.
    exact = torch.float64 if problem.q.dtype == torch.float32 else q.dtype
    exact_grad, exact_v = grad_out.to(exact), v.to(exact)
    lse, delta = lse.reshape(*q.shape[:4], 1), (exact_grad * out).sum(-1, keepdim=True)
    grad_q, grad_k, grad_v = map(torch.zeros_like, (q, k, v))
    for rows, keys, scores in _scores(q, k, problem):
        probs = scores.sub_(lse[rows]).exp_()
        grad_scores = (exact_grad[rows] @ exact_v[keys].mT).sub_(delta[rows]).to(q.dtype)
        grad_scores.mul_(probs).mul_(problem.scale)
        grad_q[rows] = grad_scores @ k[keys]
        grad_k[keys] += (grad_scores.mT @ q[rows]).sum(2, keepdim=True)
        grad_v[keys] += (probs.mT @ grad_out[rows]).sum(2, keepdim=True)
    return tuple(_ungrouped(grad, problem) for grad in (grad_q, grad_k, grad_v))


def merge(
    parts: list[Tensor], lses: list[Tensor], starts: list[int], out: Tensor, lse: Tensor | None, start: int, rows: int
) -> None:
    """As the operator."""
    wide = torch.promote_types(out.dtype, torch.float32)
    values = torch.stack([part.narrow(1, at, rows).to(wide) for part, at in zip(parts, starts, strict=True)])
    if lse is not None:
        logs = torch.stack([each.narrow(2, at, rows) for each, at in zip(lses, starts, strict=True)])
        lse.narrow(2, start, rows).copy_(logs.logsumexp(0))
        values *= logs.clamp(min=torch.finfo(wide).min).softmax(0).mT[..., None]
    out.narrow(1, start, rows).copy_(values.sum(0))


def _grouped(x: Tensor, problem: Problem) -> Tensor:
    """`[batch, KV heads, heads of each, rows, width]`."""
    wide = torch.promote_types(x.dtype, torch.float32)
    return torch.unflatten(x.transpose(1, 2), 1, (problem.k.shape[2], -1)).to(wide)


def _ungrouped(x: Tensor, problem: Problem) -> Tensor:
    return x.flatten(1, 2).transpose(1, 2).to(problem.q.dtype).contiguous()


def _scores(q: Tensor, k: Tensor, problem: Problem) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...], Tensor]]:
    """The index of some rows, that of the keys in their reach, and their masked scores."""
    every = (slice(None),) * 3
    for rows, keys in problem.pieces():
        left, right = (len(rows) + len(keys) if side == OPEN else side for side in (problem.left, problem.right))
        shift, step = keys.stop - rows.stop, max(_SCORES_AT_ONCE // (q.shape[:3].numel() * len(keys)), 1)
        for start in rows[::step]:
            stop = min(start + step, rows.stop)
            first, last = max(keys.start, start + shift - left), min(keys.stop, stop + shift + right)
            some_rows, some_keys = (*every, slice(start, stop)), (*every, slice(first, last))
            scores = (q[some_rows] @ k[some_keys].mT).mul_(problem.scale)
            if (problem.left, problem.right) != (OPEN, OPEN):
                diagonal, seen = start + shift - first, scores.new_ones(scores.shape[3:], dtype=torch.bool)
                scores.masked_fill_(~seen.tril_(diagonal + right).triu_(diagonal - left), -torch.inf)
            yield some_rows, some_keys, scores
