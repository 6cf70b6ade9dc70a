"""Experts' parameters as DTensors, each rank holding its local experts, along dimension 0."""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh


def is_sharded(tensor: object) -> bool:
    """Whether it is a DTensor. Their module takes a second to import, and until it has been there are none."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_experts_of(name: str, tensor: Any, ranks: list[int]) -> Any:
    """This rank's experts of a DTensor over these global `ranks`. Anything else is taken to be that already."""
    if not is_sharded(tensor):
        return tensor
    mesh, placements = tensor.device_mesh, tensor.placements
    if mesh.ndim != 1 or not placements[0].is_shard(0) or mesh.size() != len(ranks):
        raise ValueError(
            f"{name} is a DTensor with placements {placements} on a mesh of {tuple(mesh.shape)}, but must be Shard(0) "
            f"over the {len(ranks)} ranks of the group; under FSDP2, call it inside the module's forward"
        )
    if not torch.compiler.is_compiling() and (theirs := dist.get_process_group_ranks(mesh.get_group())) != ranks:
        raise ValueError(f"{name} is sharded over ranks {theirs}, but the group is {ranks}; give it the group's mesh")
    return tensor.to_local()


def as_sharded(local: Tensor, mesh: DeviceMesh, requires_grad: bool = True) -> nn.Parameter:
    """A parameter of all the experts, from this rank's."""
    from torch.distributed.tensor import DTensor, Shard

    return nn.Parameter(DTensor.from_local(local, mesh, [Shard(0)], run_check=False), requires_grad)


@torch.no_grad()
def draw_uniform(tensor: Any, bound: float) -> None:
    """`nn.init.uniform_`, with different values in each shard even if all ranks have one seed."""
    if not is_sharded(tensor):
        tensor.uniform_(-bound, bound)
        return
    mesh, local = tensor.device_mesh, tensor.to_local()
    if local.is_meta:
        return
    shard = 0
    for placement, size, place in zip(tensor.placements, mesh.shape, mesh.get_coordinate(), strict=True):
        shard = shard if placement.is_replicate() else shard * size + place
    seed = int(torch.randint(2**31, (), device="cpu")) + shard
    local.uniform_(-bound, bound, generator=torch.Generator(local.device).manual_seed(seed))
