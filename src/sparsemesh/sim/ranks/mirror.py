"""A channel for rank 0 alone, on the assumption that every other rank does the same at the same moment.

Its transfers load the links with those of all the ranks, in every group of the same shape.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import permutations

from sparsemesh.sim.engine import Task
from sparsemesh.sim.mesh.algorithms import Traffic, candidates, direct, together
from sparsemesh.sim.mesh.costs import Cost, cost_of
from sparsemesh.sim.mesh.fabric import Fabric
from sparsemesh.sim.ranks.channel import Channel
from sparsemesh.sim.ranks.movement import echo
from sparsemesh.sim.ranks.post import Post

_LARGE = 2**24


def _siblings(ranks: Sequence[int], world: int) -> Iterator[list[int]]:
    """The groups that tile the world as this one does. For some dimensions of a mesh, those are its other slices."""
    taken: set[int] = set()
    for offset in range(world - max(ranks)):
        if offset not in taken:
            taken.update(group := [rank + offset for rank in ranks])
            yield group


class Mirror(Channel):
    """Nobody is ever late, and each peer answers with what it was sent."""

    def __init__(self, name: str, ranks: Sequence[int], tasks: Sequence[Task], fabric: Fabric) -> None:
        super().__init__(name, ranks, tasks, fabric)
        self._groups, self._shift = list(_siblings(ranks, len(tasks))), cache(self._find_shift)

    def _deliver(self, posts: Sequence[Post]) -> None:
        echo(posts[0], len(self.ranks))

    def _among(self, parts: Sequence[Traffic]) -> Cost:
        """The slowest of some transfers, with the loads of all. The network then slows it as it would each of them."""
        slowest = max((cost_of(part, self._fabric.topology) for part in parts), key=lambda cost: cost.seconds(_LARGE))
        return slowest._replace(traffic=replace(slowest.traffic, loads=together(parts).loads))

    def _find_costs(self, op: str, root: int | None) -> list[Cost]:
        if op == "all_to_all":  # Of one byte from each rank to the others.
            share = 1 / max(len(self.ranks) - 1, 1)
            messages = (((a, b, share) for a, b in permutations(group, 2)) for group in self._groups)
            return [self._among([direct(self._fabric, each) for each in messages])]
        place = None if root is None else self.ranks.index(root)
        ways = (candidates(self._fabric, op, group, place if place is None else group[place]) for group in self._groups)
        return list(map(self._among, zip(*ways, strict=False)))

    def _find_shift(self, distance: int) -> Cost:
        """Every rank sends one byte, that far around its group."""
        pairs = (
            pair for group in self._groups for pair in zip(group, group[distance:] + group[:distance], strict=True)
        )
        return self._among([direct(self._fabric, [(source, target, 1)]) for source, target in pairs])

    def _post_collective(self, post: Post) -> None:
        root, size = None if post.peer is None else self.ranks[post.peer], post.size
        if post.op == "all_to_all":
            size -= post.counts[post.place] * post.dtype.itemsize
        cost = min(self._costs(post.op, root), key=lambda cost: float(cost.seconds(size)))
        self._run([post], None, cost, size, [root], [size])

    def _post_message(self, post: Post) -> None:
        assert post.peer is not None
        source, target = (post.place, post.peer) if post.op == "send" else (post.peer, post.place)
        cost = self._shift((target - source) % len(self.ranks))
        if post.op == "send":  # The receive of the same exchange has put everyone's bytes on the links.
            cost = cost._replace(traffic=replace(cost.traffic, loads={}))
        line = self.ranks[source], self.ranks[target]
        self._run([post], line, cost, post.size, [self.ranks[post.peer]], [post.size])
