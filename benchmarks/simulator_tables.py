"""The tables from the scripts that run the simulator: the `simulator_` ones, the ring's and `context_memory.py`."""

from statistics import median

from sparsemesh.tools.bench.report import Record, Table
from sparsemesh.tools.ring.report import error_table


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
    return [
        Table("**Predicted** against **measured** times", [["work", "cases", "median error", "worst"], *rows]),
        _steps(result["steps"]),
        _families(result["profiles"]),
    ]


def _batch(row: Record, options: Record) -> str:
    chosen = (name.replace("_", " ") for name in ("checkpointing", "master_weights") if options.get(name))
    return ", ".join([f"{row['batch_size']} \N{MULTIPLICATION SIGN} {row['seq_len']}", *chosen])


def _steps(steps: list[Record]) -> Table:
    rows = [
        [
            step["model"],
            _batch(step, step["options"]),
            f"{step['ms']:.0f} / {step['predicted_ms']:.0f}",
            f"**{step['predicted_ms'] / step['ms'] - 1:+.1%}**",
            f"{1 - step['compute_ms'] / step['predicted_ms']:.0%}",
            f"{step['peak_bytes'] / 2**30:.2f} / {step['predicted_bytes'] / 2**30:.2f}",
        ]
        for step in steps
    ]
    title = "The trial's step on one H100, **measured** / **predicted** by `simulate plan`"
    return Table(title, [["model", "batch", "ms", "error", "predicted idle", "peak GiB"], *rows])


def _families(steps: list[Record]) -> Table:
    rows = [
        [family, *(f"{step['families'][family]:.1f} / {step['predicted_families'][family]:.1f}" for step in steps)]
        for family in steps[0]["families"]
    ]
    heading = ["kernels", *(f"{step['model']}, {_batch(step, {})}" for step in steps)]
    return Table("The milliseconds of a step's kernels, **measured** by the profiler / **predicted**", [heading, *rows])


def _plan(result: Record) -> list[Table]:
    def both(row: Record, key: str, unit: float) -> str:
        return " / ".join(f"{row[way][key] / unit:.1f}" for way in ("by_shortcut", "in_full"))

    rows = [
        [
            f"dp {row['dp']}, ep {row['ep']}, cp {row['cp']}",
            _batch(row, row)
            + f", {row['passes']} passes" * (row["passes"] > 1)
            + ", no host" * (not row["host_seconds"]),
            *(both(row, *each) for each in (("seconds", 1e-3), ("exposed", 1e-3), ("peak_bytes", 2**30))),
        ]
        for row in result["rows"]
    ]
    model = f"{result['layers']} layers of `{result['model']}` on `{result['topology']}`"
    title = f"**Predicted** for {model}: with the shortcuts / with every rank, layer and pass"
    return [Table(title, [["split", "batch", "step ms", "exposed ms", "peak GiB"], *rows])]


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


def _context_memory(result: Record) -> list[Table]:
    rows = []
    for few, many in zip(result["rows"][::2], result["rows"][1::2], strict=True):
        counted = "activations" if few["frozen"] else "activations and a layer's expert gradients"
        sizes = (f"{each['bytes'] / 2**30:.2f}" for each in (few, many))
        ratio = f"**{many['bytes'] / few['bytes']:.3f}**"
        rows.append([counted, "yes" if few["checkpointing"] else "no", *sizes, ratio])
    model = f"{result['layers']} layers of `{result['family']}` and {result['tokens']:,} tokens"
    heading = ["counted", "checkpointing", *(f"GiB on {each['ranks']} ranks" for each in (few, many)), "ratio"]
    return [Table(f"**Predicted** peak memory of a rank, for {model}", [heading, *rows])]


TABLES = {
    "links": _links, "compute": _compute, "plan": _plan, "speed": _speed, "ring-simulated": _ring,
    "context-memory": _context_memory,
}  # fmt: skip
