"""Holds what arrived to what should have, and works out where wrong values came from."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial, reduce
from itertools import product
from typing import NamedTuple

import torch

from sparsemesh.checks.collectives.rows import Finding, Status, show_value
from sparsemesh.checks.collectives.values import EVERYONE, NOBODY, Chunk, Op, as_bytes, combine, operands, pattern

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Wrong values are traced by this many from the first. Fewer bytes than the least could match by chance.
_WINDOW = 16
_LEAST_BYTES = 4
_SEARCHED_VALUES = 2**22
_UNWRITTEN = "got nothing: its buffer still holds the stale data from before the call"


def differs(actual: torch.Tensor, expected: torch.Tensor, ulps: int = 0) -> torch.Tensor:
    """Where the bits differ. Neighbouring floats of one sign have neighbouring bits, which is how `ulps` counts."""
    left, right = (values.flatten().view(_INTEGERS[values.itemsize]) for values in (actual, expected))
    return (left.long() - right.long()).abs() > ulps if ulps else left != right


def first_of(wrong: torch.Tensor) -> int:
    """The index of the first True."""
    return int(wrong.byte().argmax())


def _failure(
    rank: int, cause: str | None, actual: torch.Tensor, expected: torch.Tensor, wrong: torch.Tensor
) -> Finding:
    first = first_of(wrong)
    got, due = (show_value(values.flatten()[first].item()) for values in (actual, expected))
    count = f"{int(wrong.sum())} of {len(wrong)} values are wrong, the first at {first}"
    note = f"rank {rank} {cause or f'got {got} where {due} belongs'}; {count}"
    return Finding(Status.failed, note, actual, expected, first)


def _name(chunk: Chunk) -> str:
    whom = "data" if chunk.destination == EVERYONE else f"chunk for rank {chunk.destination}"
    return f"rank {chunk.source}'s {whom}" + (f" from position {chunk.start}" if chunk.start else "")


class Moved(NamedTuple):
    """The promise that a rank receives these chunks, one after another."""

    rank: int
    ranks: Sequence[int]
    """Those whose data could turn up by mistake."""
    dtype: torch.dtype
    chunks: Sequence[Chunk]

    def judge(self, actual: torch.Tensor) -> Finding:
        """Compare bit for bit."""
        expected = torch.cat([pattern(chunk, self.dtype) for chunk in self.chunks]).view(actual.shape)
        wrong = differs(actual, expected)
        if not wrong.any():
            return Finding(Status.passed, "", actual, expected)
        return _failure(self.rank, self._trace(actual.flatten(), first_of(wrong)), actual, expected, wrong)

    def _trace(self, actual: torch.Tensor, first: int) -> str | None:
        offset = first
        for due in self.chunks:
            if offset < due.length:
                break
            offset -= due.length
        if not differs(actual, pattern(Chunk(due.serial, NOBODY, NOBODY, len(actual)), self.dtype))[first:].any():
            return _UNWRITTEN
        # The shorter window is for a stray run that ends before this chunk does.
        for width in (_WINDOW, max(1, _LEAST_BYTES // self.dtype.itemsize)):
            window = as_bytes(actual[first : first + min(width, due.length - offset)])
            if len(window) >= _LEAST_BYTES and (found := self._find(window, due, len(actual))):
                return f"got {_name(found)} in place of {_name(due._replace(start=due.start + offset))}"
        return None

    def _find(self, window: bytes, due: Chunk, length: int) -> Chunk | None:
        """The chunk, and the position in it, at which these bytes were sent."""
        everyone = [*self.ranks, EVERYONE]
        routes = [*product(self.ranks, [due.destination]), *product([due.source], everyone)]
        if len(self.ranks) <= 64:
            routes += product(self.ranks, everyone)
        length = min(4 * length, max(_SEARCHED_VALUES // len(routes), _WINDOW))
        for source, destination in dict.fromkeys(routes):
            chunk = Chunk(due.serial, source, destination, length)
            place, spare = divmod(as_bytes(pattern(chunk, self.dtype)).find(window), self.dtype.itemsize)
            if place >= 0 and not spare:
                return chunk._replace(start=place)
        return None


class Reduced(NamedTuple):
    """The promise that a rank receives the reduction of every member's term."""

    rank: int
    members: Sequence[int]
    dtype: torch.dtype
    op: Op
    chunk: Chunk
    """Each term is this chunk, with a member as its source."""

    def term(self, member: int) -> torch.Tensor:
        """What one member puts in."""
        place = self.members.index(member)
        return operands(self.chunk._replace(source=member), self.dtype, self.op, place, len(self.members))

    def expected(self) -> torch.Tensor:
        """What comes out."""
        return self._reduce(map(self.term, self.members))

    def judge(self, actual: torch.Tensor) -> Finding:
        """Compare bit for bit, or an average to within one ulp."""
        expected = self.expected()
        wrong = self._differs(actual, expected)
        if not wrong.any():
            return Finding(Status.passed, "", actual, expected)
        first = first_of(wrong)
        window = actual[first : first + _WINDOW]
        guesses = self._over(start=first, length=len(window))._mistakes()
        cause = next((cause for cause, values in guesses if not self._differs(window, values).any()), None)
        return _failure(self.rank, cause if window.nbytes >= _LEAST_BYTES else None, actual, expected, wrong)

    def _differs(self, actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        return differs(actual, expected, ulps=int(self.op == Op.avg))

    def _over(self, **changes: int) -> "Reduced":
        return self._replace(chunk=self.chunk._replace(**changes))

    def _reduce(self, terms: Iterable[torch.Tensor]) -> torch.Tensor:
        total = reduce(partial(combine, self.op), terms)
        return (total / len(self.members) if self.op == Op.avg else total).to(self.dtype)

    def _mistakes(self) -> Iterator[tuple[str, torch.Tensor]]:
        """What a faulty backend might do, and the values that each fault would give."""
        terms = {member: self.term(member) for member in self.members}
        yield _UNWRITTEN, pattern(self.chunk._replace(source=NOBODY, destination=NOBODY), self.dtype)
        for member, term in terms.items():
            if others := [values for other, values in terms.items() if other != member]:
                yield f"got the {self.op} without rank {member}'s term", self._reduce(others)
            yield f"got the {self.op} with rank {member}'s term twice", self._reduce([*terms.values(), term])
            yield f"got rank {member}'s term alone, not the {self.op}", term
        if self.chunk.destination != EVERYONE:
            for member in self.members:
                yield f"got the {self.op} of the chunks for rank {member}", self._over(destination=member).expected()
