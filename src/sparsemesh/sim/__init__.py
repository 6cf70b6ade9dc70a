"""The mesh simulator: real rank programs, with values, predicted time and an op log. See docs/simulator.md."""

from sparsemesh.sim.api import simulate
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
from sparsemesh.sim.result import LinkLoad, Op, Overlap, Result

__all__ = [
    "DeadlockError",
    "LinkLoad",
    "MismatchError",
    "Op",
    "OutOfMemoryError",
    "Overlap",
    "RankError",
    "Result",
    "SimulationError",
    "Topology",
    "TopologyError",
    "UnreachableError",
    "load_topology",
    "simulate",
]
