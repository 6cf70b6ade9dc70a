"""What a program asks of its host: the clock, signals, processes, the compiler and the profiler."""

import os
import pickle
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NoReturn

import torch

from sparsemesh.sim.compute.meter import unmetered
from sparsemesh.sim.errors import SimulationError
from sparsemesh.sim.ranks.devices import has_all_values
from sparsemesh.sim.ranks.patches import Patches
from sparsemesh.sim.ranks.rank import this_rank
from sparsemesh.sim.ranks.waiting import let_ranks_wait
from sparsemesh.sim.source import calling_line, is_program, is_users


def stand_in_for_host(patches: Patches) -> None:
    """Give each rank its own of what can be had in a thread, and refuse the rest."""
    _clocks(patches)
    let_ranks_wait(patches)
    _compiler(patches)
    patches.function([signal], "signal", lambda signalnum, handler: signal.getsignal(signalnum))
    patches.function([os], "_exit", sys.exit)
    patches.function([torch.multiprocessing], "spawn", _spawn)
    patches.function([torch.autograd.profiler], "_prepare_profiler", _refuse_profiler)


def _clocks(patches: Patches) -> None:
    """Libraries keep the real clock: they read it while they hold locks, and must not lose their turn then."""

    def now(since: float, scale: int | None) -> float:
        rank = this_rank()
        rank.host_waits(rank.stream.tail)
        seconds = since + rank.time_of(rank.stream.tail)
        return round(seconds * scale) if scale else seconds

    for name, since in (("perf_counter", 0), ("monotonic", 0), ("time", int(time.time()))):
        patches.function([time], name, partial(now, since, None), is_program)
        patches.function([time], f"{name}_ns", partial(now, since, 10**9), is_program)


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
    patches.function([torch], "compile", compile_and_tell, is_users)


def _spawn(fn: Callable[..., object], args: Sequence[object] = (), nprocs: int = 1, *_: Any, **__: Any) -> None:
    """The ranks exist already, so each goes on as the process that it would have been."""
    rank = this_rank()
    if nprocs != rank.job.per_node:
        raise ValueError(
            f"nprocs is {nprocs}, and a simulated node has {rank.job.per_node} ranks; give --ranks {nprocs}"
        )
    rank.spawns += 1
    first, name = rank.number - rank.local_number, f"spawn/{rank.spawns}"
    node = range(first, min(first + nprocs, len(rank.job.ranks)))

    def meet(stage: str, message: bytes = b"") -> bytes:
        rank.job.store.set(f"{name}/{stage}/{rank.number}", message)
        rank.job.store.wait([f"{name}/{stage}/{number}" for number in node])
        return rank.job.store.get(f"{name}/{stage}/{first}")

    # One parent would have made the arguments for all, so what it drew at random is the same for all.
    parents = pickle.loads(meet("started", pickle.dumps([_pickled(each) for each in args if rank.number == first])))
    if rank.number != first:
        args = [pickle.loads(parent) if parent else own for parent, own in zip(parents, args, strict=True)]
    fn(rank.local_number, *args)
    meet("joined")


def _pickled(argument: object) -> bytes | None:
    """None for what each rank has to keep its own of, such as a queue, or tensors that have no values."""
    with suppress(pickle.PicklingError, RuntimeError, TypeError, AttributeError), unmetered():
        return pickle.dumps(argument) if has_all_values(argument) else None
    return None


def _refuse_profiler(*_: Any, **__: Any) -> NoReturn:
    raise SimulationError(
        f"torch's profiler cannot run on simulated ranks\n  at {calling_line().quoted}\n"
        "  Take it out there, and use --trace or the op log."
    )
