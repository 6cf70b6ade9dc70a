"""Whichever backend a program asks `torch.distributed` for, it gets the simulator."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import device_mesh, distributed_c10d
from torch.nn.parallel import DistributedDataParallel

from sparsemesh.sim.ranks.devices import is_cuda
from sparsemesh.sim.ranks.group import BACKEND, Group
from sparsemesh.sim.ranks.patches import Patches
from sparsemesh.sim.ranks.rank import this_rank

_MODULES = (dist, distributed_c10d, device_mesh)
_REGISTRY = ("_plugins", "backend_list", "backend_capability", "backend_type_map", "default_device_backend_map")


def redirect_distributed(patches: Patches) -> None:
    """Register the backend, and lead every way of making a group to it."""
    for name in _REGISTRY:
        patches.value(dist.Backend, name, copy.copy(getattr(dist.Backend, name)))
    patches.value(dist.Backend, BACKEND.upper(), BACKEND)
    dist.Backend.register_backend(BACKEND, _create, extended_api=True, devices=["cpu", "cuda"])

    outside = distributed_c10d._world.default_pg
    native: Any = torch._C._distributed_c10d
    patches.callback(native._set_global_rank, outside.rank() if outside else -1)
    patches.callback(native._set_thread_isolation_mode, False)
    native._set_thread_isolation_mode(True)

    init, helper = dist.init_process_group, distributed_c10d._new_process_group_helper

    def init_process_group(
        backend: object = None, init_method: object = None, timeout: object = None, world_size: int = -1,
        rank: int = -1, *_: Any, **__: Any,
    ) -> None:  # fmt: skip
        """A rank starts inside the job, so this has work to do only after `destroy_process_group`."""
        job, number = this_rank().job, this_rank().number
        if world_size not in (-1, len(job.ranks)) or rank not in (-1, number):
            raise ValueError(
                f"init_process_group asks to be rank {rank} of {world_size}, and this is rank {number} of "
                f"{len(job.ranks)}; leave both out, or read RANK and WORLD_SIZE from the environment"
            )
        if not dist.is_initialized():
            init(BACKEND, store=job.store, rank=number, world_size=len(job.ranks))

    def new_group(size: int, place: int, ranks: list[int], backend: str, *args: Any, **options: Any) -> Any:
        options["device_id"] = None
        return helper(size, place, ranks, dist.Backend(BACKEND), *args, **options)

    patches.function(_MODULES, "init_process_group", init_process_group)
    patches.function(_MODULES, "_new_process_group_helper", new_group)
    patches.function(_MODULES, "_get_default_timeout", lambda _: dist.constants.default_pg_timeout)
    patches.function(_MODULES, "monitored_barrier", lambda group=None, *_, **__: dist.barrier(group))
    patches.method(device_mesh.DeviceMesh, "__init__", _init_mesh)
    patches.method(DistributedDataParallel, "__init__", _init_ddp)


def _create(options: Any, _: object) -> Group:
    return this_rank().new_group(options.group_id, options.global_ranks_in_group, options.group_rank)


def _init_mesh(init: Callable[..., None], mesh: Any, device_type: str, *args: Any, **options: Any) -> None:
    init(mesh, "cpu" if is_cuda(device_type) else device_type, *args, **options)
    # DTensor caches plans by mesh, for the whole process. Equal meshes of two ranks must not share them.
    mesh._thread_id, mesh._hash = this_rank().serial, None


def _init_ddp(init: Callable[..., None], ddp: Any, module: Any, *args: Any, **options: Any) -> None:
    """Without `device_ids` and `output_device`, which it refuses for a module on the CPU."""
    kept = {name: value for name, value in options.items() if name not in ("device_ids", "output_device")}
    init(ddp, module, *[None] * min(len(args), 2), *args[2:], **kept)
