"""The benchmark of LoRA on one layer as tables."""

from statistics import geometric_mean

from sparsemesh.tools.bench.report import OURS, Record, Table
from sparsemesh.tools.moe.lora.bench import FROZEN, MERGED
from sparsemesh.tools.moe.lora.peers import PEERS
from sparsemesh.tools.moe.report import BEST, by_implementation, error_table, kept_table, milliseconds, runs_of

_PHASE = "forward_backward"


def _ratios(run: Record) -> dict[str, float]:
    """Those whose two sides were both timed."""
    times = {name: record[_PHASE]["ms"] for name, record in run.items() if _PHASE in record}
    found: dict[str, float] = {}
    if OURS not in times:
        return found
    if FROZEN in times:
        found[f"ours / {FROZEN}"] = times[OURS] / times[FROZEN]
        found[f"kept, ours / {FROZEN}"] = run[OURS]["kept_bytes"] / run[FROZEN]["kept_bytes"]
    if MERGED in times:
        found[f"{MERGED} / ours"] = times[MERGED] / times[OURS]
    if rivals := [times[name] for name in PEERS if name in times]:
        found[f"{BEST} / ours"] = min(rivals) / times[OURS]
    return found


def _ratio_table(result: Record) -> Table:
    ratios = {name: _ratios(run) for name, run in runs_of(result).items()}
    columns = list(dict.fromkeys(column for row in ratios.values() for column in row))
    by_rank: dict[int, list[dict[str, float]]] = {}
    for name, workload in result["workloads"].items():
        by_rank.setdefault(workload["shape"]["rank"], []).append(ratios[name])
    for rank, group in by_rank.items():
        if len(group) > 1:
            complete = [column for column in columns if all(column in row for row in group)]
            means = {column: geometric_mean(row[column] for row in group) for column in complete}
            ratios[f"rank {rank}, geometric mean"] = means
    rows = [[name, *(f"{row[each]:.2f}" if each in row else "" for each in columns)] for name, row in ratios.items()]
    return Table(
        "Ratios of time, and of bytes kept, with the factors as PEFT holds them", [["workload", *columns], *rows]
    )


def lora_tables(result: Record) -> list[Table]:
    """The tables of what `sparsemesh bench moe --lora` wrote."""
    runs = runs_of(result)
    times = by_implementation("Forward+backward on frozen matrices, median ms (spread)", runs, _PHASE, milliseconds)
    return [table for table in (times, _ratio_table(result), kept_table(runs), error_table(runs)) if table.rows[1:]]
