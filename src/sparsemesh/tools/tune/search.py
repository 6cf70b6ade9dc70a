"""Tuning any op: compile its candidates, check them, race them on each shape, and write each row as it is won.

This process only decides. Every kernel runs in a worker, so a candidate that crashes or hangs costs only itself.
The table is also the record of progress: a shape that has a row from this GPU and these versions is done.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from sparsemesh.core.devices import gpu_of
from sparsemesh.tools.check.gate import Note
from sparsemesh.tools.check.vetting import compile_all, objection
from sparsemesh.tools.check.worker import NoMemoryError, Worker, WorkError, usable_cores
from sparsemesh.tools.machine import describe
from sparsemesh.tools.tune.race import Times, race
from sparsemesh.tools.tune.ranks import Ranks
from sparsemesh.tools.tune.turns import Job, prepare, take_turn
from sparsemesh.tuning.table import WRONG, Entry, Table, TableFile, drop, put


class Tuned(NamedTuple):
    """What became of one shape."""

    job: Job
    shape: Any
    config: str | None
    """None if it could not be tuned."""
    times: dict[str, Times]
    """Of every config that ran, or for a row that was there already, of its own."""
    status: str
    """"tuned", "kept", or why there is no row."""


class Skipped(NamedTuple):
    """A candidate that was dropped from a job."""

    job: Job
    config: str
    reason: str


@dataclass
class _Task:
    """A job, and what is left of it."""

    job: Job
    file: TableFile
    kept: dict[Any, Entry]
    """The rows of the shapes that are done."""
    candidates: list[str]
    doubted: set[str]
    """The configs that an earlier run skipped. They are tried again, since the cause may have passed."""


@dataclass
class Search:
    """One run of the tuner. Under `torchrun` every rank makes the same calls, and rank 0 reads and writes."""

    folder: Path
    device: torch.device
    seconds: float
    """The time limit on each compile, check and turn."""
    note: Note
    again: bool = False
    """Also tune the shapes that are done."""
    ranks: Ranks = field(default_factory=Ranks)
    tuned: list[Tuned] = field(default_factory=list, init=False)
    skipped: list[Skipped] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self._gpu, found = gpu_of(self.device), describe(self.device)
        versions = {name: found[name] for name in ("sparsemesh", "torch", "triton")}
        self._machine = {"card": self._gpu.name, **versions, "ranks": self.ranks.size}
        self._worker = Worker(self.seconds, self.device, interpret=self.device.type != "cuda")

    def run(self, jobs: Sequence[Job]) -> None:
        """Fill `tuned` and `skipped`. Raise ValueError, before any long work, for a table that cannot be added to."""
        self._machine = self.ranks.gather(self._machine)[0]
        plans = self.ranks.gather((self._gpu.target, self.again, list(jobs)))
        if any(plan != plans[0] for plan in plans):
            raise ValueError("the ranks differ in their arguments or their GPUs' architecture; tune each kind apart")
        tasks = [self._resume(job) for job in jobs]
        if self.device.type == "cuda":
            self._compile(tasks)
        with self._worker:
            for task in tasks:
                self._tune(task, sum(len(job.shapes) for job in jobs))

    def _on_first_rank(self, work: Callable[[], Any]) -> Any:
        """Its result, or its ValueError, on every rank: the others may not see the same disk."""
        try:
            result = work() if self.ranks.rank == 0 else None
        except ValueError as error:
            result = error
        result = self.ranks.gather(result)[0]
        if isinstance(result, ValueError):
            raise result
        return result

    def _resume(self, job: Job) -> _Task:
        op = job.probe.op
        file, menu = op.table_file(self.folder, self._gpu), op.menu(self._gpu)
        table = self._on_first_rank(file.read_to_update)

        rows = {
            op.shape_type(**row["shape"]): row
            for row in table.rows(job.multi_rank)
            if not self.again
            and (row["problem"], row["machine"]) == (str(job), self._machine)
            and row["config"] in menu
        }
        todo = [shape for shape in job.shapes if shape not in rows]
        candidates = [name for name, option in menu.items() if any(map(option.suits, todo))]
        return _Task(job, file, rows, candidates, {skip["config"] for skip in table.skipped})

    def _entry(self, job: Job, **fields: object) -> Entry:
        return {"problem": str(job), **fields, "machine": self._machine}

    def _update(self, task: _Task, change: Callable[[Table], object]) -> None:
        self._on_first_rank(partial(task.file.update, change))

    def _skip(self, task: _Task, name: str, reason: str) -> None:
        task.candidates.remove(name)
        self.skipped.append(Skipped(task.job, name, reason))
        self._update(task, lambda table: put(table.skipped, self._entry(task.job, config=name, reason=reason)))

    def _acquit(self, task: _Task, name: str) -> None:
        self._update(task, lambda table: drop(table.skipped, self._entry(task.job, config=name)))

    def _compile(self, tasks: list[_Task]) -> None:
        pairs = [(task, name) for task in tasks for name in task.candidates]
        # The ranks of one machine share its cores and Triton's cache, so each starts on a different part of the list.
        start = len(pairs) * self.ranks.local_rank // self.ranks.local_size
        order = [*range(start, len(pairs)), *range(start)]
        probes = [(pairs[number][0].job.probe, pairs[number][1]) for number in order]
        cores, objections = max(usable_cores() // self.ranks.local_size, 1), {}
        for place, compiled in compile_all(probes, self._gpu, self.seconds, cores):
            objections[order[place]] = objection(compiled, self._gpu, allow_spills=False)
            self.note("compiling", len(objections), len(pairs))
        everyone = self.ranks.gather(objections)
        for number, (task, name) in enumerate(pairs):
            if reason := next((found[number] for found in everyone if found[number]), None):
                self._skip(task, name, reason)

    def _everywhere(self, function: Callable[..., Any], *arguments: object) -> list[Any]:
        """What each rank's worker returns. If one fails, all raise its WorkError."""
        try:
            answer = self._worker.call(function, *arguments, self.device)
        except WorkError as error:
            answer = error
        answers = self.ranks.gather(answer)
        if failure := next((answer for answer in answers if isinstance(answer, WorkError)), None):
            raise failure
        return answers

    def _check(self, task: _Task) -> None:
        for name in list(task.candidates):
            try:
                if finding := next(filter(None, self._everywhere(task.job.probe.check, name)), None):
                    self._skip(task, name, f"{WRONG}: {finding}")
            except NoMemoryError:
                raise
            except WorkError as error:
                self._skip(task, name, str(error))

    def _round(self, task: _Task, shape: Any, names: list[str]) -> dict[str, Times]:
        found = {}
        for name in names:
            try:
                answers = self._everywhere(take_turn, task.job, shape, name)
                found[name] = {kind: max(times[kind] for times in answers) for kind in answers[0]}
            except NoMemoryError:
                continue  # It leaves this race, and may still fit a smaller shape.
            except WorkError as error:
                self._skip(task, name, str(error))
        return found

    def _tune(self, task: _Task, total: int) -> None:
        job, trouble, holder = task.job, None, None
        self.note(f"{job.probe.op.name}, {job}", len(self.tuned), total)
        try:
            self._check(task)
        except NoMemoryError as error:
            trouble = str(error)
        for shape in job.shapes:
            if row := task.kept.get(shape):
                result = Tuned(job, shape, row["config"], {row["config"]: row["ms"]}, "kept")
            else:
                result = Tuned(job, shape, None, {}, trouble) if trouble else self._tune_shape(task, shape, holder)
            holder = result.config
            self.tuned.append(result)
            self.note(f"{job.probe.op.name}, {job}", len(self.tuned), total)
        for name in task.candidates:
            if name in task.doubted and not trouble:
                self._acquit(task, name)

    def _tune_shape(self, task: _Task, shape: Any, holder: str | None) -> Tuned:
        job, menu = task.job, task.job.probe.op.menu(self._gpu)
        names = [name for name in task.candidates if menu[name].suits(shape)]
        try:
            self._everywhere(prepare, job, shape)
            finish = race(names, partial(self._round, task, shape), holder)
        except WorkError as error:
            return Tuned(job, shape, None, {}, str(error))
        if finish is None:
            return Tuned(job, shape, None, {}, "every config that suits it was skipped, or ran out of GPU memory")
        times = {kind: float(f"{ms:.4g}") for kind, ms in finish.times[finish.winner].items()}
        row = self._entry(job, shape=shape._asdict(), config=finish.winner, ms=times)
        self._update(task, lambda table: put(table.rows(job.multi_rank), row))
        return Tuned(job, shape, finish.winner, finish.times, "tuned")
