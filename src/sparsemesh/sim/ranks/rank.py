"""One rank, and the job that all of them belong to."""

import itertools
from collections import ChainMap
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from sparsemesh.core import registry
from sparsemesh.sim.compute.memory import Memory
from sparsemesh.sim.compute.meter import Meter, is_wrapper, unmetered
from sparsemesh.sim.compute.roofline import Call, Charge, Charges, Context
from sparsemesh.sim.compute.routing import Assumption
from sparsemesh.sim.compute.shapes import MOST_KEPT, Shapes, written_by
from sparsemesh.sim.engine import Engine, Task, running_task
from sparsemesh.sim.mesh.fabric import Fabric
from sparsemesh.sim.mesh.topology import Topology
from sparsemesh.sim.ranks.channel import Channel
from sparsemesh.sim.ranks.devices import OnTheCpu, local
from sparsemesh.sim.ranks.group import BACKEND, Group
from sparsemesh.sim.ranks.mirror import Mirror
from sparsemesh.sim.ranks.post import Post
from sparsemesh.sim.ranks.sharing import Sharing
from sparsemesh.sim.ranks.state import Slot, process_slots, swapped_in
from sparsemesh.sim.ranks.store import Store

_CUDA_GRANULE = 512
_serials = itertools.count()
"""No two ranks of any two runs have the same."""


class Terms(NamedTuple):
    """How faithful a run is."""

    values: bool
    routing: Assumption
    first_only: bool = False
    """Run rank 0 alone, as if all the others did the same."""
    most_kept: int = MOST_KEPT
    host_seconds: float = 0
    """What the host takes over each op."""


class Job:
    """What the ranks share."""

    def __init__(
        self, fn: Callable[[], object], topology: Topology, size: int, terms: Terms, slots: Sequence[Slot]
    ) -> None:
        self.fn, self.topology, self.terms = fn, topology, terms
        self.values, self.routing = terms.values, terms.routing
        self.engine, self.fabric = Engine(), Fabric(topology)
        self.per_node = min(topology.spans[1], size)
        self.slots = [*process_slots(size, self.per_node), *slots]
        self.charges: Charges = dict(ChainMap(*registry.collect("costs", "CHARGES")))
        self.notes: dict[str, None] = {}
        self.ranks = [Rank(self, number) for number in range(size)]
        self.store = Store(self.ranks)
        self.sharing = Sharing({rank: rank.memory for rank in self.ranks})
        self._channels: dict[tuple[str, Sequence[int]], Channel] = {}

    def note(self, assumption: str) -> None:
        """Tell the user, once."""
        self.notes[assumption] = None

    def channel(self, name: str, ranks: Sequence[int]) -> Channel:
        """Ranks that make their groups in different orders give them different names, and never meet."""
        key = (name, tuple(ranks) or range(len(self.ranks)))
        if key not in self._channels:
            kind = Mirror if self.terms.first_only else Channel
            self._channels[key] = kind(f"group {name}" if ranks else "world", key[1], self.ranks, self.fabric)
        return self._channels[key]


class Rank(Task):
    """One simulated process, on one device."""

    def __init__(self, job: Job, number: int) -> None:
        super().__init__(job.engine, f"rank {number}", "default stream", job.terms.host_seconds)
        self.job, self.number, self.serial = job, number, next(_serials)
        self.local_number = number % job.per_node
        cure = "shard or checkpoint more, or take a smaller batch"
        self.memory = Memory(f"rank {number}'s memory", job.topology.device.memory, cure, _CUDA_GRANULE)
        self.shapes = None if job.values else Shapes(self.draw, job.note, job.terms.most_kept)
        self.devices = OnTheCpu(self, self.memory, self.shapes, self.reads, self.rebinds)
        self.pending: dict[Post, Channel] = {}
        self.spawns = 0
        self._state: list[Any] = []

    def turn(self) -> AbstractContextManager[None]:
        """Its own random state, variables and groups. The job gains slots as parts of torch are first used."""
        self._state += [slot.first(self.number) for slot in self.job.slots[len(self._state) :]]
        return swapped_in(self.job.slots, self._state)

    def value_of(self, slot: Slot) -> Any:
        """As its last turn left it."""
        return self._state[self.job.slots.index(slot)]

    def program(self) -> Any:
        """The user's function, between joining the job and leaving it."""
        with ExitStack() as stack:
            stack.callback(lambda: dist.is_initialized() and dist.destroy_process_group())
            dist.init_process_group(BACKEND)
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(_RankMeter(self).running())
            stack.enter_context(self.devices)
            returned = self.job.fn()
            self.synchronize()
            return returned

    def new_group(self, name: str, ranks: Sequence[int], place: int) -> Group:
        """No ranks stands for all."""
        return Group(self.job.channel(name, ranks), place, self.pending, self._uses_in_call)

    def uses(self, tensors: Sequence[Tensor], written: Callable[[], list[Tensor]]) -> None:
        """End the run if another rank has changed one of them."""
        if len(self.job.ranks) > 1 and not self.job.terms.first_only:
            self.job.sharing.check(self, tensors, written)

    def reads(self, tensor: Tensor) -> None:
        """The same, for what does not pass through an op."""
        with unmetered():
            if torch._C._has_storage(part := local(tensor)) and not is_wrapper(type(part)):
                self.uses([part], list)

    def rebinds(self, tensor: Tensor, value: Tensor) -> None:
        """It gives a tensor other data, or a gradient."""
        with unmetered():
            parts = local(tensor), local(value)
            is_plain = all(torch._C._has_storage(part) and not is_wrapper(type(part)) for part in parts)
            if is_plain and len(self.job.ranks) > 1:
                self.job.sharing.rebind(self, *parts)

    def _uses_in_call(self, post: Post) -> None:
        with torch._C.DisableTorchFunction():
            self.uses([*post.sends, *post.receives], lambda: post.receives)

    def synchronize(self) -> None:
        """Wait for every call and every stream."""
        for post, channel in list(self.pending.items()):
            self.stream.wait(channel.finish(post))
        self.pending.clear()
        for stream in self.streams:
            self.stream.wait(stream.tail)
        self.host_waits(self.stream.tail)

    def draw(self, tokens: int, experts: int, top_k: int) -> Tensor:
        """The experts that its tokens are assumed to choose."""
        self.job.note(f"where topk chose {top_k} of {experts}, it assumed {self.job.routing.describe(experts)}")
        return self.job.routing.draw(tokens, experts, top_k, self.number)


def running_rank() -> Rank | None:
    """None on any other thread."""
    return task if isinstance(task := running_task(), Rank) else None


def this_rank() -> Rank:
    """For code that only a rank's thread reaches."""
    rank = running_rank()
    assert rank is not None
    return rank


class _RankMeter(Meter):
    """Adds runs without values, and our own ops."""

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank, rank.number, rank.job.topology.device, rank.memory)
        self._rank, self._context = rank, Context(self.device, rank.job.note, rank.draw)

    def run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        if not func.is_view:
            self._rank.uses(inputs, lambda: written_by(func, args, kwargs))
        if func is torch.ops.aten.set_.source_Tensor:
            self._rank.rebinds(*inputs)
        shapes = self._rank.shapes
        return shapes.run(func, args, kwargs, inputs) if shapes else func(*args, **kwargs)

    def charge(self, call: Call) -> Charge | None:
        cost = self._rank.job.charges.get(call.name)
        return cost(call, self._context) if cost else super().charge(call)
