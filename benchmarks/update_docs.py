"""Rewrite the figures in README.md, and the tables and charts in docs/, from benchmarks/results/.

Tables go between `<!-- NAME.json -->`, or `<!-- NAME.json against OTHER.json -->`, and `<!-- end -->`. The README's
sections start with `<!-- headlines: NAME -->`. With `--check`, only report whether they are current.
"""

import re
import sys
from pathlib import Path

import headlines
import script_tables
import simulator_tables
from result_tables import read_result, tables_of

from sparsemesh.core.atomic import write_file

ROOT = Path(__file__).parents[1]

_SECTION = re.compile(r"<!-- ((\S+\.json)(?: against (\S+)| only (\w+))?) -->.*?<!-- end -->", re.DOTALL)
"""After `only` comes a word of the titles of the tables that are shown."""
_HEADLINES = re.compile(r"(<!-- headlines: (\w+) -->).*?<!-- end -->", re.DOTALL)


def _section(marker: re.Match[str]) -> str:
    result = read_result(marker[2])
    machine = result["machine"]
    source = (
        f"**Measured** on {machine['device']}, with torch {machine['torch']}, Triton {machine['triton']} and "
        f"transformers {machine['transformers']}, at commit `{machine['commit']}`."
    )
    sources = [] if result.get("benchmark") in simulator_tables.TABLES else [source]
    found = [script_tables.versions_table(result, read_result(marker[3]))] if marker[3] else tables_of(result)
    shown = [table for table in found if (marker[4] or "") in table.title]
    return "\n\n".join([f"<!-- {marker[1]} -->", *sources, *(table.markdown() for table in shown), "<!-- end -->"])


def _headlines(marker: re.Match[str]) -> str:
    return "\n\n".join([marker[1], headlines.SECTIONS[marker[2]](), "<!-- end -->"])


if __name__ == "__main__":
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]:
        page = path.read_text(encoding="utf-8")
        current = _HEADLINES.sub(_headlines, _SECTION.sub(_section, page))
        if "--check" not in sys.argv:
            write_file(path, current)
        elif current != page:
            sys.exit(f"{path.relative_to(ROOT)} does not match benchmarks/results/: run `make docs`")
    if "--check" not in sys.argv:
        from charts import draw_charts

        draw_charts(ROOT / "docs" / "images")
