"""Selection by a stable sort: the definition that the kernels are held to, and what runs where they cannot."""

import torch
from torch import Tensor


def select_topk(scores: Tensor, k: int, *, lengths: Tensor | None = None) -> Tensor:
    """`sparsemesh.select_topk`, without its checks."""
    count = scores.shape[-1]
    candidate = scores.isfinite()
    if lengths is not None:
        candidate = candidate & (torch.arange(count, device=scores.device) < lengths[..., None])
    # Adding zero turns -0.0 into 0.0, which a radix sort might tell apart.
    ranked = torch.where(candidate, scores.float() + 0.0, -torch.inf).sort(descending=True, stable=True)
    chosen = torch.where(ranked.values[..., :k].isfinite(), ranked.indices[..., :k], count).sort().values
    return torch.nn.functional.pad(torch.where(chosen < count, chosen, -1).int(), (0, max(k - count, 0)), value=-1)


def select_pools(
    scores: Tensor, select_k: int, *, pool: int, first_pos: int | Tensor, tail: bool = True, width: int | None = None
) -> Tensor:
    """`sparsemesh.select_pools`, without its checks."""
    width = select_k * pool + tail * (pool - 1) if width is None else width
    return expand(select_topk(scores, select_k), pool, first_pos if tail else None, width)


def expand(pools: Tensor, pool: int, first_pos: int | Tensor | None, width: int) -> Tensor:
    """The tokens of `pools [..., t_q, k]`, then each row's tail unless `first_pos` is None, then -1."""
    slots = torch.arange(width, device=pools.device)
    tokens = pools.repeat_interleave(pool, dim=-1) * pool + slots[: pools.shape[-1] * pool] % pool
    tokens = torch.nn.functional.pad(tokens, (0, width - tokens.shape[-1]))
    past_pools = slots - pool * (pools >= 0).sum(-1, keepdim=True)
    if first_pos is None:
        return torch.where(past_pools < 0, tokens, -1).int()
    first = first_pos.long()[..., None] if isinstance(first_pos, Tensor) else first_pos
    seen = (first + torch.arange(1, pools.shape[-2] + 1, device=pools.device))[..., None]
    tail_size = torch.where((seen > 0) & (seen < 2**31), seen % pool, 0)
    rest = torch.where(past_pools < tail_size, seen - tail_size + past_pools, -1)
    return torch.where(past_pools < 0, tokens, rest).int()
