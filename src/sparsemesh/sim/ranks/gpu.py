"""The GPU that a program believes it has. Libraries are told that there is none, and take their CPU paths."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.utils._device
from torch import UntypedStorage

from sparsemesh.sim.errors import SimulationError
from sparsemesh.sim.mesh.units import SIZE
from sparsemesh.sim.ranks import streams
from sparsemesh.sim.ranks.devices import AS_GPU, is_cuda
from sparsemesh.sim.ranks.patches import Patches, nothing
from sparsemesh.sim.ranks.rank import this_rank
from sparsemesh.sim.source import calling_line, is_users

_GPU = (torch.cuda, torch.accelerator)


def stand_in_for_gpu(patches: Patches) -> None:
    """Answer what can be answered of `torch.cuda`, and refuse the rest."""
    _questions(patches)
    _placement(patches)
    _random(patches)
    _streams(patches)
    _memory(patches)
    patches.function([torch.cuda], "_lazy_init", _refuse)
    # For fake tensors, torch 2.11 gives the whole process a guard that dies with the thread that asked for it.
    patches.function([torch._C], "_ensureCUDADeviceGuardSet", nothing)


def _refuse() -> NoReturn:
    raise SimulationError(
        f"this line needs a real GPU, and the simulator has none to stand in for it\n  at {calling_line().quoted}\n"
        '  Use the CPU there, or skip it where torch.distributed.get_backend() is "sim".'
    )


def _questions(patches: Patches) -> None:
    def properties(device: object = None) -> SimpleNamespace:
        gpu = this_rank().job.topology.device
        return SimpleNamespace(name=gpu.name, total_memory=int(gpu.memory))

    answers: dict[str, tuple[Callable[[], object], object]] = {
        "is_available": (lambda: True, False),
        "device_count": (lambda: this_rank().job.per_node, 0),
        "current_accelerator": (lambda: torch.device("cuda"), None),
    }
    for name, (for_program, for_libraries) in answers.items():
        patches.function(_GPU, name, lambda *_, answer=for_libraries, **__: answer)
        patches.function(_GPU, name, lambda *_, answer=for_program, **__: answer(), is_users)
    for name in ("current_device", "current_device_index"):
        patches.function(_GPU, name, lambda: this_rank().local_number)
    for name in ("set_device", "set_device_index", "empty_cache", "_exchange_device", "_maybe_exchange_device"):
        patches.function(_GPU, name, nothing)
    for name in ("range_push", "range_pop", "mark"):
        patches.function([torch.cuda.nvtx], name, nothing)
    patches.function([torch.cuda], "is_bf16_supported", lambda *_, **__: True)
    patches.function([torch.cuda], "get_device_name", lambda device=None: properties().name)
    patches.function([torch.cuda], "get_device_properties", properties, is_users)


def _placement(patches: Patches) -> None:
    """The ways to a device that `OnTheCpu` would not see."""
    restore: Callable[..., Any] = torch.serialization.default_restore_location
    run_backward = vars(torch.autograd)["_engine_run_backward"]

    def default_device(init: Callable[..., None], context: Any, device: object) -> None:
        init(context, "cpu" if is_cuda(device) else device)
        context.device = AS_GPU if is_cuda(device) else context.device

    def backward(*args: Any, **options: Any) -> Any:
        """A function mode is suspended while it handles `backward`, and so for all that backward runs."""
        with this_rank().devices:
            return run_backward(*args, **options)

    patches.method(torch.utils._device.DeviceContext, "__init__", default_device)
    patches.function([torch.autograd], "_engine_run_backward", backward)
    patches.function(
        [torch.serialization],
        "default_restore_location",
        lambda storage, location: restore(storage, "cpu" if is_cuda(location) else location),
    )


def _random(patches: Patches) -> None:
    """One generator serves as both, since checkpointing saves only the CPU's for tensors that are there."""

    def manual_seed(seed: int) -> None:
        if seed != torch.initial_seed():
            this_rank().job.note("a rank has one generator, so torch.cuda.manual_seed also seeded the CPU's")
            torch.default_generator.manual_seed(seed)

    for name in ("manual_seed", "manual_seed_all"):
        patches.function([torch.cuda], name, manual_seed, is_users)
        patches.function([torch.cuda], name, nothing, lambda file: not is_users(file))
    patches.function([torch.cuda], "get_rng_state", lambda *_, **__: torch.get_rng_state())
    patches.function([torch.cuda], "set_rng_state", lambda new_state, *_, **__: torch.set_rng_state(new_state))
    patches.function([torch.cuda], "get_rng_state_all", lambda: [torch.get_rng_state()])
    patches.function([torch.cuda], "set_rng_state_all", lambda new_states: torch.set_rng_state(new_states[0]))


def _streams(patches: Patches) -> None:
    everywhere = (*_GPU, torch.cpu)
    patches.function(everywhere, "synchronize", lambda *_, **__: this_rank().synchronize())
    for name in ("current_stream", "default_stream", "stream"):
        patches.function(everywhere, name, getattr(streams, name))
    for kind in (streams.Stream, streams.Event):
        patches.method(getattr(torch.cuda, kind.__name__), "__new__", lambda *_, kind=kind, **__: kind())
        patches.value(torch.cpu, kind.__name__, kind)


def _memory(patches: Patches) -> None:
    def statistics(*_: object, **__: object) -> dict[str, int]:
        """`memory_allocated` and its kin read these."""
        memory = this_rank().memory
        figures = {"current": memory.used, "peak": memory.recent_peak}
        kinds = ("allocated", "reserved", "active")
        sizes = {f"{kind}_bytes.all.{when}": size for kind in kinds for when, size in figures.items()}
        return sizes | {"num_alloc_retries": 0, "num_ooms": 0}

    def summary(*_: object, **__: object) -> str:
        return f"{SIZE.show(this_rank().memory.used)} in use, at most {SIZE.show(this_rank().memory.recent_peak)}"

    def free_and_total(*_: object, **__: object) -> tuple[int, int]:
        memory = this_rank().memory
        return int(memory.capacity) - memory.used, int(memory.capacity)

    def reset(*_: object, **__: object) -> None:
        this_rank().memory.recent_peak = this_rank().memory.used

    def resize(original: Callable[..., Any], storage: UntypedStorage, size: int) -> Any:
        """FSDP2 frees and refills its parameters so, which is no op of torch's."""
        this_rank().memory.resize(storage, size)
        return original(storage, size)

    modules = (*_GPU, torch.cuda.memory, torch.accelerator.memory)
    patches.function(modules, "memory_stats", statistics)
    patches.function(modules, "memory_summary", summary)
    patches.function(modules, "mem_get_info", free_and_total)
    patches.function(modules, "reset_peak_memory_stats", reset)
    patches.method(UntypedStorage, "resize_", resize)
