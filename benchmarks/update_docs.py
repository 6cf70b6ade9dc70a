"""Rewrite the tables and the charts in docs/ from benchmarks/results/.

Tables go between `<!-- NAME.json -->`, or `<!-- NAME.json against OTHER.json -->`, and `<!-- end -->`. With `--check`,
only report whether they are current.
"""

import json
import re
import sys
from pathlib import Path

import script_tables
import simulator_tables

from sparsemesh.core.atomic import replacing, write_file
from sparsemesh.tools.bench.report import OURS, Record
from sparsemesh.tools.moe.bench import LIMIT
from sparsemesh.tools.moe.lora.report import lora_tables
from sparsemesh.tools.moe.model.report import TABLES as MODEL_TABLES
from sparsemesh.tools.moe.parallel.report import experts_tables
from sparsemesh.tools.moe.quantized.report import quantized_tables
from sparsemesh.tools.moe.report import TITLES, moe_tables
from sparsemesh.tools.moe.workloads import TRAINING_SET
from sparsemesh.tools.ring.report import ring_tables
from sparsemesh.tools.selection.report import select_tables
from sparsemesh.tools.sparse.report import sparse_tables

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parents[1] / "docs"

_SECTION = re.compile(r"<!-- ((\S+\.json)(?: against (\S+)| only (\w+))?) -->.*?<!-- end -->", re.DOTALL)
"""After `only` comes a word of the titles of the tables that are shown."""

_TABLES = {
    "moe": moe_tables,
    "lora": lora_tables,
    "quantized": quantized_tables,
    **MODEL_TABLES,
    "experts": experts_tables,
    "ring": ring_tables,
    "select": select_tables,
    "sparse": sparse_tables,
    **script_tables.TABLES,
}


def _draw_chart(result: Record, phase: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3), dpi=130, layout="constrained")
    colors, axes = {OURS: "#c2410c", "sonicmoe": "#52606d", "compiled": "#b9c2cc"}, figure.subplots()
    labels = {OURS: OURS, "sonicmoe": "SonicMoE", "compiled": "grouped_mm under torch.compile"}
    runs = [result["workloads"][name]["implementations"] for name in TRAINING_SET]
    for place, (who, color) in enumerate(colors.items()):
        ratios = [run[who][phase]["ms"] / run[LIMIT][phase]["ms"] for run in runs]
        places = [at + (place - 1) * 0.27 for at in range(len(runs))]
        axes.bar_label(axes.bar(places, ratios, 0.26, label=labels[who], color=color), fmt="%.2f", fontsize=8)
    axes.axhline(1, color="black", linewidth=0.7, linestyle="--")
    axes.set_xticks(range(len(runs)), TRAINING_SET)
    axes.set(title=f"{TITLES[phase]} of one MoE layer, measured on an H100 (lower is faster)")
    axes.set(ylabel="time / bare cuBLAS GEMMs")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    with replacing(DOCS / "images" / f"moe-{phase.replace('_', '-')}.png") as file:
        figure.savefig(file, format="png")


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
        found = [script_tables.versions_table(result, json.loads((RESULTS / marker[3]).read_text()))]
    else:
        found = _TABLES[result.get("benchmark", "trial")](result)
    shown = [table for table in found if (marker[4] or "") in table.title]
    return "\n\n".join([f"<!-- {marker[1]} -->", *sources, *(table.markdown() for table in shown), "<!-- end -->"])


if __name__ == "__main__":
    for path in sorted(DOCS.rglob("*.md")):
        page = path.read_text(encoding="utf-8")
        current = _SECTION.sub(_section, page)
        if "--check" not in sys.argv:
            write_file(path, current)
        elif current != page:
            sys.exit(f"docs/{path.relative_to(DOCS)} does not match benchmarks/results/: run `make docs`")
    if "--check" not in sys.argv:
        for phase in TITLES:
            _draw_chart(json.loads((RESULTS / "moe-h100.json").read_text()), phase)
