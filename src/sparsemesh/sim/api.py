"""`simulate`."""

import inspect
import sys
from collections.abc import Callable, Iterator
from numbers import Integral
from typing import Any

from sparsemesh.sim.compute.routing import Assumption, Routing
from sparsemesh.sim.compute.shapes import trust_again
from sparsemesh.sim.engine import MOST_TASKS, one_at_a_time
from sparsemesh.sim.errors import RankError
from sparsemesh.sim.mesh.files import TopologyLike, load_topology
from sparsemesh.sim.mesh.topology import Topology
from sparsemesh.sim.ranks.checkpoints import guard_checkpoints
from sparsemesh.sim.ranks.distributed import redirect_distributed
from sparsemesh.sim.ranks.gpu import stand_in_for_gpu
from sparsemesh.sim.ranks.host import stand_in_for_host
from sparsemesh.sim.ranks.numerics import compute_as_gpu
from sparsemesh.sim.ranks.outsiders import keep_modules_apart
from sparsemesh.sim.ranks.patches import Patches
from sparsemesh.sim.ranks.rank import Job, Terms
from sparsemesh.sim.ranks.script import Script
from sparsemesh.sim.ranks.state import restored
from sparsemesh.sim.result import Result, link_loads
from sparsemesh.sim.source import is_users

_NO_VALUES = (
    "This run is on shapes alone (--shapes-only, or values=False). "
    "Leave out any call that needs the tensors' memory, such as save_pretrained."
)


def simulate(
    fn: Callable[[], object],
    topology: TopologyLike,
    *,
    ranks: int | None = None,
    values: bool = True,
    routing: Routing = "even",
) -> Result:
    """Run a `torch.distributed` program on a machine that you do not have.

    Args:
        fn: What each rank runs. The default process group exists already.
        topology: A built-in such as "h100-8" or "h100-2x8", or the path of a YAML file.
        ranks: How many of its devices to use, from the first. Default: all.
        values: False runs on shapes alone, for sizes that this machine could not hold.
        routing: What a run without values assumes of a router's choices: "even", "skewed", or each expert's weight.

    Returns:
        Each rank's return value, the predicted time, the op log, the peaks of memory and the links' loads.

    Raises:
        SimulationError: On a deadlock, mismatched calls, a full memory, an unreachable peer, or a rank's exception.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function of no arguments, got {type(fn).__name__}; pass it without calling it")
    if not isinstance(values, bool):
        raise TypeError(f"values must be True or False, got {type(values).__name__}")
    machine = load_topology(topology)
    return run_job(fn, machine, count_ranks(machine, ranks), Terms(values, Assumption(routing)))


def count_ranks(machine: Topology, ranks: int | None) -> int:
    """Check how many are asked for. None is one on each device."""
    size = machine.devices if ranks is None else ranks
    if isinstance(size, bool) or not isinstance(size, Integral) or not 1 <= size <= machine.devices:
        raise ValueError(f"ranks must be from 1 to the {machine.devices} devices of {machine.name}, got {ranks!r}")
    if size > MOST_TASKS:
        raise ValueError(f"ranks is {size}, and the limit is {MOST_TASKS}; give fewer, or a smaller topology")
    return int(size)


def run_job(fn: Callable[[], object], machine: Topology, size: int, terms: Terms) -> Result:
    """`simulate`, for arguments that have been checked."""
    with one_at_a_time():
        trust_again()
        job = Job(fn, machine, size, terms, fn.slots if isinstance(fn, Script) else [])
        ranks = job.ranks[:1] if terms.first_only else job.ranks
        with restored(list(job.slots)), job.sharing, Patches(_own_namespaces(fn)) as patches:
            redirect_distributed(patches)
            stand_in_for_gpu(patches)
            compute_as_gpu(patches)
            stand_in_for_host(patches)
            if len(ranks) > 1:
                keep_modules_apart(patches)
            if not terms.values:
                guard_checkpoints(patches, job.note)
            if isinstance(fn, Script):
                fn.keep_its_ending(patches)
            try:
                seconds = job.engine.run(ranks)
            except RankError as error:
                if not terms.values:
                    error.args = ("\n  ".join([str(error), _NO_VALUES, *(f"Note: {note}" for note in job.notes)]),)
                raise
    terms.routing.check_used()
    timeline = job.engine.timeline
    return Result(
        returns=[rank.returned for rank in ranks],
        seconds=seconds,
        op_log=timeline.op_log(),
        peak_memory=[rank.memory.peak for rank in ranks],
        link_load=link_loads(timeline.network.carried, seconds),
        topology=machine,
        notes=list(job.notes),
    )


def _own_namespaces(fn: Callable[[], object]) -> Iterator[dict[str, Any]]:
    """Where the program may have said `from torch.distributed import init_process_group` before now."""
    yield getattr(inspect.unwrap(fn), "__globals__", {})
    for module in list(sys.modules.values()):
        namespace = getattr(module, "__dict__", {})
        if isinstance(file := namespace.get("__file__"), str) and is_users(file):
            yield namespace
