"""What all commands have in common, and `info`."""

import json

import pytest
import torch
from typer.testing import CliRunner

from sparsemesh import extras
from sparsemesh.cli import app


@pytest.mark.parametrize("command", ["trial", "info", "bench moe", "bench model"])
def test_help_has_an_example_and_json(command):
    text = " ".join(CliRunner().invoke(app, [*command.split(), "--help"]).stdout.split())
    assert f"Example: sparsemesh {command}" in text
    assert "--json" in text


@pytest.mark.usefixtures("plain_cpu")
def test_info_names_the_paths():
    paths = json.loads(CliRunner().invoke(app, ["info", "--json"]).stdout)["fused_moe"]
    assert paths["cpu"]["bfloat16"].startswith("plain PyTorch")
    assert ("cuda:0" in paths) == torch.cuda.is_available()
    assert paths["cpu"]["bfloat16"] in CliRunner().invoke(app, ["info"]).stdout


def test_an_unknown_workload_lists_the_known_ones():
    result = CliRunner().invoke(app, ["bench", "moe", "--workload", "qwen"])
    assert (result.exit_code, "qwen3-30b" in result.stderr) == (2, True)


def test_a_missing_extra_gives_the_install_line(monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    result = CliRunner().invoke(app, ["trial"])
    assert (result.exit_code, "pip install '.[hf]'" in result.stderr) == (2, True)
