"""The definition that the kernels are held to: dense attention under a mask, with no checks and no care for memory."""

import torch
from torch import Tensor


def _mask(
    tokens: int, indices: Tensor, block: int, origin: Tensor | None, start: Tensor | None, end: Tensor | None
) -> Tensor:
    """`[batch, t_q, lists, tokens]`."""
    places = torch.arange(tokens, device=indices.device)
    blocks = (places if origin is None else places - origin[..., None, None]) // block
    blocks = blocks.expand(*indices.shape[:3], tokens).contiguous()
    listed = indices.long().sort().values.contiguous()
    seen = (blocks >= 0) & (torch.searchsorted(listed, blocks, right=True) > torch.searchsorted(listed, blocks))
    if start is not None:
        seen = seen & (places >= start[..., None, None])
    return seen if end is None else seen & (places < end[..., None, None])


def grouped_sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor, *,
    scale: float | None = None, block: int = 1, origin: Tensor | None = None, start: Tensor | None = None,
    end: Tensor | None = None, return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    """`sparsemesh.grouped_sparse_attention`. As in eager attention, only the softmax is wider than the inputs."""
    seen = _mask(k.shape[1], indices, block, origin, start, end)
    k, v = (torch.where(seen.any(1).mT[..., None], each, 0) for each in (k, v))  # An unused row may hold NaN.
    logits = torch.einsum("btkgd,bnkd->btkgn", q.unflatten(2, (k.shape[2], -1)), k)
    logits = logits.to(torch.promote_types(q.dtype, torch.float32)) * (q.shape[3] ** -0.5 if scale is None else scale)
    empty = ~seen.any(3, keepdim=True)
    logits = logits.masked_fill(~(seen | empty)[:, :, :, None], -torch.inf)
    probs = logits.softmax(4).masked_fill(empty[..., None], 0).to(q.dtype)
    out = torch.einsum("btkgn,bnkd->btkgd", probs, v).flatten(2, 3)
    return (out, logits.logsumexp(4).masked_fill(empty, -torch.inf).flatten(2)) if return_lse else out
