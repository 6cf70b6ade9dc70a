"""What the ring computes, on one device and on the whole sequence, in plain PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor


def visible(
    queries: Tensor, length: int, *, causal: bool = False, window: int | None = None,
    cu_seqlens: Sequence[int] | None = None,
) -> Tensor:  # fmt: skip
    """`[queries, length]`: whether the token at each of these places sees each key."""
    keys = torch.arange(length, device=queries.device)
    document = torch.bucketize(keys, keys.new_tensor(cu_seqlens or [0]), right=True)
    behind = queries[:, None] - keys
    seen = (document[queries, None] == document) & (behind.abs() < (window or length))
    return seen & (behind >= 0) if causal else seen


def attention(
    q: Tensor, k: Tensor, v: Tensor, seen: Tensor, *, scale: float | None = None, sinks: Tensor | None = None
) -> Tensor:
    """Tensors are `[batch, tokens, heads, width]`, and `seen` is from `visible`."""
    k, v = (each.repeat_interleave(q.shape[2] // each.shape[2], dim=2) for each in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (q.shape[3] ** -0.5 if scale is None else scale)
    scores = scores.masked_fill(~seen, -torch.inf)
    if sinks is not None:
        scores = torch.cat((scores, sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:3], 1)), 3)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1)[..., : k.shape[1]], v)
