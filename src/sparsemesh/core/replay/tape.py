"""A recorded call, and running it again."""

from collections.abc import Callable, Sequence
from threading import Lock
from typing import NamedTuple

from torch import Tensor

Make = Callable[[Sequence[Tensor]], Tensor]
"""It gives a new tensor, and takes the call's inputs in case that is a copy of one."""


class Place(NamedTuple):
    """An address, as so many bytes into one of a call's buffers."""

    buffer: int
    offset: int


class New(NamedTuple):
    """An allocation."""

    make: Make
    parts: tuple[Place, ...]
    """The buffers that it holds, each with its offset. The first gives the allocation its number."""


class Step(NamedTuple):
    """What is allocated before one launch, and freed after it."""

    news: tuple[New, ...]
    start: Callable[[], object]
    """It reads its addresses from the tape's."""
    frees: tuple[int, ...]


class Tape:
    """A call's buffers are its input tensors, and then what it allocates."""

    def __init__(self, addresses: list[int], steps: Sequence[Step], results: Sequence[int]) -> None:
        self._addresses, self._steps, self._results = addresses, steps, results
        self._lock = Lock()

    def play(self, inputs: Sequence[Tensor], pointers: Sequence[int]) -> list[Tensor]:
        """The results for these inputs, given with their addresses. Their device must be the current one."""
        addresses, held = self._addresses, {}
        with self._lock:  # The addresses are written into the launches' arguments, and a launch releases the GIL.
            addresses[: len(pointers)] = pointers
            for news, start, frees in self._steps:
                for make, parts in news:
                    held[number := parts[0][0]] = make(inputs)
                    base = held[number].data_ptr()
                    for buffer, offset in parts:
                        addresses[buffer] = base + offset
                start()
                for buffer in frees:
                    del held[buffer]
        return [held[buffer] for buffer in self._results]
