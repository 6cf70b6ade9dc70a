"""The GPU that a program believes it has, and its clock. Libraries are told that there is none, and take CPU paths."""

import sys
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NoReturn

import torch
import torch.utils._device
from torch import UntypedStorage

from sparsemesh.sim.errors import SimulationError
from sparsemesh.sim.ranks import streams
from sparsemesh.sim.ranks.devices import is_cuda
from sparsemesh.sim.ranks.patches import Patches
from sparsemesh.sim.ranks.rank import this_rank
from sparsemesh.sim.source import calling_line, is_ours, remoteness

_GPU = (torch.cuda, torch.accelerator)


def stand_in_for_gpu(patches: Patches) -> None:
    """Answer what can be answered of `torch.cuda`, and refuse the rest."""
    _devices(patches)
    _streams(patches)
    _memory(patches)
    _clocks(patches)
    _compiler(patches)
    patches.function([torch.cuda], "_lazy_init", _refuse)
    # For fake tensors, torch 2.11 gives the whole process a guard that dies with the thread that asked for it.
    patches.function([torch._C], "_ensureCUDADeviceGuardSet", _nothing)


def _refuse() -> NoReturn:
    raise SimulationError(
        f"this line needs a real GPU, and the simulator has none to stand in for it\n  at {calling_line().quoted}\n"
        '  Use the CPU there, or skip it where torch.distributed.get_backend() is "sim".'
    )


def _nothing(*_: Any, **__: Any) -> None:
    return None


def _is_program(file: str) -> bool:
    return remoteness(file) == 0


def _devices(patches: Patches) -> None:
    def local_rank() -> int:
        return this_rank().number % this_rank().job.per_node

    answers: dict[str, tuple[Callable[[], object], object]] = {
        "is_available": (lambda: True, False),
        "device_count": (lambda: this_rank().job.per_node, 0),
        "current_accelerator": (lambda: torch.device("cuda"), None),
    }
    for name, (for_program, for_libraries) in answers.items():
        patches.function(_GPU, name, lambda *_, answer=for_libraries, **__: answer)
        patches.function(_GPU, name, lambda *_, answer=for_program, **__: answer(), _is_program)
    for name in ("current_device", "current_device_index"):
        patches.function(_GPU, name, local_rank)
    for name in ("set_device", "set_device_index", "empty_cache", "_exchange_device", "_maybe_exchange_device"):
        patches.function(_GPU, name, _nothing)
    for name in ("range_push", "range_pop", "mark"):
        patches.function([torch.cuda.nvtx], name, _nothing)
    patches.function([torch.cuda], "is_bf16_supported", lambda *_, **__: True)
    patches.function([torch.cuda], "get_device_name", lambda *_: this_rank().job.topology.device.name)

    def on_cpu(init: Callable[..., None], self: object, *args: Any, **options: Any) -> None:
        device = options.pop("device_type") if "device_type" in options else args[0]
        init(self, "cpu" if is_cuda(device) else device, *args[1:], **options)

    def autocast(init: Callable[..., None], self: Any, *args: Any, **options: Any) -> None:
        if is_cuda(options.get("device_type") or args[0]) and len(args) < 2 and options.get("dtype") is None:
            options["dtype"] = torch.float16
        on_cpu(init, self, *args, **options)

    patches.method(torch.autocast, "__init__", autocast)
    patches.method(torch.utils._device.DeviceContext, "__init__", on_cpu)

    # torch suspends a function mode while it handles `backward`, and with it for all that backward runs.
    run_backward = vars(torch.autograd)["_engine_run_backward"]

    def backward(*args: Any, **options: Any) -> Any:
        with this_rank().devices:
            return run_backward(*args, **options)

    patches.function([torch.autograd], "_engine_run_backward", backward)


def _streams(patches: Patches) -> None:
    everywhere = (*_GPU, torch.cpu)
    patches.function(everywhere, "synchronize", lambda *_, **__: this_rank().synchronize())
    for name in ("current_stream", "default_stream", "stream"):
        patches.function(everywhere, name, getattr(streams, name))
    for kind in (streams.Stream, streams.Event):
        patches.method(getattr(torch.cuda, kind.__name__), "__new__", lambda *_, kind=kind, **__: kind())
        patches.value(torch.cpu, kind.__name__, kind)


def _memory(patches: Patches) -> None:
    def reset(*_: object) -> None:
        this_rank().memory.recent_peak = this_rank().memory.used

    def resize(original: Callable[..., Any], storage: UntypedStorage, size: int) -> Any:
        """FSDP2 frees and refills its parameters so, which is no op of torch's."""
        this_rank().memory.resize(storage, size)
        return original(storage, size)

    for kind in ("allocated", "reserved"):
        patches.function(_GPU, f"memory_{kind}", lambda *_, **__: this_rank().memory.used)
        patches.function(_GPU, f"max_memory_{kind}", lambda *_, **__: this_rank().memory.recent_peak)
    patches.function(_GPU, "reset_peak_memory_stats", reset)
    patches.method(UntypedStorage, "resize_", resize)


def _clocks(patches: Patches) -> None:
    """Libraries keep the real clock: they read it while they hold locks, and must not lose their turn then."""

    def is_program(file: str) -> bool:
        return _is_program(file) or is_ours(file)

    def now(since: float, scale: int | None) -> float:
        seconds = since + this_rank().time_of(this_rank().stream.tail)
        return round(seconds * scale) if scale else seconds

    def sleep(seconds: float) -> None:
        if seconds < 0:
            raise ValueError("sleep length must be non-negative")
        this_rank().stream.advance(seconds)
        this_rank().catch_up()

    for name, since in (("perf_counter", 0), ("monotonic", 0), ("time", int(time.time()))):
        patches.function([time], name, partial(now, since, None), is_program)
        patches.function([time], f"{name}_ns", partial(now, since, 10**9), is_program)
    patches.function([time], "sleep", sleep, is_program)


def _compiler(patches: Patches) -> None:
    """What is compiled runs op by op. The compiler takes seconds to import, so it is left alone until it is used."""
    stay_eager, original = cache(lambda: patches.enter_context(torch.compiler.set_stance("force_eager"))), torch.compile

    def compile_nothing(*args: Any, **options: Any) -> Any:
        stay_eager()
        return original(*args, **options)

    def compile_and_tell(*args: Any, **options: Any) -> Any:
        this_rank().job.note("torch.compile fuses nothing here: each op is costed by itself")
        return compile_nothing(*args, **options)

    if "torch._dynamo" in sys.modules:
        stay_eager()
    patches.function([torch], "compile", compile_nothing)
    patches.function([torch], "compile", compile_and_tell, _is_program)
