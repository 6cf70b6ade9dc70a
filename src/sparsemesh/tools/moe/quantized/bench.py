"""Running the rows of `bench moe --format`. This process only decides, so a peer's crash costs only its own cells."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial

import torch

from sparsemesh.tools.bench.report import Record
from sparsemesh.tools.check.gate import Note
from sparsemesh.tools.check.worker import NoMemoryError, Worker, WorkError, call_all, usable_cores
from sparsemesh.tools.moe.cases import Layer
from sparsemesh.tools.moe.quantized import steps
from sparsemesh.tools.moe.quantized.rows import OWN, Entrant, Row

_DRIVER_CACHE = {"CUDA_CACHE_MAXSIZE": str(2**32)}
"""The driver compiles Marlin's PTX, and by default has too little room to keep the result."""
_BYTES_A_WORKER = 4 * 2**30


def _failed(reason: object) -> Record:
    return {"status": "failed", "reason": str(reason)}


class Bench(AbstractContextManager["Bench"]):
    """One run. Each step of a worker may take `seconds`."""

    def __init__(self, device: torch.device, seconds: float, graphs: bool) -> None:
        self._device, self._graphs = device, graphs
        self._new_worker = partial(Worker, seconds, device, interpret=False, **_DRIVER_CACHE)
        self._worker, self._copy_rate = self._new_worker(), 0.0
        self._lost: dict[tuple[object, str], Record] = {}

    def __exit__(self, *_: object) -> None:
        self._worker.close()

    @staticmethod
    def _scope(row: Row, entrant: Entrant) -> tuple[Row | Layer, str]:
        """What compiles in one process, and is given up after a crash. We have other kernels for each row."""
        return row if entrant.name in OWN else row.layer, entrant.name

    def rehearse(self, rows: Sequence[Row], note: Note) -> list[tuple[str, Row, str]]:
        """Fill the compilers' caches, side by side. Returns who failed, from which row on, and why."""
        tasks: dict[object, tuple[list[Row], Entrant]] = {}
        for row in rows:
            for entrant in row.entrants:
                if entrant.load:
                    tasks.setdefault(self._scope(row, entrant), ([], entrant))[0].append(row)
        order, failures = sorted(tasks.values(), key=lambda task: task[1].name in OWN), []  # The longest go first.
        count = usable_cores()
        if self._device.type == "cuda":
            count = min(count, max(torch.cuda.get_device_properties(self._device).total_memory // _BYTES_A_WORKER, 1))
        calls = [partial(steps.rehearse, *task, self._device) for task in order]
        note("compiling", 0, len(calls))
        for done, (at, found) in enumerate(call_all([self._new_worker() for _ in range(count)], calls), start=1):
            (first, *_), entrant = order[at]
            if isinstance(found, WorkError) and not isinstance(found, NoMemoryError):  # The others had the memory.
                self._lost[self._scope(first, entrant)] = _failed(found)
            if found:
                failures.append((entrant.name, first, str(found)))
            note("compiling", done, len(calls))
        return failures

    def run(self, row: Row, note: Callable[[str], None]) -> Record:
        """Check each entrant, and time those that are right against each other."""
        layer = row.layer
        shape = {"workload": row.workload, "format": row.format, "tokens": row.tokens, "backward": row.is_training}
        shape |= {name: getattr(layer, name) for name in ("model_width", "expert_width", "experts", "top_k")}
        try:
            self._copy_rate = self._copy_rate or self._worker.call(steps.copy_rate, self._device)
            while (entered := self._enter_all(row, note)) is None:
                note("starting again")
            note("timing")
            timings = self._worker.call(steps.time_all, row, self._device)
        except NoMemoryError as error:
            raise torch.OutOfMemoryError(str(error)) from error
        except WorkError as error:
            return {"shape": shape, "implementations": {each.name: _failed(error) for each in row.entrants}}
        facts, records = entered
        for name, timing in timings.items():
            records[name]["forward_backward" if row.is_training else "forward"] = timing
        floor = {"floor_ms": 1e3 * facts["weight_bytes"] / self._copy_rate}
        return {"shape": shape, **facts, **floor, "implementations": records}

    def _enter_all(self, row: Row, note: Callable[[str], None]) -> tuple[Record, dict[str, Record]] | None:
        """None if an entrant took the worker with it. That one is left out from then on."""
        facts, records = self._worker.call(steps.begin, row, self._device), {}
        for entrant in row.entrants:
            scope = self._scope(row, entrant)
            if entrant.load is None or scope in self._lost:
                records[entrant.name] = self._lost.get(scope, {"status": "absent"})
                continue
            note(f"checking {entrant.name}")
            try:
                records[entrant.name] = self._worker.call(steps.enter, row, entrant, self._graphs, self._device)
            except WorkError as error:
                if isinstance(error, NoMemoryError) and entrant.name in OWN:
                    raise
                self._lost[scope] = _failed(error)
                return None
        return facts, records
