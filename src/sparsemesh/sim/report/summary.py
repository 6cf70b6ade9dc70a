"""The few figures that say most of a run."""

from collections import defaultdict
from typing import Any

from sparsemesh.sim.mesh.units import SIZE, TIME
from sparsemesh.sim.result import Result

_MOST_OPS = 8


def summarize(result: Result) -> dict[str, Any]:
    """The time is split for the rank that loses most to communication."""
    ranks = range(len(result.peak_memory))
    worst = max(ranks, key=lambda rank: result.overlap[rank].exposed)
    fullest = max(ranks, key=result.peak_memory.__getitem__)
    by_op: dict[str, dict[str, Any]] = defaultdict(lambda: {"calls": 0, "seconds": 0.0, "bytes": 0})
    for op in result.op_log:
        if op.rank == worst:
            for key, amount in (("calls", 1), ("seconds", op.end - op.start), ("bytes", op.bytes)):
                by_op[op.op][key] += amount
    busiest = next((load._asdict() | {"link": str(load.link)} for load in result.link_load), None)
    return {
        "predicted": True,
        "topology": result.topology.name,
        "ranks": len(ranks),
        "seconds": result.seconds,
        "most_exposed": {"rank": worst, **result.overlap[worst]._asdict()},
        "busiest_link": busiest,
        "peak_memory": {
            "rank": fullest,
            "bytes": result.peak_memory[fullest],
            "capacity": int(result.topology.device.memory),
        },
        "ops": dict(sorted(by_op.items(), key=lambda item: -item[1]["seconds"])),
        "notes": list(filter(None, [result.topology.note, *result.notes])),
    }


def summary_tables(summary: dict[str, Any]) -> list[list[list[str]]]:
    """The same for people. Each table's first row is its heading."""
    split, link, memory = summary["most_exposed"], summary["busiest_link"], summary["peak_memory"]

    def share(seconds: float) -> str:
        return f"{TIME.show(seconds)} ({seconds / summary['seconds']:.0%})" if seconds else "none"

    figures = [
        [f"predicted on {summary['topology']}", f"{summary['ranks']} rank{'s' * (summary['ranks'] > 1)}"],
        ["time", TIME.show(summary["seconds"])],
        [f"compute, rank {split['rank']}", share(split["compute"])],
        ["communication", share(split["communication"])],
        ["exposed communication", share(split["exposed"])],
        ["waiting for other ranks", share(split["waiting"])],
        [
            "busiest link",
            f"{link['link']}: {SIZE.show(link['bytes'])}, {link['utilization']:.0%} used" if link else "none",
        ],
        ["peak memory", f"{SIZE.show(memory['bytes'])} of {SIZE.show(memory['capacity'])}, on rank {memory['rank']}"],
    ]
    ops = [
        [name, str(op["calls"]), share(op["seconds"]), SIZE.show(op["bytes"])]
        for name, op in list(summary["ops"].items())[:_MOST_OPS]
    ]
    return [figures, [[f"longest ops of rank {split['rank']}", "calls", "time", "bytes"], *ops]][: 1 + bool(ops)]
