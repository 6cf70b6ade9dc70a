"""The benchmark of sparse attention as tables."""

from collections.abc import Iterator

from sparsemesh.tools.bench.report import OURS, Record, Table, time_cell, with_spread
from sparsemesh.tools.sparse.bench import PUBLISHED
from sparsemesh.tools.sparse.bench_layer import STOCK
from sparsemesh.tools.sparse.bench_loss import FROZEN


def _ratio(records: Record, above: str, below: str) -> str:
    """Of the times of two implementations, if both have one."""
    if above == below or "time" not in records[above] or "time" not in records[below]:
        return ""
    return f"{records[above]['time']['ms'] / records[below]['time']['ms']:.2f}"


def _op_rows(name: str, workload: Record) -> Iterator[list[str]]:
    for who, record in (records := workload["implementations"]).items():
        figures = (
            time_cell(record, 3),
            f"{record['tflops']:.0f}" if "tflops" in record else "",
            _ratio(records, who, OURS),
        )
        if who == OURS:
            yield [name, workload["config"] or "", *figures, PUBLISHED.get(name, "")]
        else:
            yield [f"{name}, {who}", "", *figures, ""]


def _step_rows(name: str, workload: Record) -> Iterator[list[str]]:
    ours = workload["implementations"][OURS]
    yield [name, "", time_cell(ours, 1, 1e3)]
    for part, timing in ours.get("parts", {}).items():
        yield [f"{part} alone", workload["configs"][part] or "", with_spread(timing, 1, 1e3)]


def _layer_row(label: str, tokens: int, record: Record, ratio: str = "") -> list[str]:
    peak = record.get("peak_bytes")
    return [label, f"{tokens:,}", time_cell(record, 1), f"{peak / 2**30:.1f}" if peak else "", ratio]


def _layer_rows(name: str, workload: Record) -> Iterator[list[str]]:
    records, tokens = workload["implementations"], workload["shape"]["tokens"]
    yield _layer_row(f"{name}, {STOCK}", tokens, records[STOCK])
    yield _layer_row(f"{name}, {OURS}", tokens, records[OURS], _ratio(records, STOCK, OURS))
    yield _layer_row(f"{name}, {OURS}", workload["longest"]["tokens"], workload["longest"])


def _loss_rows(name: str, workload: Record) -> Iterator[list[str]]:
    records, tokens = workload["implementations"], workload["shape"]["tokens"]
    yield _layer_row(f"{name}, frozen", tokens, records[FROZEN])
    yield _layer_row(f"{name}, with the loss", tokens, records[OURS], _ratio(records, OURS, FROZEN))


def _grouped_rows(name: str, workload: Record) -> Iterator[list[str]]:
    passes = "forward+backward" if workload["backward"] else "forward"
    for who, record in (records := workload["implementations"]).items():
        yield [f"{name}, {who}", passes, time_cell(record, 1), _ratio(records, who, OURS)]


# By a field that only that kind of workload has.
_KINDS = {
    "flops": (
        "One op",
        [
            "workload",
            "config",
            "median ms (spread)",
            "TFLOP/s",
            "its time over ours",
            "published TFLOP/s, not measured here",
        ],
        _op_rows,
    ),
    "configs": (
        "One decode step. Each line is a graph of its own, and pays for its launch",
        ["workload", "config", "median microseconds (spread)"],
        _step_rows,
    ),
    "tiles": (
        "Grouped-query sparse attention, and FlexAttention on the same selection",
        ["workload", "passes", "median ms (spread)", "its time over ours"],
        _grouped_rows,
    ),
    "longest": (
        "One attention layer, DeepSeek-V3.2's unless named, at the longest length that stock fits and beyond",
        ["workload", "tokens", "median ms (spread)", "peak GiB", "stock's time over ours"],
        _layer_rows,
    ),
    "indexer_loss": (
        "One DeepSeek-V3.2 attention layer in training, with its indexer frozen and with the loss that trains it",
        ["workload", "tokens", "median ms (spread)", "peak GiB", "time over frozen"],
        _loss_rows,
    ),
}


def sparse_tables(result: Record) -> list[Table]:
    """The tables of what `sparsemesh bench sparse` wrote."""
    tables = []
    for field, (title, heading, rows_of) in _KINDS.items():
        if rows := [row for name, each in result["workloads"].items() if field in each for row in rows_of(name, each)]:
            tables.append(Table(title, [heading, *rows]))
    return tables
