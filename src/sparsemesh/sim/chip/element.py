"""One processing element: what a kernel is given, and the task behind it."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal

import torch
from torch import Tensor

from sparsemesh.sim.chip.placement import Position, Region
from sparsemesh.sim.chip.queues import Queue
from sparsemesh.sim.chip.races import Races
from sparsemesh.sim.chip.scratch import Scratch
from sparsemesh.sim.compute.meter import unmetered
from sparsemesh.sim.engine import Engine, Task
from sparsemesh.sim.mesh.fabric import Fabric, Link
from sparsemesh.sim.mesh.topology import Elements
from sparsemesh.sim.ranks.state import random_slots, swapped_in
from sparsemesh.sim.result import Op
from sparsemesh.sim.timeline import Moment, Transfer

Direction = Literal["east", "west"]
Level = Literal["package", "cube", "element"]

_STEPS = {"east": 1, "west": -1}


class Launch:
    """What the elements of one launch share."""

    def __init__(self, fabric: Fabric, spec: Elements, sizes: Position, kernel: Callable[..., object]) -> None:
        self.fabric, self.spec, self.sizes, self.kernel = fabric, spec, sizes, kernel
        self.engine, self.slots = Engine(), random_slots()
        self.races = Races(math.prod(sizes))
        self.workers: dict[Position, Worker] = {}
        self.queues: dict[tuple[Position, str, int], Queue] = {}

    def neighbour(self, at: Position, level: str, step: int) -> "Worker":
        """The next element on a level's ring, or the one before."""
        return self.workers[at._replace(**{level: (getattr(at, level) + step) % getattr(self.sizes, level)})]

    def queue(self, sender: Position, level: str, step: int) -> Queue:
        """In a ring of two, east and west lead to the same element, by two queues."""
        if (key := (sender, level, step)) not in self.queues:
            self.queues[key] = Queue(self.workers[sender], self.neighbour(*key), self.spec.queue_depth)
        return self.queues[key]


class Worker(Task):
    """Runs the kernel on one element."""

    def __init__(self, launch: Launch, at: Position, device: int, arguments: Sequence[object]) -> None:
        levels = [f"{name} {place}" for name, place, size in zip(at._fields, at, launch.sizes, strict=True) if size > 1]
        super().__init__(launch.engine, " ".join(levels) or "the element", f"element {at.element}")
        self.launch, self.at, self.device, self._arguments = launch, at, device, arguments
        self.scratch = Scratch(self, device, launch.fabric.topology.device, launch.spec)
        self._state = [slot.first(len(launch.workers)) for slot in launch.slots]

    def turn(self) -> AbstractContextManager[None]:
        """Its own random state."""
        return swapped_in(self.launch.slots, self._state)

    def program(self) -> Any:
        """The kernel."""
        with torch.no_grad(), self.scratch.running():
            return self.launch.kernel(Element(self), *self._arguments)

    def move(self, op: Op, links: Sequence[Link], latency: float, after: list[Moment]) -> Moment:
        """Start a transfer, and log it as `op`. Return its end."""
        posted = self.stream.tail
        seconds = max((op.bytes / link.bandwidth for link in links), default=0)
        what = Transfer(latency, dict.fromkeys(links, 1), op.bytes, seconds)
        return self.engine.timeline.transfer(
            [posted, *after], what, lambda start, end: iter([op._replace(posted=posted.seconds, start=start, end=end)])
        )


class Element:
    """A kernel's first argument. Tiles are plain tensors, which count against the scratch while they are alive.

    Attributes:
        package, cube, element: Where it stands in each level's ring. East is the next number.
        packages, cubes, elements: The lengths of those rings.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker, self._launch, self._scratch = worker, worker.launch, worker.scratch
        self.package, self.cube, self.element = worker.at
        self.packages, self.cubes, self.elements = worker.launch.sizes
        self._last_dma = self._last_store = worker.engine.timeline.zero

    def load(self, region: Region) -> Tensor:
        """Copy from the cube's memory to a new tile: one `dma_read`."""
        values = self._values_of(region, "load")
        with unmetered():
            self._launch.races.load(self._worker, values)
            tile = values.clone(memory_format=torch.contiguous_format)
        self._admit(tile, "load")
        self._scratch.track(tile, self._dma("dma_read", tile), is_arriving=True)
        return tile

    def store(self, region: Region, tile: Tensor) -> None:
        """Copy a tile to the cube's memory: one `dma_write`."""
        values = self._values_of(region, "store")
        self._scratch.check_holds(tile, "store")
        if (tile.shape, tile.dtype) != (region.shape, region.dtype):
            raise ValueError(
                f"store got a {list(tile.shape)} {tile.dtype} tile for a {list(region.shape)} {region.dtype} region; "
                "slice the region, or convert the tile"
            )
        with unmetered():
            before, after = (
                each.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8) for each in (values, tile)
            )
            self._launch.races.store(self._worker, values, changes=not torch.equal(before, after))
            values.copy_(tile)
        self._last_store = self._dma("dma_write", tile)
        self._scratch.track(tile, self._last_store, is_arriving=False)

    def send(self, tile: Tensor, direction: Direction, *, level: Level = "cube") -> None:
        """Copy a tile to the queue of the neighbour on a level's ring: one `ipcq_copy`. A full queue blocks."""
        worker, step = self._worker, self._step(direction, level)
        self._scratch.check_holds(tile, "send")
        queue, target = self._launch.queue(worker.at, level, step), self._launch.neighbour(worker.at, level, step)
        queue.reserve(f"send({direction!r}, level={level!r})")
        links, hops, latency = self._route(target)
        lane, detail = f"{worker.stream.name} queues", f"{direction}, to the next {level}"
        op = Op(worker.device, "ipcq_copy", target.device, tile.nbytes, 0, 0, hops, "communication", lane, 0, detail)
        # After the stores, so that a tile can tell a neighbour that they are there.
        end = worker.move(op, links, latency, [queue.last_arrival, self._last_store, *self._scratch.arrivals(tile)])
        self._scratch.track(tile, end, is_arriving=False)
        with unmetered():
            queue.put(tile.clone(memory_format=torch.contiguous_format), end, self._launch.races.send(worker))

    def recv(self, direction: Direction, *, level: Level = "cube") -> Tensor:
        """The next tile from the neighbour in this direction, which sent it the opposite way."""
        step = self._step(direction, level)
        sender = self._launch.neighbour(self._worker.at, level, step)
        tile, arrival, _, clock = self._launch.queue(sender.at, level, -step).take(
            f"recv({direction!r}, level={level!r})"
        )
        self._launch.races.receive(self._worker, clock)
        self._admit(tile, "recv")
        # Later loads and stores go after it, as the tile may be a signal for them.
        self._last_dma = self._worker.engine.timeline.latest(self._last_dma, arrival)
        self._scratch.track(tile, arrival, is_arriving=True)
        return tile

    def _step(self, direction: str, level: str) -> int:
        if not isinstance(direction, str) or direction not in _STEPS:
            raise ValueError(f"direction must be 'east' or 'west', got {direction!r:.40}")
        if level not in Position._fields:
            raise ValueError(f"level must be 'element', 'cube' or 'package', got {level!r:.40}")
        return _STEPS[direction]

    def _values_of(self, region: Region, op: str) -> Tensor:
        if not isinstance(region, Region):
            raise TypeError(f"{op} takes a region first, got {type(region).__name__}; pass a placed tensor to launch")
        if region._device != self._worker.device:
            raise ValueError(f"{op} got a region of another cube's memory; have that cube load it and send it")
        return region._values

    def _admit(self, tile: Tensor, op: str) -> None:
        self._worker.check_stop()
        self._scratch.memory.add(tile, op)
        self._scratch.settle()

    def _dma(self, name: str, tile: Tensor) -> Moment:
        """An element's go in order. The elements of a cube share its memory's bandwidth, for reads and writes."""
        worker = self._worker
        bandwidth = self._launch.fabric.topology.device.memory_bandwidth
        link = Link(f"memory of device {worker.device}", "its elements", -1, bandwidth)
        op = Op(worker.device, name, None, tile.nbytes, 0, 0, 0, "memory", f"{worker.stream.name} DMA")
        after = [self._last_dma, *self._scratch.arrivals(tile)]
        self._last_dma = worker.move(op, [link], self._launch.spec.latency, after)
        return self._last_dma

    def _route(self, target: Worker) -> tuple[Sequence[Link], int, float]:
        """The links, the hops and the latency."""
        source, fabric, spec = self._worker, self._launch.fabric, self._launch.spec
        if source.device == target.device and source is not target:
            ends = (f"device {source.device} {each.stream.name}" for each in (source, target))
            return [Link(next(ends), next(ends), -1, spec.bandwidth)], 1, spec.latency
        route = fabric.route(source.device, target.device)
        latency = spec.latency + sum(fabric.topology.levels[depth].latency for depth in route.hops)
        return route.links, len(route.hops), latency
