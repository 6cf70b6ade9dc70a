"""One rank's place in a ring: the deal, its end of the wire, and the schedules that it has worked out."""

from sparsemesh.ring.blocks import Reach
from sparsemesh.ring.deal import Deal
from sparsemesh.ring.schedule import Pairing, Step, pairing, schedule
from sparsemesh.ring.wire import Wire


class Seat:
    """All that the passes need of a plan. It needs no process group, so one process can play every rank."""

    def __init__(self, deal: Deal, wire: Wire, first: int = 0, fingerprint: int = 0) -> None:
        """Tokens before `first` are only keys. `fingerprint` tells the deals of different ranks apart."""
        self.deal, self.wire, self.first, self.fingerprint = deal, wire, first, fingerprint
        self.rank, self.ranks, self.queries = wire.rank, len(deal.spans), deal.since(first)
        self._pairings: dict[tuple[Reach, int | None], Pairing] = {}
        self._steps: dict[tuple[Reach, int | None], list[Step]] = {}

    def blocks(self, reach: Reach, shared: int | None = None) -> Pairing:
        """In a split by head, every rank has the last `shared` tokens as its queries."""
        if (key := (reach, shared)) not in self._pairings:
            end = self.deal.length
            queries = self.queries if shared is None else ((range(end - shared, end),),) * self.ranks
            self._pairings[key] = pairing(self.deal, queries, reach)
        return self._pairings[key]

    def steps(self, reach: Reach, shared: int | None = None) -> list[Step]:
        """This rank's schedule."""
        if (key := (reach, shared)) not in self._steps:
            self._steps[key] = schedule(self.blocks(*key), self.rank, self.ranks)
        return self._steps[key]
