"""The op log in the JSON trace format that ui.perfetto.dev opens."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from sparsemesh.core.atomic import replacing
from sparsemesh.sim.result import Result


def _events(result: Result) -> Iterator[dict[str, Any]]:
    """Slices on one track may not overlap, so a lane gets as many tracks as it has ops at once."""
    ends: dict[tuple[int, str], list[int]] = defaultdict(list)
    tracks: dict[tuple[int, str, int], int] = {}
    for op in result.op_log:
        # Whole nanoseconds, as Perfetto keeps them, so that rounding makes no overlap.
        start, end, lane = round(op.start * 1e9), round(op.end * 1e9), ends[op.rank, op.lane]
        row = next((row for row, busy in enumerate(lane) if busy <= start), len(lane))
        lane[row : row + 1] = [end]
        track = tracks.setdefault((op.rank, op.lane, row), len(result.peak_memory) + 1 + len(tracks))
        details = {"bytes": op.bytes, "peer": op.peer, "hops": op.hops, "detail": op.detail}
        slice_ = {"ph": "X", "name": op.op, "cat": op.kind, "ts": start / 1e3, "dur": (end - start) / 1e3}
        yield slice_ | {"pid": op.rank + 1, "tid": track, "args": details}
    for rank in sorted({rank for rank, _ in ends}):
        yield {"ph": "M", "name": "process_name", "pid": rank + 1, "args": {"name": f"rank {rank}"}}
    for (rank, name, _), track in tracks.items():
        yield {"ph": "M", "name": "thread_name", "pid": rank + 1, "tid": track, "args": {"name": name}}


def write_trace(result: Result, path: str | os.PathLike[str]) -> None:
    """Write a timeline with a process for each rank, and a track for each of its streams and groups."""
    about = {"topology": result.topology.name, "times": "predicted", "notes": result.notes}
    with replacing(path) as file:
        file.write(f'{{"otherData": {json.dumps(about)}, "traceEvents": ['.encode())
        for number, event in enumerate(_events(result)):
            file.write(f"{',' * bool(number)}\n{json.dumps(event)}".encode())
        file.write(b"\n]}\n")
