"""The guide's table of model families. Each sweep holds a column to its findings, or writes it in `make families`."""

import os
import re
from collections import defaultdict
from pathlib import Path

import transformers
from families import expert_families

from sparsemesh.hf.sparse.patching import NEWEST_TESTED

PAGE = Path(__file__).parents[2] / "docs" / "guide" / "models.md"
FUSED, QUANTIZED, EP, CP, SPARSE = COLUMNS = ("Fused, with LoRA", "Quantized", "`ep`", "`cp`", "Sparse attention")
_TABLE = re.compile(r"(?<=<!-- families -->\n).*?(?=<!-- end -->)", re.DOTALL)


def has_row(family):
    """A decoder of text goes by the model around it."""
    return not family.endswith("_text")


def read():
    """From each family to its cells."""
    table = {}
    for line in _TABLE.search(PAGE.read_text())[0].strip().splitlines()[2:]:
        names, *cells = (cell.strip() for cell in line.split("|")[1:-1])
        table |= {name: dict(zip(COLUMNS, cells, strict=True)) for name in re.findall("`(.+?)`", names)}
    return table


def _write(table):
    """Families that are alike share a row, and those for which the most works come first."""
    rows = defaultdict(list)
    for family, cells in sorted(table.items()):
        rows[tuple(cells.values())].append(f"`{family}`")
    order = sorted(rows, key=lambda cells: (-cells[:-1].count("yes"), cells[-1], -len(rows[cells])))
    lines = [
        ["Families", *COLUMNS],
        ["---"] * (len(COLUMNS) + 1),
        *([", ".join(rows[cells]), *cells] for cells in order),
    ]
    text = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    PAGE.write_text(_TABLE.sub(f"\n{text}\n", PAGE.read_text()))


def hold(column, verdicts):
    """`verdicts` has True, False or a word for each family that a sweep has judged."""
    if transformers.__version__ != NEWEST_TESTED:
        return
    words = {True: "yes", False: "no"}
    found = {family: words.get(verdict, verdict) for family, verdict in verdicts.items() if has_row(family)}
    table = read()
    if os.environ.get("WRITE_FAMILIES"):
        for family, word in found.items():
            table.setdefault(family, dict.fromkeys(COLUMNS, ""))[column] = word
        _write(table)
    else:
        stale = {family: word for family, word in found.items() if table.get(family, {}).get(column) != word}
        assert not stale, f"docs/guide/models.md has another {column} for these; run `make families`"


def expert_rows():
    return [family for family in expert_families() if has_row(family)]
