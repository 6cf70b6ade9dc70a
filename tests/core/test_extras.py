"""A package that is missing or too old is answered with the line that installs it."""

import tomllib
from pathlib import Path

import pytest
import torch

from sparsemesh.core.extras import EXTRAS, require
from sparsemesh.tools.check.worker import Worker

HF, PLOT = (f"pip install '{EXTRAS[name]}'" for name in ("hf", "plot"))
WITHOUT_THEM = """
import sys
sys.modules.update(dict.fromkeys(["transformers", "matplotlib", "triton", "cuda"]))
from typer.testing import CliRunner
from sparsemesh.cli import app
result = CliRunner().invoke(app, command, catch_exceptions=False)
assert result.exit_code == 2 and line in result.stderr, result.stderr
"""


@pytest.fixture(scope="module")
def bare():
    """A process that has imported none of them yet."""
    with Worker(120, torch.device("cpu"), interpret=False) as worker:
        yield worker


@pytest.mark.parametrize(
    ("command", "line"),
    [
        ("trial", HF),
        ("bench model --model tiny", HF),
        ("bench sparse --workload tiny-layer", HF),
        ("tune --model tiny", HF),
        ("trial --ep 2", HF),
        ("simulate plan --model tiny --topology h100-8 --seq-len 64", HF),
        ("simulate train.py --topology h100-8 --plot step.png", PLOT),
    ],
)
def test_a_command_without_its_extra_gives_the_install_line(bare, command, line):
    bare.call(exec, WITHOUT_THEM, {"command": command, "line": line})


def install(version, folder, monkeypatch):
    (record := folder / f"transformers-{version}.dist-info").mkdir()
    (record / "METADATA").write_text(f"Name: transformers\nVersion: {version}\n")
    monkeypatch.syspath_prepend(folder)


@pytest.mark.parametrize("version", ["4.57.1", "5.9.0"])
def test_an_old_transformers_is_refused(version, tmp_path, monkeypatch):
    install(version, tmp_path, monkeypatch)
    with pytest.raises(ImportError, match=f"{version} is too old; run `{HF}`"):
        require("hf")


def test_the_lines_install_what_the_extras_do():
    declared = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    for name, extra in EXTRAS.items():
        assert str(extra) in declared["optional-dependencies"][name]
