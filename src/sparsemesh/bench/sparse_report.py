"""The benchmark of sparse attention as tables."""

from collections.abc import Iterator

from sparsemesh.bench.moe import OURS
from sparsemesh.bench.report import Record, Table
from sparsemesh.bench.sparse import PUBLISHED
from sparsemesh.bench.sparse_stock import STOCK


def _shown(timing: Record, scale: float = 1, digits: int = 3) -> str:
    return f"{scale * timing['ms']:.{digits}f} ({timing['spread']:.0%})"


def _time(record: Record, scale: float = 1, digits: int = 3) -> str:
    if "time" in record:
        return _shown(record["time"], scale, digits)
    return "not timed" if record["status"] == "ok" else str(record["status"])


def _op_rows(name: str, workload: Record) -> Iterator[list[str]]:
    ours = workload["implementations"][OURS]
    rate = f"{ours['tflops']:.0f}" if "tflops" in ours else ""
    yield [name, workload["config"] or "", _time(ours), rate, PUBLISHED.get(name, "")]


def _step_rows(name: str, workload: Record) -> Iterator[list[str]]:
    ours = workload["implementations"][OURS]
    yield [name, "", _time(ours, 1e3, 1)]
    for part, timing in ours.get("parts", {}).items():
        yield [f"{part} alone", workload["configs"][part] or "", _shown(timing, 1e3, 1)]


def _layer_rows(name: str, workload: Record) -> Iterator[list[str]]:
    def row(who: str, tokens: int, record: Record, ratio: str = "") -> list[str]:
        peak = record.get("peak_bytes")
        return [f"{name}, {who}", f"{tokens:,}", _time(record, digits=1), f"{peak / 2**30:.1f}" if peak else "", ratio]

    stock, ours = (workload["implementations"][who] for who in (STOCK, OURS))
    ratio = f"{stock['time']['ms'] / ours['time']['ms']:.2f}" if "time" in ours else ""
    yield row(STOCK, workload["shape"]["tokens"], stock)
    yield row(OURS, workload["shape"]["tokens"], ours, ratio)
    yield row(OURS, workload["longest"]["tokens"], workload["longest"])


# By a field that only that kind of workload has.
_KINDS = {
    "flops": (
        "One op",
        ["workload", "config", "median ms (spread)", "TFLOP/s", "published TFLOP/s, not measured here"],
        _op_rows,
    ),
    "configs": (
        "One decode step. Each line is a graph of its own, and pays for its launch",
        ["workload", "config", "median microseconds (spread)"],
        _step_rows,
    ),
    "longest": (
        "One DeepSeek-V3.2 attention layer, at the longest length that stock fits and beyond",
        ["workload", "tokens", "median ms (spread)", "peak GiB", "stock's time over ours"],
        _layer_rows,
    ),
}


def sparse_tables(result: Record) -> list[Table]:
    """The tables of what `sparsemesh bench sparse` wrote."""
    tables = []
    for field, (title, heading, rows_of) in _KINDS.items():
        if rows := [row for name, each in result["workloads"].items() if field in each for row in rows_of(name, each)]:
            tables.append(Table(title, [heading, *rows]))
    return tables
