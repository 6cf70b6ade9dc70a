"""The bounded queue from one element to another."""

from collections import deque
from typing import NamedTuple

from torch import Tensor

from sparsemesh.sim.chip.races import Clock
from sparsemesh.sim.engine import Task
from sparsemesh.sim.source import Line, calling_line
from sparsemesh.sim.timeline import Moment


class Message(NamedTuple):
    """A tile in a queue."""

    tile: Tensor
    arrival: Moment
    line: Line
    clock: Clock


class Queue:
    """Its slots lie outside the scratch, and each holds one tile."""

    def __init__(self, sender: Task, receiver: Task, depth: int) -> None:
        self.sender, self.receiver = sender, receiver
        self.messages: deque[Message] = deque()
        self.last_arrival = sender.engine.timeline.zero
        self._depth, self._unused = depth, depth
        self._freed: deque[Moment] = deque()

    def reserve(self, call: str) -> None:
        """Block the sender until a slot is free."""
        if self._unused:
            self._unused -= 1
            return
        while not self._freed:
            self.sender.block(f"{call}, with all {self._depth} slots of the queue full", lambda: [self.receiver])
        self.sender.stream.wait(self._freed.popleft())

    def put(self, tile: Tensor, arrival: Moment, clock: Clock) -> None:
        """Fill the slot that was reserved."""
        self.messages.append(Message(tile, arrival, calling_line(), clock))
        self.last_arrival = arrival
        self.receiver.wake()

    def take(self, call: str) -> Message:
        """Block the receiver until a tile has been sent. The slot is free when that tile has also arrived."""
        while not self.messages:
            self.receiver.block(call, lambda: [self.sender])
        message, stream = self.messages.popleft(), self.receiver.stream
        self._freed.append(stream.timeline.latest(stream.tail, message.arrival))
        self.sender.wake()
        return message
