"""Streams and events, as `torch.cuda` and `torch.cpu` offer them. FSDP2 overlaps its collectives through these."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from sparsemesh.sim import timeline
from sparsemesh.sim.engine import Task, running_task
from sparsemesh.sim.timeline import Moment


def _task() -> Task:
    if (task := running_task()) is None:
        raise RuntimeError(
            "this stream or event belongs to a simulation; use it inside the function that was simulated"
        )
    return task


class Stream:
    """A new one, unless it is given the simulator's."""

    def __init__(self, *_: Any, inner: timeline.Stream | None = None, **__: Any) -> None:
        task = _task()
        # Its work cannot begin before the program has come to make it.
        self.inner = inner or timeline.Stream(task.stream.timeline, f"stream {len(task.streams)}", task.stream.tail)
        if inner is None:
            task.streams.append(self.inner)
        self._outer: list[timeline.Stream] = []

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.inner is self.inner

    def __hash__(self) -> int:
        return hash(self.inner)

    def __enter__(self) -> Self:
        self._outer.append(_task().stream)
        _task().stream = self.inner
        return self

    def __exit__(self, *_: object) -> None:
        _task().stream = self._outer.pop()

    def wait_stream(self, other: "Stream") -> None:
        self.inner.wait(other.inner.tail)

    def wait_event(self, event: "Event") -> None:
        event.wait(self)

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self) -> None:
        self.record_event().synchronize()

    def query(self) -> bool:
        return self.record_event().query()


class Event:
    """One that has not been recorded holds nothing up."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self._moment: Moment = _task().engine.timeline.zero

    def record(self, stream: Stream | None = None) -> None:
        self._moment = (stream or current_stream()).inner.tail

    def wait(self, stream: Stream | None = None) -> None:
        (stream or current_stream()).inner.wait(self._moment)

    def synchronize(self) -> None:
        _task().host_waits(self._moment)

    def query(self) -> bool:
        """Whether it has happened by the time that the current stream has reached."""
        _task().stream.poll()
        now = _task().catch_up()
        return self._moment.event.processed and self._moment.seconds <= now

    def elapsed_time(self, end: "Event") -> float:
        """In milliseconds."""
        start = _task().time_of(self._moment)
        return 1e3 * (_task().time_of(end._moment) - start)


def current_stream(device: object = None) -> Stream:
    """The one that ops go to."""
    return Stream(inner=_task().stream)


def default_stream(device: object = None) -> Stream:
    """The one that a rank starts on."""
    return Stream(inner=_task().streams[0])


@contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    """Send ops to another for a while."""
    with stream or current_stream():
        yield
