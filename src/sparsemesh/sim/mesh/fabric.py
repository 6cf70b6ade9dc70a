"""The links of a topology, and the route from one device to another."""

from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import groupby, pairwise
from typing import NamedTuple

import networkx as nx

from sparsemesh.sim.errors import UnreachableError
from sparsemesh.sim.mesh.snake import snake
from sparsemesh.sim.mesh.topology import Level, Topology


class Link(NamedTuple):
    """One direction of a wire. An end is a device's number, or the name of a switch or of a part of a device."""

    source: int | str
    target: int | str
    level: int
    """Its place in the topology's levels; -1 inside a device."""
    bandwidth: float

    def __str__(self) -> str:
        return " -> ".join(f"device {end}" if isinstance(end, int) else end for end in self[:2])


class Route(NamedTuple):
    """The way that a message takes."""

    links: tuple[Link, ...] = ()
    hops: tuple[int, ...] = ()
    """The level of each. Crossing a switch is one hop over two links."""

    def then(self, other: "Route") -> "Route":
        """This route, and from its end the other."""
        return Route(self.links + other.links, self.hops + other.hops)


def switch_name(level: Level, number: int) -> str:
    """As links and pictures know it."""
    return f"{level.name} switch {number}"


def wiring(level: Level) -> "nx.Graph[int]":
    """Which members of a level without a switch are joined."""
    graph: nx.Graph[int] = nx.empty_graph(level.members)
    if level.grid:
        columns, grid = level.grid[1], nx.grid_2d_graph(*level.grid, periodic=level.wrap)
        graph.add_edges_from((a[0] * columns + a[1], b[0] * columns + b[1]) for a, b in grid.edges)
    graph.add_edges_from(level.links or ())
    return graph


class Fabric:
    """Routes are fixed: the fewest hops, and on a grid along the row first."""

    def __init__(self, topology: Topology) -> None:
        self.topology, self._spans = topology, topology.spans
        self._paths, self.port = cache(self._find_paths), cache(self._port)
        self.route = lru_cache(maxsize=2**16)(self._route)

    def level_between(self, a: int, b: int) -> int:
        """The outermost level on which two devices are in different members."""
        return next(depth for depth, span in enumerate(self._spans[1:]) if a // span == b // span)

    def _route(self, source: int, target: int) -> Route:
        """To the source's port on the level between them, across that level, and on from the target's port."""
        if source == target:
            return Route()
        depth = self.level_between(source, target)
        level, span = self.topology.levels[depth], self._spans[depth]
        leaving = self._gateway(source, depth)
        if level.is_switch:
            entering = self._gateway(target, depth)
            across = Route((self.port(leaving, depth)[0], self.port(entering, depth)[1]), (depth,))
        else:
            first, last = source // span % level.members, target // span % level.members
            if last not in (paths := self._paths(depth, first)):
                raise UnreachableError(
                    f"no route leads from device {source} to device {target}: levels[{depth}].links of "
                    f"{self.topology.name} does not join members {first} and {last}; add a link, or use other ranks"
                )
            stops = [leaving + (member - first) * span for member in paths[last]]
            links = tuple(Link(a, b, depth, level.bandwidth) for a, b in pairwise(stops))
            across, entering = Route(links, (depth,) * len(links)), stops[-1]
        if (leaving, entering) == (source, target):
            return across
        return self.route(source, leaving).then(across).then(self.route(entering, target))

    def cells(self, devices: Sequence[int]) -> tuple[int, list[list[int]]]:
        """The innermost level that joins any of two or more devices, and those that it joins, each in ring order."""
        ordered = sorted(devices)
        depth = min(self.level_between(a, b) for a, b in pairwise(ordered))
        groups = groupby(ordered, lambda device: device // self._spans[depth + 1])
        return depth, [self._ring_order(list(cell), depth) for _, cell in groups]

    def _ring_order(self, cell: list[int], depth: int) -> list[int]:
        """A snake, where the devices fill a rectangle of a grid."""
        level = self.topology.levels[depth]
        if not level.grid:
            return cell
        at = {divmod(device // self._spans[depth] % level.members, level.grid[1]): device for device in cell}
        rows, columns = (sorted(set(axis)) for axis in zip(*at, strict=True))
        if len(rows) * len(columns) != len(cell):
            return cell
        return [at[rows[row], columns[column]] for row, column in snake(len(rows), len(columns))]

    def _gateway(self, device: int, depth: int) -> int:
        """The device that holds this one's port. A member's ports are spread evenly over its devices."""
        span = self._spans[depth]
        ports = self.topology.levels[depth].ports or span
        port = device % span * ports // span
        return device - device % span + -(-port * span // ports)

    def _port(self, device: int, depth: int) -> tuple[Link, Link]:
        """The links from a device up to a level's switch, and down from it."""
        level = self.topology.levels[depth]
        switch = switch_name(level, device // self._spans[depth + 1])
        return Link(device, switch, depth, level.bandwidth), Link(switch, device, depth, level.bandwidth)

    def _find_paths(self, depth: int, first: int) -> dict[int, list[int]]:
        level = self.topology.levels[depth]
        columns = level.grid[1] if level.grid else level.members

        def length(a: int, b: int, _: object) -> float:
            along_another_row = a // columns == b // columns != first // columns
            return 1 + along_another_row / level.members

        return dict(nx.single_source_dijkstra_path(wiring(level), first, weight=length))
