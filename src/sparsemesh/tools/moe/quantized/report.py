"""The benchmarks of quantized experts as tables."""

from collections.abc import Iterator, Sequence
from statistics import geometric_mean

from sparsemesh.tools.bench.report import OURS, Record, Table, with_spread
from sparsemesh.tools.moe.quantized.peers.table import OPENAI
from sparsemesh.tools.moe.quantized.rows import OWN, PLAIN, TRITON, WITH_FP8
from sparsemesh.tools.moe.report import BEST

_FORWARD, _TRAINING = "forward", "forward_backward"


def _label(row: Record) -> str:
    return f"{row['shape']['workload']}, T={row['shape']['tokens']}"


def _is_rounded(row: Record) -> bool:
    return bool(row["shape"]["format"].endswith(WITH_FP8))


def _times(row: Record, phase: str) -> dict[str, float]:
    return {name: record[phase]["ms"] for name, record in row["implementations"].items() if phase in record}


def _cell(row: Record, name: str, phase: str, digits: int, scale: float) -> str:
    record = row["implementations"].get(name, {"status": ""})
    return with_spread(record[phase], digits, scale) if phase in record else str(record["status"])


def _ratio(times: dict[str, float], above: str | None, below: str) -> float | None:
    return times[above] / times[below] if above in times and below in times else None


def _shown(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}"


def _summary(ratios: Sequence[float | None], width: int, scope: str = "") -> list[list[str]]:
    """Rows whose second cell sums up a column. They say so if some of it is missing."""
    if len(known := [ratio for ratio in ratios if ratio is not None]) < 2:
        return []
    of = scope + ("" if len(known) == len(ratios) else f" of {len(known)} in {len(ratios)} rows")
    cells = [[f"geometric mean{of}", _shown(geometric_mean(known))], [f"least{of}", _shown(min(known))]]
    return [row + [""] * (width - 2) for row in cells]


def _race(title: str, rows: Sequence[Record], ours: str, prefix: str = "") -> Table:
    """One of ours against each row's quickest peer whose name begins so, and against the floor."""
    heading = ["workload", f"{BEST} / ours", "we", BEST, "peers timed", "ours, µs", "floor, µs", "ours / floor"]
    body, ratios = [], []
    for row in rows:
        times = _times(row, _FORWARD)
        asked = [name for name in row["implementations"] if name not in OWN and name.startswith(prefix)]
        timed = [name for name in asked if name in times]
        best = min(timed, key=times.__getitem__, default=None)
        ratios.append(ratio := _ratio(times, best, ours))
        outcome = "" if ratio is None else "lose" if ratio < 1 else "win"
        floor = ["", ""]
        if ours in times:
            floor = [f"{1e3 * row['floor_ms']:.1f}", _shown(times[ours] / row["floor_ms"])]
        cells = [_shown(ratio), outcome, best or "", f"{len(timed)} of {len(asked)}"]
        body.append([_label(row), *cells, _cell(row, ours, _FORWARD, 1, 1e3), *floor])
    summary = _summary(ratios, len(heading))
    if _is_rounded(rows[0]):  # FP8 units help only with many tokens, which one mean would hide.
        counts = [row["shape"]["tokens"] for row in rows]
        for count in dict.fromkeys(counts) if len(set(counts)) > 1 else ():
            at_count = [ratio for ratio, each in zip(ratios, counts, strict=True) if each == count]
            summary += _summary(at_count, len(heading), f" at T={count}")
    return Table(title, [heading, *body, *summary])


def _forward_tables(format: str, rows: Sequence[Record]) -> Iterator[Table]:
    names = sorted({name for row in rows for name in row["implementations"]}, key=lambda name: (name not in OWN, name))
    times = [[_label(row), *(_cell(row, name, _FORWARD, 1, 1e3) for name in names)] for row in rows]
    yield Table(f"Forward in {format}, median µs (spread)", [["workload", *names], *times])
    yield _race(f"Forward in {format}, against each row's best peer and the floor of reading the weights", rows, OURS)
    if forced := [row for row in rows if TRITON in row["implementations"]]:
        yield _race(f"Forward in {format} on our Triton kernels, against OpenAI's", forced, TRITON, OPENAI)


def _training_table(rows: Sequence[Record], is_rounded: bool) -> Table:
    """Decoding weights costs time, and FP8 activations are meant to save it, so their ratios are opposite."""
    ratio, name_of = (PLAIN, OURS) if is_rounded else (OURS, PLAIN), {OURS: "quantized", PLAIN: "bfloat16"}
    body = [
        [
            f"{_label(row)}, {row['shape']['format']}",
            *(_cell(row, name, _TRAINING, 2, 1) for name in (OURS, PLAIN)),
            _shown(_ratio(_times(row, _TRAINING), *ratio)),
        ]
        for row in rows
        if _is_rounded(row) == is_rounded
    ]
    heading = ["workload", *name_of.values(), " / ".join(name_of[name] for name in ratio)]
    title = f"Our forward+backward on frozen matrices{WITH_FP8 * is_rounded}, median ms (spread)"
    return Table(title, [heading, *body])


def quantized_tables(result: Record) -> list[Table]:
    """The tables of what `sparsemesh bench moe --format` wrote."""
    by_format: dict[str, list[Record]] = {}
    training: list[Record] = []
    for row in result["workloads"].values():
        (training if row["shape"]["backward"] else by_format.setdefault(row["shape"]["format"], [])).append(row)
    tables = [table for format, rows in by_format.items() for table in _forward_tables(format, rows)]
    tables += [_training_table(training, is_rounded) for is_rounded in (False, True)]
    return [table for table in tables if table.rows[1:]]
