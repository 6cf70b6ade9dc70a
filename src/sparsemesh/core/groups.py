"""Process groups as our functions take them, and the collectives whose names differ between versions of torch."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

Group = dist.ProcessGroup | DeviceMesh | None


def process_group(group: Group) -> dist.ProcessGroup:
    """The process group that a `group` argument stands for. None is the default group."""
    if not dist.is_initialized():
        raise ValueError("group: there is no process group yet; call torch.distributed.init_process_group first")
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f"group is a mesh of {group.ndim} dimensions; give one of them, as in mesh['dp']")
        if group.get_coordinate() is None:
            raise ValueError(f"group does not include rank {dist.get_rank()}; call this on its members only")
        return group.get_group()
    chosen: object = dist.group.WORLD if group is None else group
    if chosen == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"group does not include rank {dist.get_rank()}; call this on its members only")
    if not isinstance(chosen, dist.ProcessGroup):
        raise TypeError(f"group must be a process group, a 1-D DeviceMesh or None; got {type(group).__name__}")
    return chosen


def own_gpu(group: dist.ProcessGroup) -> torch.device:
    """This rank's. `init_process_group(device_id=...)` binds one, but does not make it the current device."""
    bound = group.bound_device_id
    return bound if bound is not None and bound.type == "cuda" else torch.device("cuda", torch.cuda.current_device())


def meeting_place(group: dist.ProcessGroup) -> torch.device:
    """A device on which the group can talk, for when no tensor says which."""
    has_gpu = "nccl" in dist.get_backend_config(group) and torch.cuda.is_available()
    return own_gpu(group) if has_gpu else torch.device("cpu")


def check_mesh(mesh: object) -> None:
    """Raise TypeError unless the argument `mesh` is one."""
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, got {type(mesh).__name__}; make one with init_device_mesh")


def all_ranks_of(mesh: DeviceMesh) -> DeviceMesh:
    """The mesh as one dimension. The first time, all ranks of the job must call this together."""
    return mesh if mesh.ndim == 1 else mesh._flatten()


def all_gather_single(*arguments: Any, **options: Any) -> Any:
    """Gather into one tensor. Older versions of torch call it `all_gather_into_tensor`; newer ones warn of that."""
    return (getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor)(*arguments, **options)


def reduce_scatter_single(*arguments: Any, **options: Any) -> Any:
    """Reduce one tensor and scatter its chunks. Older versions of torch call it `reduce_scatter_tensor`."""
    return (getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor)(*arguments, **options)
