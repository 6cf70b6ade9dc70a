"""Which part of a whole tensor this rank holds, and putting that part into a model without replacing its parameter."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from sparsemesh.core.groups import own_gpu


def mesh_device(tensor: DTensor) -> torch.device:
    """Where its ranks compute and talk, even if FSDP2 keeps its shards on the host."""
    mesh = tensor.device_mesh
    return own_gpu(mesh.get_group(0)) if mesh.device_type == "cuda" else torch.device("cpu")


def own_indices(like: Tensor, dim: int) -> Tensor | None:
    """The places along `dim` that this rank holds, or None if it holds all. Nothing is sent.

    DTensor itself cuts a list of the places, so this is right for any placements, FSDP2's strided ones included.
    """
    if not isinstance(like, DTensor) or like.to_local().shape[dim] == like.shape[dim]:
        return None
    placements = [each if getattr(each, "dim", None) == dim else Replicate() for each in like.placements]
    places = torch.arange(like.shape[dim]).view([-1 if each == dim else 1 for each in range(like.dim())])
    return distribute_tensor(places, like.device_mesh, placements, src_data_rank=None).to_local().flatten().cpu()


def cut(whole: Tensor, like: Tensor) -> Tensor:
    """A copy of this rank's part, since `whole` may be a view of a file."""
    part = cut_from(0, whole, like)
    return part.clone() if part is whole else part


def cut_from(first_dim: int, part: Tensor, like: Tensor) -> Tensor:
    """This rank's part of a tensor whose dimensions before `first_dim` are cut already."""
    for dim in range(first_dim, like.dim()):
        if (indices := own_indices(like, dim)) is not None:
            part = part.index_select(dim, indices.to(part.device))
    return part


def class_before_fsdp(module: nn.Module) -> type:
    """FSDP2 makes a subclass for each module that it shards."""
    return next(kind for kind in type(module).__mro__ if not issubclass(kind, FSDPModule))


def under_fsdp(model: nn.Module) -> dict[Tensor, bool]:
    """Each parameter that FSDP2 manages, and whether it is offloaded to the host. Only private names tell."""
    found: dict[Tensor, bool] = {}
    for module in model.modules():
        if isinstance(module, FSDPModule):
            state: Any = module._get_fsdp_state()
            for group in filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]):
                found |= {each.sharded_param: each.offload_to_cpu for each in group.fsdp_params}
    return found


def reshard(model: nn.Module) -> None:
    """After a forward, FSDP2 may keep gathered copies in the place of the parameters, and would use them again."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


@torch.no_grad()
def put(parameter: Tensor, part: Tensor, device: torch.device) -> None:
    """It stays the same object, so an optimizer, FSDP2 and tied weights go on seeing it."""
    held = parameter.to_local() if isinstance(parameter, DTensor) else parameter
    if (held.device, held.dtype) == (device, part.dtype):
        held.copy_(part)
        return
    part = part.to(device)
    if isinstance(parameter, DTensor):
        mesh, placements, shape = parameter.device_mesh, parameter.placements, parameter.shape
        part = DTensor.from_local(part, mesh, placements, shape=shape, stride=parameter.stride()).to(device)
    del held
    torch.utils.swap_tensors(parameter, nn.Parameter(part, parameter.requires_grad))
