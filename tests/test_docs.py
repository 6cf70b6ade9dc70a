"""The docs' snippets run, and their tables match the stored results."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from sparsemesh.trial.models import TINY, outline

ROOT = Path(__file__).parents[1]
SNIPPETS = {
    f"{page.name}-{number}": code
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


@pytest.mark.usefixtures("plain_cpu")
@pytest.mark.parametrize("name", SNIPPETS)
def test_a_snippet_runs(name, tmp_path):
    shell = outline(TINY)
    type(shell)(shell.config).save_pretrained(tmp_path)
    exec(SNIPPETS[name], {"name_or_dir": tmp_path})


def test_the_tables_are_current():
    result = subprocess.run([sys.executable, ROOT / "benchmarks" / "update_docs.py", "--check"], capture_output=True)
    assert result.returncode == 0, result.stderr
