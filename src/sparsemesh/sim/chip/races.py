"""Loads and stores that no signal puts in order. Here they happen in one order, and on a chip in either."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from sparsemesh.sim.compute.extents import Extent
from sparsemesh.sim.engine import Task
from sparsemesh.sim.errors import SimulationError
from sparsemesh.sim.source import Line, calling_line

Clock = NDArray[np.int32]
"""For each element, how many of its sends something comes after."""


class _Access(NamedTuple):
    task: Task
    sends: int
    """Those that its element had made before it."""
    line: Line


class Races:
    """Vector clocks. A store that changes nothing counts as a load, so elements may all store one result."""

    def __init__(self, elements: int) -> None:
        self._numbers: dict[Task, int] = {}
        self._clocks = np.zeros((elements, elements), np.int32)
        self._accesses: dict[tuple[int, bool], dict[int, dict[Extent, _Access]]] = {}
        """By storage and whether they changed it, and then by element."""

    def send(self, task: Task) -> Clock:
        """What travels with a tile."""
        number = self._number(task)
        self._clocks[number, number] += 1
        return np.array(self._clocks[number])

    def receive(self, task: Task, clock: Clock) -> None:
        """From now on the task comes after all that the sender did."""
        own = self._clocks[self._number(task)]
        np.maximum(own, clock, out=own)

    def load(self, task: Task, values: Tensor) -> None:
        """End the run if another element's store could come before or after this."""
        self._check(task, values, "loads", has_changed=True)
        self._record(task, values, has_changed=False)

    def store(self, task: Task, values: Tensor, changes: bool) -> None:
        """The same, and for its loads."""
        if changes:
            self._check(task, values, "stores to", has_changed=True)
            self._check(task, values, "stores to", has_changed=False)
        self._record(task, values, changes)

    def _number(self, task: Task) -> int:
        return self._numbers.setdefault(task, len(self._numbers))

    def _by_element(self, values: Tensor, has_changed: bool) -> dict[int, dict[Extent, _Access]]:
        return self._accesses.setdefault((id(values.untyped_storage()), has_changed), {})

    def _record(self, task: Task, values: Tensor, has_changed: bool) -> None:
        number = self._number(task)
        access = _Access(task, int(self._clocks[number, number]), calling_line())
        self._by_element(values, has_changed).setdefault(number, {})[Extent.of(values)] = access

    def _check(self, task: Task, values: Tensor, does: str, has_changed: bool) -> None:
        number, extent = self._number(task), Extent.of(values)
        for other, accesses in self._by_element(values, has_changed).items():
            for there, access in accesses.items() if other != number else ():
                if access.sends >= self._clocks[number, other] and there.overlaps(extent):
                    message = (
                        f"race: {task.name} {does} memory that {access.task.name} uses, in no fixed order\n"
                        f"  at {calling_line().quoted}\n  and {access.line.quoted}\n"
                        "  Give each its own part, or have the first send the second a tile when it is done."
                    )
                    task.fail(SimulationError(message))
