"""Rewrite the tables in docs/benchmarks.md from benchmarks/results/.

Each goes between `<!-- NAME.json -->` and `<!-- end -->`. With `--check`, only report whether they are current.
"""

import json
import re
import sys
from pathlib import Path
from statistics import geometric_mean

from sparsemesh.bench.report import Record, Table, tables

RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"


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


def _section(marker: re.Match[str]) -> str:
    result = json.loads((RESULTS / marker[1]).read_text())
    machine = result["machine"]
    source = (
        f"**Measured** on {machine['device']}, with torch {machine['torch']}, Triton {machine['triton']} and "
        f"transformers {machine['transformers']}, at commit `{machine['commit']}`."
    )
    if "plan" in result:
        found = [_trial_table(result)]
    else:
        found = _tuning_tables(result) if result["benchmark"] == "tuning" else tables(result)
    return "\n\n".join([f"<!-- {marker[1]} -->", source, *(table.markdown() for table in found), "<!-- end -->"])


if __name__ == "__main__":
    page = PAGE.read_text(encoding="utf-8")
    current = re.sub(r"<!-- (\S+\.json) -->.*?<!-- end -->", _section, page, flags=re.DOTALL)
    if "--check" not in sys.argv:
        PAGE.write_text(current, encoding="utf-8")
    elif current != page:
        sys.exit("docs/benchmarks.md does not match benchmarks/results/: run `make docs`")
