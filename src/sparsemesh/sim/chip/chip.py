"""`Chip`: the cubes and elements that kernels are launched on."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product
from typing import Literal

from torch import Tensor

from sparsemesh.sim.chip.element import Launch, Worker
from sparsemesh.sim.chip.placement import Placed, Position
from sparsemesh.sim.compute.memory import Memory
from sparsemesh.sim.engine import MOST_TASKS, one_at_a_time
from sparsemesh.sim.errors import MismatchError
from sparsemesh.sim.mesh.fabric import Fabric
from sparsemesh.sim.mesh.files import TopologyLike, load_topology
from sparsemesh.sim.mesh.snake import snake
from sparsemesh.sim.ranks.state import restored
from sparsemesh.sim.result import Result, link_loads

Layout = Literal["replicated", "rows", "columns"]


@dataclass(frozen=True)
class KernelResult(Result):
    """One launch. A rank is a cube's device number. `returns` has one for each element: by package, cube, element."""

    peak_scratch: list[int] = field(repr=False)
    """Bytes, in the order of `returns`."""


def _count(name: str, given: int | None, most: int) -> int:
    if given is not None and (type(given) is not int or not 1 <= given <= most):
        raise ValueError(f"{name} must be from 1 to the {most} that the topology has, got {given!r}")
    return given or most


class Chip:
    """A rectangle of cubes in each package, from its first corner. The cubes are numbered along a snake.

    Args:
        topology: One whose device has `elements`, and whose first level is a grid: "cube-4x4", or "cube-2x4x4".
        cubes: The rectangle's rows and columns. Default: the whole grid.
        elements: How many of each cube's to use. Default: all.
        packages: How many to use. Default: all.

    Attributes:
        devices: The device number of each cube of each package, in the order of the ring.
    """

    def __init__(
        self,
        topology: TopologyLike = "cube-4x4",
        *,
        cubes: tuple[int, int] | None = None,
        elements: int | None = None,
        packages: int | None = None,
    ) -> None:
        self.topology = machine = load_topology(topology)
        spec, grid, span = machine.device.elements, machine.levels[0].grid, machine.spans[1]
        if spec is None or grid is None:
            raise ValueError(
                f"topology {machine.name} is no chip, which needs device.elements and levels[0].grid; use cube-4x4"
            )
        cubes = grid if cubes is None else cubes
        is_pair = isinstance(cubes, tuple | list) and len(cubes) == 2
        if not (is_pair and all(type(n) is int and 1 <= n <= most for n, most in zip(cubes, grid, strict=True))):
            raise ValueError(f"cubes must be (rows, columns), from (1, 1) to the grid's {grid}; got {cubes!r}")
        ring = [row * grid[1] + column for row, column in snake(*cubes)]
        self._sizes = Position(
            _count("packages", packages, machine.devices // span), len(ring), _count("elements", elements, spec.count)
        )
        if (total := self._sizes.package * self._sizes.cube * self._sizes.element) > MOST_TASKS:
            raise ValueError(
                f"this is {total} elements, and the limit is {MOST_TASKS}; give fewer packages or elements"
            )
        self.devices = [[package * span + device for device in ring] for package in range(self._sizes.package)]
        self._spec, self._fabric, self._notes = spec, Fabric(machine), []
        self._memories = {
            device: Memory(f"the memory of device {device}", machine.device.memory, "split more, and replicate less")
            for ring in self.devices
            for device in ring
        }
        if (hops := len(self._fabric.route(ring[-1], ring[0]).hops)) > 1:
            self._notes.append(
                f"{cubes[0]}x{cubes[1]} cubes hold no ring of one-hop steps: between the last cube and the first, "
                f"a tile takes {hops} hops"
            )

    def place(
        self,
        tensor: Tensor,
        *,
        package: Layout = "replicated",
        cube: Layout = "replicated",
        element: Layout = "replicated",
    ) -> Placed:
        """Copy a tensor to the cubes' memories, at no cost in time.

        Each level divides what the level above it was given: by "rows" the first dimension, by "columns" the last.
        """
        placed = Placed(tensor, {"package": package, "cube": cube, "element": element}, self._sizes, self.devices)
        for (at_package, at_cube), shard in placed._shards.items():
            self._memories[self.devices[at_package][at_cube]].add(shard, "place")
        return placed

    def launch(self, kernel: Callable[..., object], *arguments: object) -> KernelResult:
        """Run `kernel(element, *arguments)` on every element. For a placed tensor, each gets its own `Region` of it.

        Raises:
            SimulationError: On a deadlock, a full scratch, a tile that nobody receives, or a kernel's exception.
        """
        if not callable(kernel):
            raise TypeError(f"kernel must be a function, got {type(kernel).__name__}; pass it without calling it")
        for number, argument in enumerate(arguments, start=1):
            if isinstance(argument, Tensor) or (isinstance(argument, Placed) and argument._devices is not self.devices):
                raise ValueError(f"argument {number} of the kernel is not on this chip; pass what its `place` returns")
        with one_at_a_time():
            launch = Launch(self._fabric, self._spec, self._sizes, kernel)
            for at in map(Position._make, product(*map(range, self._sizes))):
                own = [each._region(at) if isinstance(each, Placed) else each for each in arguments]
                launch.workers[at] = Worker(launch, at, self.devices[at.package][at.cube], own)
            workers, timeline = list(launch.workers.values()), launch.engine.timeline
            with restored(launch.slots):
                seconds = launch.engine.run(workers)
        for queue in launch.queues.values():
            if queue.messages:
                raise MismatchError(
                    f"mismatch: {queue.receiver.name} finished, and never received {len(queue.messages)} of the tiles "
                    f"that {queue.sender.name} sent\n  at {queue.messages[0].line.quoted}"
                )
        held = {device: memory.used for device, memory in self._memories.items()}
        return KernelResult(
            returns=[worker.returned for worker in workers],
            seconds=seconds,
            op_log=timeline.op_log(),
            peak_memory=[held.get(device, 0) for device in range(max(held) + 1)],
            link_load=link_loads(timeline.network.carried, seconds),
            topology=self.topology,
            notes=list(self._notes),
            peak_scratch=[worker.scratch.memory.peak for worker in workers],
        )
