"""Whichever backend a program asks `torch.distributed` for, it gets the simulator."""

import copy
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import device_mesh, distributed_c10d
from torch.nn.parallel import DistributedDataParallel

from sparsemesh.sim.compute.meter import unmetered
from sparsemesh.sim.errors import SimulationError
from sparsemesh.sim.ranks.devices import AS_GPU_TYPE, is_cuda, local
from sparsemesh.sim.ranks.group import BACKEND, Group
from sparsemesh.sim.ranks.patches import Patches
from sparsemesh.sim.ranks.rank import this_rank
from sparsemesh.sim.source import calling_line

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

    def new_group(
        group_size: int, group_rank: int, global_ranks_in_group: list[int], backend: str, *args: Any, **options: Any
    ) -> Any:
        options["device_id"] = None
        return helper(group_size, group_rank, global_ranks_in_group, dist.Backend(BACKEND), *args, **options)

    patches.function(_MODULES, "init_process_group", init_process_group)
    patches.function(_MODULES, "_new_process_group_helper", new_group)
    patches.function(_MODULES, "_get_default_timeout", lambda backend: dist.constants.default_pg_timeout)
    patches.function(_MODULES, "monitored_barrier", lambda group=None, *_, **__: dist.barrier(group))
    patches.function(_MODULES, "split_group", _split_group)
    patches.function([dist], "get_backend", lambda *_, **__: dist.Backend.NCCL, _is_in("nn"))
    patches.method(ThreadPoolExecutor, "submit", _save_at_once, _is_in("checkpoint"))
    patches.method(device_mesh.DeviceMesh, "__init__", partial(_init_mesh, cache(lambda: _prepare_dtensors(patches))))
    patches.method(DistributedDataParallel, "__init__", _init_ddp)
    patches.method(DistributedDataParallel, "_check_comm_hook", _check_hook)


def _create(options: Any, _: object) -> Group:
    return this_rank().new_group(options.group_id, options.global_ranks_in_group, options.group_rank)


def _split_group(parent_pg: Any = None, split_ranks: Sequence[Sequence[int]] = (), *_: Any, **__: Any) -> Any:
    members = dist.get_process_group_ranks(parent_pg or dist.group.WORLD)
    for places in split_ranks:
        if dist.get_rank(parent_pg) in places:
            return dist.new_group([members[place] for place in places], use_local_synchronization=True)
    return dist.GroupMember.NON_GROUP_MEMBER


def _check_hook(check: Callable[..., None], ddp: Any, hook: Callable[..., Any]) -> None:
    """DDP refuses torch's own bfloat16 hooks where it finds no NCCL."""
    if not hook.__name__.startswith("bf16_compress"):
        check(ddp, hook)


def _is_in(package: str) -> Callable[[str], bool]:
    folder = os.path.join(os.path.dirname(dist.__file__), package, "")
    return lambda file: file.startswith(folder)


def _save_at_once(_submit: object, _pool: object, fn: Callable[..., Any], /, *args: Any, **options: Any) -> Future[Any]:
    """Another thread or process could not take this rank's part in the collectives of an asynchronous checkpoint."""
    if "_async_process_executor" in fn.__module__:
        raise SimulationError(
            f"a simulated rank cannot start a process to save its checkpoint\n  at {calling_line().quoted}\n"
            "  Leave out async_checkpointer_type there."
        )
    this_rank().job.note("an asynchronous checkpoint is written before the call returns")
    future: Future[Any] = Future()
    future.set_result(fn(*args, **options))
    return future


def _prepare_dtensors(patches: Patches) -> None:
    with unmetered():
        from sparsemesh.sim.ranks.dtensors import place_dtensors_on_gpus  # It takes a second.

    place_dtensors_on_gpus(patches)


def _init_mesh(
    prepare: Callable[[], None], init: Callable[..., None], mesh: Any, device_type: str, *args: Any, **options: Any
) -> None:
    if is_cuda(device_type):
        prepare()
    init(mesh, AS_GPU_TYPE if is_cuda(device_type) else device_type, *args, **options)
    # DTensor caches plans by mesh, for the whole process. Equal meshes of two ranks must not share them.
    mesh._thread_id, mesh._hash = this_rank().serial, None


def _init_ddp(init: Callable[..., None], ddp: Any, module: Any, *args: Any, **options: Any) -> None:
    """Without `device_ids` and `output_device`, which it refuses for a module on the CPU."""
    if any(os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true" for name in ("FSDP", "DEEPSPEED")):
        raise SimulationError(
            f"without a real GPU, accelerate takes DDP in place of FSDP or DeepSpeed\n  at {calling_line().quoted}\n"
            "  Leave its plugin out, and call fully_shard yourself."
        )
    rank = this_rank()
    for parameter in module.parameters():  # Two ranks' reducers on one parameter would wait for each other in C++.
        with unmetered():
            rank.uses([local(parameter)], list)
        rank.job.sharing.train(parameter)
    kept = {name: value for name, value in options.items() if name not in ("device_ids", "output_device")}
    init(ddp, module, *[None] * min(len(args), 2), *args[2:], **kept)
