"""Rewrite the tables and the chart in docs/ from benchmarks/results/.

Tables go between `<!-- NAME.json -->`, or `<!-- NAME.json against OTHER.json -->`, and `<!-- end -->`. With `--check`,
only report whether they are current.
"""

import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean

import simulator_tables

from sparsemesh.bench.experts_report import experts_tables
from sparsemesh.bench.moe import LIMIT
from sparsemesh.bench.moe_report import TITLES, model_tables, moe_tables
from sparsemesh.bench.report import OURS, Record, Table
from sparsemesh.bench.ring_report import ring_tables
from sparsemesh.bench.select_report import select_tables
from sparsemesh.bench.sparse_report import sparse_tables
from sparsemesh.bench.workloads import TRAINING_SET

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parents[1] / "docs"


def _trial_table(result: Record) -> Table:
    plan, verdict = result["plan"], result["verdict"]
    title = (
        f"`{plan['model']}` in {plan['dtype']}, {plan['steps']} steps of {plan['batch_size']} x {plan['seq_len']} with "
        f"{plan['optimizer']}. The losses were at most {verdict['largest_gap']:.1g} apart"
    )
    rows = [
        [
            run["code_path"],
            f"{run['losses'][0]:.4f}",
            f"{run['losses'][-1]:.4f}",
            f"{run['tokens_per_second']:,.1f}",
            f"{run['peak_bytes'] / 2**30:.1f}",
        ]
        for run in result["runs"].values()
    ]
    return Table(title, [["code path", "first loss", "last loss", "tokens/s", "peak GiB"], *rows])


def _tuning_tables(result: Record) -> list[Table]:
    first, tuning = result["first_step_seconds"], result["tuning"]
    costs = [
        ["what", "seconds"],
        ["First forward+backward of a process, empty compile cache", f"{first['cold']:.1f}"],
        ["The same, with the cache that this left", f"{first['warm']:.1f}"],
        [
            "torch's own imports, at the first `backward(gradient)` of anything",
            f"{first['torch_explicit_gradient']:.1f}",
        ],
        [f"`sparsemesh tune --shape {tuning['shape']}`, empty compile cache", f"{tuning['seconds']:.0f}"],
    ]
    layers = result["unseen"]

    def cell(cases: list[Record]) -> str:
        ratios = (geometric_mean(case[way]["ms"] / case["tuned"]["ms"] for case in cases) for way in ("lookup", "rule"))
        return " / ".join(f"{ratio:.3f}" for ratio in ratios)

    counts = list(next(iter(layers.values())))
    rows = [[name, *(cell([cases[n]]) for n in counts), cell(list(cases.values()))] for name, cases in layers.items()]
    columns = [[cases[n] for cases in layers.values()] for n in counts]
    rows.append(["geometric mean", *map(cell, columns), cell([case for column in columns for case in column])])
    title = "Forward+backward on layers that the table lacks, as a multiple of the tuned time: lookup / heuristic"
    heading = ["H,I,E,K", *(f"T = {n}" for n in counts), "geometric mean"]
    return [Table(f"Waiting, on {result['cores']} CPU cores", costs), Table(title, [heading, *rows])]


def _kernel_tables(result: Record) -> list[Table]:
    workloads, rates = result["workloads"], result["per_microsecond"]
    steps = list(next(iter(workloads.values()))[OURS])

    def cell(found: Record, who: str, step: str) -> str:
        time, floor = found[who][step], found["floor"].get(step)
        return f"{time:.0f} ({time / sum(found[who].values()):.0%})" + (f" {time / floor:.2f}x" if floor else "")

    def table(title: str, rows: Iterable[list[str]]) -> Table:
        return Table(title, [["step", *workloads], *rows])

    floors = [[step, *(f"{found['floor'][step]:.0f}" for found in workloads.values())] for step in steps[:-1]]
    return [
        *(
            table(
                f"{who}: µs (share of the whole), and times the floor",
                ([step, *(cell(found, who, step) for found in workloads.values())] for step in steps),
            )
            for who in (OURS, "sonicmoe")
        ),
        table(f"The floors in µs, at {rates['flops'] / 1e6:.0f} TFLOP/s and {rates['bytes'] / 1e6:.2f} TB/s", floors),
    ]


def _scaling_table(result: Record) -> Table:
    few, many = result["runs"]
    rows = [[f"{run['tokens']:,}", f"{run['ms']:.2f}", f"{run['peak_bytes'] / 2**20:.0f}"] for run in (few, many)]
    ratios = ["ratio", *(f"{many[key] / few[key]:.2f}" for key in ("ms", "peak_bytes"))]
    return Table("Forward+backward", [["tokens", "median ms", "peak MiB"], *rows, ratios])


def _versions_table(new: Record, old: Record) -> Table:
    def column(phase: str) -> list[str]:
        runs = ([result["workloads"][name]["implementations"][OURS] for result in (old, new)] for name in names)
        pairs = [[run[phase]["ms"] for run in both if phase in run] for both in runs]
        cells = [f"{pair[0]:.3f} → {pair[1]:.3f} ({pair[1] / pair[0] - 1:+.1%})" if pair else "" for pair in pairs]
        return [*cells, f"{geometric_mean(pair[1] / pair[0] for pair in pairs if pair) - 1:+.1%}"]

    names = list(new["workloads"])
    rows = map(list, zip([*names, "geometric mean"], column("forward_backward"), column("forward"), strict=True))
    title = f"Median ms under Triton {old['machine']['triton']}, and then under {new['machine']['triton']}"
    return Table(title, [["workload", "forward+backward", "forward"], *rows])


_TABLES = {
    "moe": moe_tables,
    "model": model_tables,
    "trial": lambda result: [_trial_table(result)],
    "tuning": _tuning_tables,
    "kernels": _kernel_tables,
    "experts": experts_tables,
    "ring": ring_tables,
    "select": select_tables,
    "sparse": sparse_tables,
    "scaling": lambda result: [_scaling_table(result)],
}


def _draw_chart(result: Record, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 6), dpi=130, layout="constrained")
    colors = {OURS: "#c2410c", "sonicmoe": "#52606d", "compiled": "#b9c2cc"}
    runs = [result["workloads"][name]["implementations"] for name in TRAINING_SET]
    for axes, (phase, title) in zip(figure.subplots(2), TITLES.items(), strict=True):
        for place, (who, color) in enumerate(colors.items()):
            ratios = [run[who][phase]["ms"] / run[LIMIT][phase]["ms"] for run in runs]
            bars = axes.bar([at + (place - 1) * 0.27 for at in range(len(runs))], ratios, 0.26, label=who, color=color)
            axes.bar_label(bars, fmt="%.2f", fontsize=8)
        axes.axhline(1, color="black", linewidth=0.7, linestyle="--")
        axes.set_xticks(range(len(runs)), TRAINING_SET)
        axes.set(title=title, ylabel="time / bare cuBLAS products")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path)


def _section(marker: re.Match[str]) -> str:
    result = json.loads((RESULTS / marker[2]).read_text())
    machine = result["machine"]
    source = (
        f"**Measured** on {machine['device']}, with torch {machine['torch']}, Triton {machine['triton']} and "
        f"transformers {machine['transformers']}, at commit `{machine['commit']}`."
    )
    sources = [source]
    if result.get("benchmark") in simulator_tables.TABLES:
        sources, found = [], simulator_tables.TABLES[result["benchmark"]](result)
    elif marker[3]:
        found = [_versions_table(result, json.loads((RESULTS / marker[3]).read_text()))]
    else:
        found = _TABLES[result.get("benchmark", "trial")](result)
    return "\n\n".join([f"<!-- {marker[1]} -->", *sources, *(table.markdown() for table in found), "<!-- end -->"])


if __name__ == "__main__":
    for path in sorted(DOCS.glob("*.md")):
        page = path.read_text(encoding="utf-8")
        current = re.sub(r"<!-- ((\S+\.json)(?: against (\S+))?) -->.*?<!-- end -->", _section, page, flags=re.DOTALL)
        if "--check" not in sys.argv:
            path.write_text(current, encoding="utf-8")
        elif current != page:
            sys.exit(f"docs/{path.name} does not match benchmarks/results/: run `make docs`")
    if "--check" not in sys.argv:
        _draw_chart(json.loads((RESULTS / "moe-h100.json").read_text()), DOCS / "benchmarks.png")
