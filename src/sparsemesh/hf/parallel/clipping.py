"""`clip_grad_norm_`."""

import math
from collections import defaultdict
from collections.abc import Iterable
from numbers import Real
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sparsemesh.core.groups import meeting_place
from sparsemesh.moe.parallel.sharded import is_sharded


def _shard_of(grad: Any) -> tuple[tuple[dist.ProcessGroup, ...], Tensor]:
    """The groups over which its other shards lie, and this rank's."""
    if not is_sharded(grad):
        return (), grad
    if any(placement.is_partial() for placement in grad.placements):
        raise ValueError(f"a gradient has placements {grad.placements}; redistribute it so that none is partial")
    mesh = grad.device_mesh
    cut = (dim for dim, placement in enumerate(grad.placements) if not placement.is_replicate() and mesh.size(dim) > 1)
    return tuple(map(mesh.get_group, cut)), grad.to_local()


@torch.no_grad()
def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float) -> Tensor:
    """As torch's, for gradients on different meshes, which that refuses. Every rank calls this together.

    A gradient that is no DTensor is taken to be the same on all ranks. Nothing waits for the device.

    Returns:
        The 2-norm of all the gradients before they were clipped, as one device would find it. It is a plain tensor,
        in float32 unless they are wider.
    """
    if isinstance(max_norm, bool) or not isinstance(max_norm, Real):
        raise TypeError(f"max_norm must be a number, got {type(max_norm).__name__}")
    if not max_norm > 0:
        raise ValueError(f"max_norm must be positive, got {max_norm}; give math.inf to only measure the norm")
    if isinstance(parameters, torch.nn.Module):
        raise TypeError("parameters must be tensors, got a module; pass model.parameters()")
    alike: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        if parameter.grad is not None:
            groups, shard = _shard_of(parameter.grad)
            alike[groups, shard.dtype, shard.device].append(shard)
    if not alike:
        return torch.zeros(())
    squares = []
    for (groups, dtype, _), shards in alike.items():
        norms = torch._foreach_norm(shards, 2, dtype=torch.promote_types(dtype, torch.float32))
        square = torch.stack(norms).square().sum()
        for group in groups:
            # FSDP2 may keep gradients on the host, where NCCL cannot reach them.
            square = square.to(meeting_place(group))
            dist.all_reduce(square, group=group)
        squares.append(square)
    norm = torch.stack([square.to(squares[0].device) for square in squares]).sum().sqrt()
    if max_norm < math.inf:
        scale = (float(max_norm) / (norm + 1e-6)).clamp(max=1)
        for (_, dtype, device), shards in alike.items():
            torch._foreach_mul_(shards, scale.to(device, dtype))
    return norm
