"""An element's scratch, and the transfers into it and out of it that are under way."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage

from sparsemesh.sim.compute.memory import Memory
from sparsemesh.sim.compute.meter import Meter
from sparsemesh.sim.compute.roofline import Call, Charge
from sparsemesh.sim.engine import Task
from sparsemesh.sim.mesh.topology import Device, Elements
from sparsemesh.sim.timeline import Moment


class _Moving(NamedTuple):
    tile: "weakref.ref[UntypedStorage]"
    end: Moment
    is_arriving: bool


class Scratch(Meter):
    """Transfers run beside the kernel, which waits only when it must.

    That is to read a tile that is still arriving, and to overwrite a tile in transfer or take the room that it had.
    """

    def __init__(self, task: Task, rank: int, cube: Device, elements: Elements) -> None:
        share = {rate: getattr(cube, rate) / elements.count for rate in ("matmul_16bit", "matmul_32bit", "attention")}
        device = cube.model_copy(update=share | {"memory_bandwidth": elements.scratch_bandwidth})
        cure = "take smaller tiles, or `del` those that you are done with"
        super().__init__(task, rank, device, Memory(f"the scratch of {task.name}", elements.scratch, cure))
        self._moving: list[_Moving] = []

    def check_holds(self, tile: Tensor, op: str) -> None:
        """An element reaches no tensor but those in its scratch."""
        if not isinstance(tile, Tensor):
            raise TypeError(f"{op} takes a tile, which is a tensor; got {type(tile).__name__}")
        if self.memory.find(tile) is None:
            raise ValueError(f"{op} got a tensor that is not in this element's scratch; place it, and load it")

    def track(self, tile: Tensor, end: Moment, *, is_arriving: bool) -> None:
        """Note a transfer."""
        self._moving.append(_Moving(weakref.ref(tile.untyped_storage()), end, is_arriving))

    def arrivals(self, tile: Tensor) -> list[Moment]:
        """When a tile will be whole."""
        return [each.end for each in self._moving if each.is_arriving and each.tile() is tile.untyped_storage()]

    def settle(self, read: Sequence[Tensor] = (), written: Sequence[Tensor] = ()) -> None:
        """Wait for the transfers that stand in the way of an op."""
        reads, writes = ({id(tile.untyped_storage()) for tile in tiles} for tiles in (read, written))
        moving, self._moving = self._moving, []
        for each in moving:
            storage = each.tile()
            if storage is None or id(storage) in writes or (each.is_arriving and id(storage) in reads):
                self.task.stream.wait(each.end)
            else:
                self._moving.append(each)

    def run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        """Compute an op on tiles."""
        if (name := func.overloadpacket.__name__) != "lift_fresh":
            for tile in inputs:
                self.check_holds(tile, name)
        return func(*args, **kwargs)

    def charge(self, call: Call) -> Charge | None:
        """Cost an op, which starts when its tiles are there."""
        self.settle(call.inputs, call.outputs)
        return super().charge(call)
