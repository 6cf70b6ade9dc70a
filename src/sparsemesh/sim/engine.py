"""Programs that take turns. Each is a thread, and runs until it has to wait, so their order always repeats."""

import contextlib
import gc
import os
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import networkx as nx

from sparsemesh.sim.errors import DeadlockError, RankError, SimulationError
from sparsemesh.sim.source import Line, calling_line, nearest
from sparsemesh.sim.timeline import Moment, Stream, Timeline

MOST_TASKS = 4096

_LISTED = 8
_CLOCK = "the clock"
_running = threading.local()
_alone = threading.Lock()
# A data loader's worker has a copy of its rank's thread, but no engine to hand its turn to.
os.register_at_fork(after_in_child=lambda: setattr(_running, "task", None))


class Wait(NamedTuple):
    """Why a task cannot go on."""

    call: str
    line: Line
    awaited: Callable[[], Iterable["Task"]]


class _Stop(BaseException):
    """Unwinds a task after the run has failed elsewhere."""


def running_task() -> "Task | None":
    """None on a thread that is not a task's."""
    return getattr(_running, "task", None)


def one_at_a_time() -> contextlib.AbstractContextManager[object]:
    """Held for a whole run, since a run borrows the process's global state."""
    if running_task() is not None:
        raise ValueError("a simulation cannot start from a simulated program; start it once, from outside")
    return _alone


class Task:
    """One program, with the stream that its work goes to."""

    def __init__(self, engine: "Engine", name: str, lane: str, host_seconds: float = 0) -> None:
        """`host_seconds` is what its host takes over each op."""
        self.engine, self.name = engine, name
        self.stream = Stream(engine.timeline, lane, engine.timeline.zero)
        self.host, self._host_seconds = Stream(engine.timeline, "host", engine.timeline.zero), host_seconds
        self.streams = [self.stream, self.host] if host_seconds else [self.stream]
        self.returned: Any = None
        self.waiting: Wait | None = None
        self._baton = threading.Semaphore(0)
        self._thread: threading.Thread | None = None
        self.is_finished = False
        self.ops = 0

    @property
    def can_go_on(self) -> bool:
        """Whether it will get another turn, whatever the others do."""
        return not self.is_finished and (self.waiting is None or self.waiting.call == _CLOCK)

    def program(self) -> Any:
        """What it runs."""
        raise NotImplementedError

    def turn(self) -> contextlib.AbstractContextManager[object]:
        """Entered around each of its turns, to put its share of the process's global state in place."""
        return contextlib.nullcontext()

    def block(self, call: str, awaited: Callable[[], Iterable["Task"]], line: Line | None = None) -> None:
        """Let the others run, until one of them wakes this one."""
        self.check_stop()
        self.waiting = Wait(call, line or calling_line(), awaited)
        self.engine.baton.release()
        self._baton.acquire()
        self.check_stop()

    def wake(self) -> None:
        """Give it another turn, if it is blocked."""
        if self.waiting is not None:
            self.waiting = None
            self.engine.ready.append(self)

    def spend_host(self) -> None:
        """Count one op, whether or not it launches anything."""
        self.ops += 1
        self.host.advance(self._host_seconds)

    def wait_for_host(self) -> None:
        """What its stream is given next cannot start before the host has come to it."""
        if self._host_seconds:
            self.stream.wait(self.host.tail)

    def host_waits(self, moment: Moment) -> None:
        """Whatever it gives any stream from now on comes after this."""
        for stream in self.streams:
            stream.wait(moment)

    def time_of(self, moment: Moment) -> float:
        """Wait until a moment's time is known."""
        return moment.seconds if moment.event.processed else self.catch_up(moment)

    def catch_up(self, moment: Moment | None = None) -> float:
        """Wait for the clock to reach a moment, by default the end of this task's stream, and return the time."""
        timeline, moment = self.engine.timeline, moment or self.stream.tail
        reached = timeline.env.process(timeline.reach(moment))
        reached.callbacks.append(lambda _: self.wake())
        while not reached.processed:
            self.block(_CLOCK, tuple)
        return moment.seconds

    def check_stop(self) -> None:
        """Unwind if the run is over."""
        if self.engine.is_stopping:
            raise _Stop

    def fail(self, error: SimulationError) -> NoReturn:
        """End the run with an error that the program cannot catch, because on a real machine it would get none."""
        self.engine.failure = self.engine.failure or error
        self.engine.is_stopping = True
        raise _Stop

    def resume(self) -> None:
        """Start a turn. The engine's baton comes back when it ends."""
        if self._thread is None:
            self._thread = threading.Thread(target=self._main, name=f"simulated {self.name}", daemon=True)
            self._thread.start()
        else:
            self._baton.release()

    def _main(self) -> None:
        _running.task = self
        try:
            self.returned = self.program()
        except _Stop:
            pass
        except BaseException as error:
            if not self.engine.is_stopping and not (isinstance(error, SystemExit) and error.code in (0, None)):
                self.engine.failure = error if isinstance(error, SimulationError) else self._blamed(error)
        finally:
            self.is_finished = True
            self.engine.baton.release()

    def _blamed(self, error: BaseException) -> RankError:
        lines = [Line(frame.f_code.co_filename, number) for frame, number in traceback.walk_tb(error.__traceback__)]
        blamed = RankError(f"{self.name} raised {type(error).__name__}: {error}\n  at {nearest(lines[::-1]).quoted}")
        blamed.__cause__ = error
        return blamed


class Engine:
    """Runs tasks while any can go on, and the clock when none can."""

    def __init__(self) -> None:
        self.timeline = Timeline()
        self.ready: deque[Task] = deque()
        self.baton = threading.Semaphore(0)
        self.failure: SimulationError | None = None
        self.is_stopping = False
        self._ticks = 0

    def run(self, tasks: Sequence[Task]) -> float:
        """Run them all to their end, and return the time by which their work is done."""
        env = self.timeline.env
        self.ready += tasks
        with _collecting_by_hand():
            try:
                while self.failure is None and (self.ready or env.peek() != float("inf")):
                    if self.ready:
                        self._give_turn(self.ready.popleft())
                    else:
                        env.step()
                if blocked := {task: task.waiting for task in tasks if task.waiting}:
                    self.failure = self.failure or deadlock(blocked)
            finally:
                self._stop(tasks)
        if self.failure is not None:
            raise self.failure
        return max(env.now, *(stream.tail.seconds for task in tasks for stream in task.streams))

    def tick(self) -> None:
        """Count an op. Garbage is collected by this count, so that the peaks of memory repeat."""
        self._ticks += 1
        if self._ticks % 1000 == 0:
            gc.collect(2 if self._ticks % 100_000 == 0 else int(self._ticks % 10_000 == 0))

    def _give_turn(self, task: Task) -> None:
        with task.turn():
            task.resume()
            try:
                self.baton.acquire()
            except KeyboardInterrupt:
                # It stops at its next op. A second interrupt leaves it behind.
                self.is_stopping = True
                self.baton.acquire()
                raise

    def _stop(self, tasks: Sequence[Task]) -> None:
        self.is_stopping = True
        for task in tasks:
            if task._thread is not None and not task.is_finished and (task.waiting or task in self.ready):
                self._give_turn(task)
            if task._thread is not None and task.is_finished:
                task._thread.join()


@contextlib.contextmanager
def _collecting_by_hand() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def deadlock(blocked: dict[Task, Wait]) -> DeadlockError:
    """Name a cycle, or else the chain that ends at a task that has finished."""
    awaited = {task: list(wait.awaited()) for task, wait in blocked.items()}
    try:
        chain = [task for task, _ in nx.find_cycle(nx.DiGraph({task: awaited[task][:_LISTED] for task in blocked}))]
        heading = " -> ".join(task.name for task in [*chain[:_LISTED], *chain[_LISTED:][-1:], chain[0]])
        heading = f"{heading} wait for each other" + (f", in a cycle of {len(chain)}" if len(chain) > _LISTED else "")
    except nx.NetworkXNoCycle:
        chain = [next(iter(blocked))]
        while (others := awaited[chain[-1]]) and others[0] in blocked:
            chain.append(others[0])
        heading = f"{chain[-1].name} waits for {_names(others)}, which has finished" if others else "nothing can go on"
    listed = list(dict.fromkeys([*chain, *blocked]))
    lines = [
        f"  {task.name} waits for {_names(awaited[task])} in {blocked[task].call}\n    at {blocked[task].line.quoted}"
        for task in listed[:_LISTED]
    ]
    more = [f"  and {len(listed) - _LISTED} more wait"] if len(listed) > _LISTED else []
    return DeadlockError("\n".join([f"deadlock: {heading}", *lines, *more]))


def _names(tasks: list[Task]) -> str:
    more = f" and {len(tasks) - 3} more" if len(tasks) > 3 else ""
    return ", ".join(task.name for task in tasks[:3]) + more or "nobody"
