"""The ways to run each collective, as the bytes that they put on each link and the hops that they wait for.

Libraries cut a message into chunks, so an algorithm's steps overlap: it takes the latency of its longest chain of
hops, and then the time of its busiest link. Sizes follow nccl-tests, and loads are for a size of one byte.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

from sparsemesh.sim.mesh.fabric import Fabric, Link, Route

Ranks = Sequence[int]


@dataclass(frozen=True)
class Traffic:
    """What one algorithm asks of the machine."""

    algorithm: str
    loads: Mapping[Link, float] = field(default_factory=dict)
    chain: tuple[int, ...] = ()
    """The level of each hop that must wait for the one before."""
    copied: float = 0
    """The share that stays on its device, and is copied there."""
    adding_level: int | None = None
    """The level whose switch does the adding."""

    @cached_property
    def busiest(self) -> dict[int, float]:
        """The largest load on each level."""
        largest: dict[int, float] = {}
        for link, load in self.loads.items():
            largest[link.level] = max(largest.get(link.level, 0), load)
        return largest


def _summed(loads: Iterable[tuple[Link, float]]) -> dict[Link, float]:
    total: dict[Link, float] = defaultdict(float)
    for link, load in loads:
        total[link] += load
    return dict(total)


def _longest(chains: Iterable[tuple[int, ...]]) -> tuple[int, ...]:
    """Outer levels are the slow ones."""
    return max(chains, key=lambda chain: (sum(chain), len(chain)), default=())


def together(parts: Sequence[Traffic], share: float = 1) -> Traffic:
    """The same algorithm on several groups at once, each on a share of the bytes."""
    loads = _summed((link, load * share) for part in parts for link, load in part.loads.items())
    return replace(parts[0], loads=loads, chain=_longest(part.chain for part in parts), copied=parts[0].copied * share)


def direct(fabric: Fabric, messages: Iterable[tuple[int, int, float]]) -> Traffic:
    """Each (source, target, size) goes by its own route, all at once."""
    loads: dict[Link, float] = defaultdict(float)
    chains, copied = set(), 0.0
    for source, target, size in messages:
        if source == target:
            copied = max(copied, size)
        route = fabric.route(source, target)
        chains.add(route.hops)
        for link in route.links:
            loads[link] += size
    return Traffic("direct", dict(loads), _longest(sorted(chains)), copied)


def _rings(fabric: Fabric, ranks: Ranks, root: int | None) -> list[list[Route]]:
    """The steps of each ring. Over several nodes there is a ring for each device of a node, to use all its ports."""
    _, cells = fabric.cells(ranks)
    rings = []
    for turn in range(min(map(len, cells)) if len(cells) > 1 else 1):
        order = [device for cell in cells for device in cell[turn:] + cell[:turn]]
        start = 0 if root is None else order.index(root)
        rings.append([fabric.route(a, b) for a, b in pairwise(order[start:] + order[: start + 1])])
    return rings


def _ring(fabric: Fabric, ranks: Ranks, laps: int) -> Traffic:
    """In a lap each rank's chunk visits all the others."""
    rings, count = _rings(fabric, ranks, None), len(ranks)
    load = laps * (count - 1) / count / len(rings)
    loads = _summed((link, load) for ring in rings for step in ring for link in step.links)
    quickest_first = sorted((step.hops for step in rings[0]), key=lambda hops: (sum(hops), len(hops)))
    return Traffic("ring", loads, tuple(hop for hops in quickest_first[1:] for hop in hops) * laps, 1 / count)


def _chain(fabric: Fabric, ranks: Ranks, root: int, outward: bool) -> Traffic:
    """The whole message passes along the ring, from the root or to it."""
    rings = [ring[:-1] if outward else ring[1:] for ring in _rings(fabric, ranks, root)]
    loads = _summed((link, 1 / len(rings)) for ring in rings for step in ring for link in step.links)
    return Traffic("ring", loads, tuple(hop for step in rings[0] for hop in step.hops))


def _tree(fabric: Fabric, ranks: Ranks) -> Traffic:
    """Up two binary trees and down again, half the bytes on each. The leaves of one are the other's inner nodes."""
    messages, chains = [], []
    for heap in (sorted(ranks), sorted(ranks, reverse=True)):
        from_root: list[tuple[int, ...]] = [()]
        for place, child in enumerate(heap[1:]):
            parent = heap[place // 2]
            messages += [(child, parent, 0.5), (parent, child, 0.5)]
            from_root.append(from_root[place // 2] + fabric.route(parent, child).hops)
        chains += from_root
    return Traffic("tree", direct(fabric, messages).loads, _longest(chains) * 2)


def _in_switch(fabric: Fabric, ranks: Ranks, depth: int) -> Traffic:
    """Each rank sends its all for the switch to add, gets its chunk of the sum, and has the switch hand that out."""
    links = (link for rank in ranks for link in fabric.port(rank, depth))
    return Traffic("in-switch", dict.fromkeys(links, 1 + 1 / len(ranks)), (depth, depth), adding_level=depth)


def _all_reduce(fabric: Fabric, ranks: Ranks) -> Iterator[Traffic]:
    depth, cells = fabric.cells(ranks)
    level = fabric.topology.levels[depth]
    can_add = level.reduction is not None and level.ports is None
    yield _ring(fabric, ranks, laps=2)
    if len(cells) == 1:
        if level.trees:
            yield _tree(fabric, ranks)
        if can_add:
            yield _in_switch(fabric, ranks, depth)
    elif len({len(cell) for cell in cells}) == 1:
        # Each cell scatters its sum among its ranks, each chunk is summed across the cells, and the cells gather.
        insides = [together([_ring(fabric, cell, laps=2) for cell in cells])]
        if can_add:
            insides.append(together([_in_switch(fabric, cell, depth) for cell in cells]))
        columns = [_all_reduce(fabric, column) for column in zip(*cells, strict=True)]
        for parts in zip(*columns, strict=False):
            across = together(parts, 1 / len(parts))
            for inside in insides:
                yield Traffic(
                    f"hierarchical ({inside.algorithm}, {across.algorithm})",
                    _summed([*inside.loads.items(), *across.loads.items()]),
                    inside.chain + across.chain,
                    inside.copied,
                    across.adding_level if inside.adding_level is None else inside.adding_level,
                )


def candidates(fabric: Fabric, op: str, ranks: Ranks, root: int | None = None) -> list[Traffic]:
    """Every algorithm that can run a collective on these devices. `root` is one of them."""
    count = len(ranks)
    if count == 1:
        return [Traffic("local")]
    first = ranks[0] if root is None else root
    match op:
        case "all_reduce" | "barrier":
            return list(_all_reduce(fabric, ranks))
        case "all_gather" | "reduce_scatter":
            return [_ring(fabric, ranks, laps=1)]
        case "broadcast" | "reduce":
            return [_chain(fabric, ranks, first, outward=op == "broadcast")]
        case "all_to_all":
            return [direct(fabric, ((a, b, 1 / count) for a in ranks for b in ranks))]
        case "scatter":
            return [direct(fabric, ((first, other, 1 / count) for other in ranks))]
        case "gather":
            return [direct(fabric, ((other, first, 1 / count) for other in ranks))]
        case "send_recv":
            return [direct(fabric, ((a, b, 1) for a, b in pairwise([*ranks, ranks[0]])))]
    raise ValueError(f"no algorithm is known for {op!r}")
