"""How long traffic takes when it has the links to itself."""

from typing import Any, NamedTuple

from sparsemesh.sim.mesh.algorithms import Traffic
from sparsemesh.sim.mesh.topology import Topology


class Cost(NamedTuple):
    """One algorithm on one machine. A size is a number of bytes, or an array of them."""

    traffic: Traffic
    latency: float
    per_byte: float
    per_chunk: float

    def moving(self, size: Any) -> Any:
        """The seconds that follow the latency.

        In c chunks, a transfer of t seconds loses t / c to filling its pipeline, and c times a chunk's overhead.
        At the best c the two losses are equal.
        """
        seconds = self.per_byte * size
        return seconds + 2 * (seconds * self.per_chunk) ** 0.5

    def seconds(self, size: Any) -> Any:
        """The whole call."""
        return self.latency + self.moving(size)


def cost_of(traffic: Traffic, topology: Topology) -> Cost:
    """The longest chain of hops, the busiest link, and the copy of what stays on the device."""
    levels, library = topology.levels, topology.library
    wires = {depth: load / levels[depth].bandwidth for depth, load in traffic.busiest.items()}
    latency = library.startup + sum(levels[depth].latency for depth in traffic.chain)
    if traffic.adding_level is not None and (reduction := levels[traffic.adding_level].reduction):
        wires[traffic.adding_level] /= reduction.efficiency
        latency += reduction.latency
    pace = library.direct if traffic.algorithm == "direct" and library.direct else library
    copying = traffic.copied / (pace.copy_bandwidth or topology.device.memory_bandwidth / 2)
    chunk = pace.chunk + sum(levels[depth].chunk for depth in wires if traffic.algorithm != "direct")
    return Cost(traffic, latency, max(wires.values(), default=0) + copying, chunk)
