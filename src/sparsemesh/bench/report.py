"""Benchmark results as tables: the same ones for the terminal and for the docs."""

from collections.abc import Callable, Iterator
from statistics import geometric_mean
from typing import Any, NamedTuple

from sparsemesh.bench.moe import LIMIT, OURS
from sparsemesh.bench.workloads import TRAINING_SET

FORMAT_VERSION = 1
BEST = "best peer"
Record = dict[str, Any]


class Table(NamedTuple):
    """A title, and rows of text of which the first is the heading."""

    title: str
    rows: list[list[str]]

    def markdown(self) -> str:
        """The table with its title above it."""
        heading, *body = self.rows
        rule = ["---", *["---:"] * (len(heading) - 1)]
        return "\n".join([f"{self.title}:", "", *(f"| {' | '.join(row)} |" for row in (heading, rule, *body))])


def _by_implementation(title: str, runs: dict[str, Record], key: str, show: Callable[[Any], str]) -> Table:
    """One row a workload and one column an implementation. Those that have no figure say why."""
    present = {name: run for name, run in runs.items() if any(key in record for record in run.values())}
    names = [n for n in next(iter(runs.values())) if n != LIMIT or any(key in run[n] for run in runs.values())]
    rows = [
        [workload, *(show(run[name][key]) if key in run[name] else run[name]["status"] for name in names)]
        for workload, run in present.items()
    ]
    return Table(title, [["workload", *names], *rows])


def _speedups(runs: dict[str, Record], phase: str) -> Table:
    peers = [name for name in next(iter(runs.values())) if name != OURS]
    ratios = {
        workload: {peer: run[peer][phase]["ms"] / run[OURS][phase]["ms"] for peer in peers if phase in run[peer]}
        for workload, run in runs.items()
        if phase in run[OURS]
    }
    for row in ratios.values():
        if rivals := [ratio for peer, ratio in row.items() if peer != LIMIT]:
            row[BEST] = min(rivals)
    peers.insert(0, BEST)
    if ratios.keys() >= TRAINING_SET.keys():
        complete = [peer for peer in peers if all(peer in ratios[workload] for workload in TRAINING_SET)]
        means = {peer: geometric_mean(ratios[workload][peer] for workload in TRAINING_SET) for peer in complete}
        ratios["training set, geometric mean"] = means
    rows = [[name, *(f"{row[peer]:.2f}" if peer in row else "" for peer in peers)] for name, row in ratios.items()]
    return Table(f"{_PHASES[phase]}, their time over ours (under 1, we lose)", [["workload", *peers], *rows])


def _milliseconds(timing: Record) -> str:
    return f"{timing['ms']:.{3 if timing['ms'] < 1 else 2}f} ({timing['spread']:.0%})"


def _worst(ratios: dict[str, list[float]]) -> str:
    whole, row = zip(*ratios.values(), strict=True)
    return f"{max(whole):.2f} / {max(row):.2f}"


_PHASES = {"forward_backward": "Forward+backward", "forward": "Forward"}


def _moe_tables(runs: dict[str, Record]) -> Iterator[Table]:
    for phase, title in _PHASES.items():
        yield _by_implementation(f"{title}, median ms (spread)", runs, phase, _milliseconds)
        yield _speedups(runs, phase)
    yield _by_implementation("Kept for backward, MiB", runs, "kept_bytes", lambda size: f"{size / 2**20:.1f}")
    title = "Largest error as a multiple of plain PyTorch's, whole tensor / worst row"
    yield _by_implementation(title, runs, "error_ratios", _worst)


def _model_tables(runs: dict[str, Record]) -> Iterator[Table]:
    for model, run in runs.items():
        rows = [
            [
                name,
                _milliseconds(record["forward_backward"]) if "forward_backward" in record else "not timed",
                "" if record["peak_bytes"] is None else f"{record['peak_bytes'] / 2**30:.1f}",
                f"{record['loss']:.4f}",
            ]
            for name, record in run.items()
        ]
        yield Table(f"{model}, forward+backward", [["experts", "median ms (spread)", "peak GiB", "loss"], *rows])


def tables(result: Record) -> list[Table]:
    """The tables of what `sparsemesh bench` wrote."""
    runs = {name: workload["implementations"] for name, workload in result["workloads"].items()}
    make = _moe_tables if result["benchmark"] == "moe" else _model_tables
    return [table for table in make(runs) if len(table.rows) > 1]
