"""`benchmarks/regenerate.py`, on recipes that take no time."""

import json
import runpy
import subprocess
from importlib import import_module
from pathlib import Path

import pytest
import typer
from doc_commands import ROOT, check_names
from typer.testing import CliRunner

from sparsemesh.tools import machine
from sparsemesh.tools.moe import peers
from sparsemesh.tools.moe.workloads import WORKLOADS, Workload

TOY = """
import json, os, sys
folder, what, *output = sys.argv[1:]
print(what, file=open(f"{folder}/log", "a"))
print(json.dumps({"machine": {"commit": "new"}}), file=open(*output, "w") if output else None)
sys.exit(what == "broken")
"""


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return import_module("regenerate")


@pytest.fixture
def regenerate(script, tmp_path, monkeypatch):
    (tmp_path / "toy.py").write_text(TOY)
    toy, recipe = f"-S toy.py {tmp_path}", import_module("recipes").Recipe
    recipes = {
        "written": recipe(f"{toy} written {{output}}", [f"{toy} rehearsal"]),
        "broken": recipe(f"{toy} broken {{output}}", [f"{toy} rehearsal"]),
        "printed": recipe(f"{toy} printed"),
        "peerless": recipe(f"{toy} peerless", packages=["no-such-package"]),
        "fileless": recipe(f"{toy} fileless {{cub}}"),
        "versionless": recipe(f"{toy} versionless", triton="0.1"),
        "gpuless-h100": recipe(f"{toy} gpuless"),
    }
    for name, value in {"RECIPES": recipes, "ROOT": tmp_path, "INDUCTOR_CACHE": tmp_path}.items():
        monkeypatch.setattr(script, name, value)
    monkeypatch.setattr(script, "describe", lambda device: {"commit": "new", "device": "NVIDIA H200"})
    (app := typer.Typer()).command()(script.main)

    def run(*arguments):
        (tmp_path / "log").write_text("")
        result = CliRunner().invoke(app, ["--output-dir", str(tmp_path), *arguments], catch_exceptions=False)
        return result, (tmp_path / "log").read_text().split()

    return run


def test_it_goes_on_where_it_stopped_and_loses_no_earlier_result(regenerate, tmp_path):
    for name in ("written", "broken", "peerless"):
        (tmp_path / f"{name}.json").write_text('{"machine": {"commit": "old"}}')
    result, ran = regenerate()
    assert (result.exit_code, ran) == (1, ["rehearsal", "written", "broken", "printed"])
    commits = {path.stem: json.loads(path.read_text())["machine"]["commit"] for path in tmp_path.glob("*.json")}
    assert commits == {"written": "new", "printed": "new", "broken": "old", "peerless": "old"}
    for cure in ("pip install no-such-package", "give --cub", "make .venv/triton-0.1", "needs an H100"):
        assert cure in result.stderr
    assert regenerate()[1] == ["rehearsal", "broken"]
    result, ran = regenerate("pr*", "--again")
    assert (result.exit_code, ran) == (0, ["printed"])


def test_the_stages_run_apart_and_no_choice_of_a_rehearsal_is_timed(regenerate, tmp_path):
    assert regenerate("written", "--only", "compile")[1] == ["rehearsal"]
    (choice := tmp_path / "kernel.best_config").touch()
    assert (regenerate("written", "--only", "time")[1], choice.exists()) == (["written"], False)


def test_an_unknown_name_lists_the_known_ones(regenerate):
    result, ran = regenerate("written", "writen")
    assert (result.exit_code, "printed" in result.stderr, ran) == (2, True, [])


def test_every_stored_result_has_a_recipe_whose_commands_exist(script):
    assert {path.stem for path in (ROOT / "benchmarks" / "results").glob("*.json")} <= script.RECIPES.keys()
    for words in (each.split() for recipe in script.RECIPES.values() for each in (recipe.command, *recipe.rehearsals)):
        if words[0] == "-m":
            check_names(words[2:])
        else:
            assert (ROOT / words[0]).is_file()


@pytest.mark.usefixtures("plain_cpu")
def test_a_rehearsal_runs_each_installed_peer_with_one_of_sonics_tiles(monkeypatch):
    tiles, seen = peers.SONIC_TILES, []
    monkeypatch.setattr(peers, "SONIC_TILES", list(tiles))
    monkeypatch.setitem(WORKLOADS, "toy", Workload(16, 64, 32, 4, 2))
    monkeypatch.setitem(peers.PEERS, "missing", peers.Peer(None, "no-such-package"))
    monkeypatch.setitem(peers.PEERS, "spy", peers.Peer(lambda _: seen.extend(peers.SONIC_TILES) or peers.grouped_mm))
    runpy.run_path(ROOT / "benchmarks" / "compile_moe.py")["main"](["toy"], ["missing", "spy"], sonic_tile=2)
    assert seen == [tiles[2]]


def test_a_new_result_does_not_make_the_commit_dirty(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "__file__", str(tmp_path / "src/sparsemesh/tools/machine.py"))
    code, result = Path(machine.__file__), tmp_path / "benchmarks/results/moe-h100.json"
    for path in (code, result):
        path.parent.mkdir(parents=True)
        path.write_text("old")
    for words in ("init", "add .", "-c user.name=a -c user.email=a@b -c commit.gpgsign=false commit -m first"):
        subprocess.run(["git", "-C", tmp_path, *words.split()], check=True, capture_output=True)
    result.write_text("new")
    commit = machine._commit()
    code.write_text("new")
    assert (len(commit), machine._commit()) == (12, f"{commit}-dirty")
