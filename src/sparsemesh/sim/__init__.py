"""The mesh simulator: real rank programs, with values, predicted time and an op log (docs/reference/simulator.md)."""

from sparsemesh.sim.api import simulate
from sparsemesh.sim.chip.chip import Chip, KernelResult
from sparsemesh.sim.chip.element import Direction, Element, Level
from sparsemesh.sim.chip.placement import Placed, Region
from sparsemesh.sim.errors import (
    DeadlockError,
    MismatchError,
    OutOfMemoryError,
    RankError,
    SimulationError,
    UnreachableError,
)
from sparsemesh.sim.mesh.files import TopologyError, load_topology
from sparsemesh.sim.mesh.topology import Topology
from sparsemesh.sim.report.picture import plot
from sparsemesh.sim.report.trace import write_trace
from sparsemesh.sim.result import LinkLoad, Op, Overlap, Result

__all__ = [
    "Chip",
    "DeadlockError",
    "Direction",
    "Element",
    "KernelResult",
    "Level",
    "LinkLoad",
    "MismatchError",
    "Op",
    "OutOfMemoryError",
    "Overlap",
    "Placed",
    "RankError",
    "Region",
    "Result",
    "SimulationError",
    "Topology",
    "TopologyError",
    "UnreachableError",
    "load_topology",
    "plot",
    "simulate",
    "write_trace",
]
