"""The benchmark of the MoE layer as tables."""

from collections.abc import Callable, Iterator
from statistics import geometric_mean
from typing import Any

from sparsemesh.tools.bench.report import OURS, Record, Table, with_spread
from sparsemesh.tools.moe.bench import LIMIT
from sparsemesh.tools.moe.workloads import TRAINING_SET

BEST = "best peer"
TITLES = {"forward_backward": "Forward+backward", "forward": "Forward"}


def by_implementation(title: str, runs: dict[str, Record], key: str, show: Callable[[Any], str]) -> Table:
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
    return Table(f"{TITLES[phase]}, their time over ours (under 1, we lose)", [["workload", *peers], *rows])


def milliseconds(timing: Record) -> str:
    """A cell of a table."""
    return with_spread(timing, 3 if timing["ms"] < 1 else 2)


def _worst(ratios: dict[str, list[float]]) -> str:
    whole, row = zip(*ratios.values(), strict=True)
    return f"{max(whole):.2f} / {max(row):.2f}"


def runs_of(result: Record) -> dict[str, Record]:
    """Each workload's implementations."""
    return {name: workload["implementations"] for name, workload in result["workloads"].items()}


def kept_table(runs: dict[str, Record]) -> Table:
    """What each implementation saves for backward."""
    return by_implementation("Kept for backward, MiB", runs, "kept_bytes", lambda size: f"{size / 2**20:.1f}")


def error_table(runs: dict[str, Record]) -> Table:
    """How far each implementation is from float64."""
    title = "Largest error as a multiple of plain PyTorch's, whole tensor / worst row"
    return by_implementation(title, runs, "error_ratios", _worst)


def _layer_tables(runs: dict[str, Record]) -> Iterator[Table]:
    for phase, title in TITLES.items():
        yield by_implementation(f"{title}, median ms (spread)", runs, phase, milliseconds)
        yield _speedups(runs, phase)
    yield kept_table(runs)
    yield error_table(runs)


def moe_tables(result: Record) -> list[Table]:
    """The tables of what `sparsemesh bench moe` wrote."""
    return [table for table in _layer_tables(runs_of(result)) if len(table.rows) > 1]
