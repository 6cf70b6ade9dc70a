"""The tables from the scripts that run the simulator: the other `simulator_` ones, and `ring_simulated.py`."""

from statistics import median

from sparsemesh.bench.report import Record, Table
from sparsemesh.bench.ring_report import error_table


def _links(result: Record) -> list[Table]:
    rows = []
    for name, errors in result["errors"].items():
        for group in dict.fromkeys(each["rows"] for each in errors):
            own = (each for each in errors if each["rows"] == group)
            cells = (f"**{each['median']:.1%}** / {each['ninetieth']:.0%} ({each['samples']})" for each in own)
            rows.append([f"`{name}`, {group}", *cells])
    title = "**Predicted** against **published** times: median error / 90th percentile (number of times)"
    return [Table(title, [["times", "from 1 MiB up", "below"], *rows])]


def _compute(result: Record) -> list[Table]:
    def errors(kind: str) -> list[float]:
        return [row["predicted_ms"] / row["ms"] - 1 for row in result["rows"] if row["kind"] == kind]

    kinds = {kind: errors(kind) for kind in dict.fromkeys(row["kind"] for row in result["rows"])}
    rows = [
        [kind, str(len(each)), f"{median(map(abs, each)):.1%}", f"{max(each, key=abs):+.1%}"]
        for kind, each in kinds.items()
    ]
    peaks = [
        [row["name"], *(f"{row[key] / 2**30:.2f}" for key in ("peak_bytes", "predicted_bytes"))]
        for row in result["rows"]
        if "peak_bytes" in row
    ]
    return [
        Table("**Predicted** against **measured** times", [["work", "cases", "median error", "worst"], *rows]),
        Table("Peak memory in GiB", [["whole model", "measured", "predicted"], *peaks]),
    ]


def _speed(result: Record) -> list[Table]:
    machine = result["machine"]
    rows = [
        [name, f"{run['seconds']:.0f}", f"{run['peak_bytes'] / 2**30:.2f}"] for name, run in result["cases"].items()
    ]
    title = f"**Measured** for the whole process, on {machine['device']}, with torch {machine['torch']}"
    return [Table(title, [["run", "seconds", "peak GiB"], *rows])]


def _ring(result: Record) -> list[Table]:
    def row(run: Record) -> list[str]:
        def both(key: str, form: str) -> str:
            return " / ".join(format(each, form) for each in run[key].values())

        sizes = [f"`{run['topology']}`", str(run["ranks"]), f"{run['tokens']:,}"]
        return [
            *sizes,
            both("ms", ".1f"),
            both("efficiency", ".1%"),
            both("hidden", ".1%"),
            f"{run['peak_bytes'] / 2**30:.2f}",
        ]

    heading = ["machine", "ranks", "tokens", "ms", "efficiency", "hidden", "peak GiB"]
    title = "**Predicted** for one layer: forward / forward+backward, and the hidden share as forward / backward"
    error = error_table(result["error"])
    return [
        Table(title, [heading, *map(row, [result["hiding"], *result["scaling"]])]),
        error._replace(title=f"**Measured** on the CPU, with torch {result['machine']['torch']}. {error.title}"),
    ]


TABLES = {"links": _links, "compute": _compute, "speed": _speed, "ring-simulated": _ring}
