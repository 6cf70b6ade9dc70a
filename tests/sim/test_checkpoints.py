"""A run without values must not cost the user a real checkpoint."""

import os
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from transformers import AutoModelForCausalLM

from sparsemesh import sim, simulate
from sparsemesh.trial.models import TINY, config_of


def _run(program, **options):
    return simulate(program, "h100-8", ranks=1, **options)


def _contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


SAVES = {
    "a state dict": lambda model, path: torch.save(model.state_dict(), path),
    "a module": lambda model, path: torch.save(model, path),
    "an object": lambda model, path: torch.save(SimpleNamespace(weights=model.state_dict()), path),
    "shards": lambda model, path: dcp.save(model.state_dict(), checkpoint_id=path),
}


@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
def test_weights_are_not_written(tmp_path, save):
    _run(lambda: save(nn.Linear(4, 4), tmp_path / "old"))
    assert (written := _contents(tmp_path))
    for name in "old", "new":
        (note,) = _run(lambda name=name: save(nn.Linear(4, 4), tmp_path / name), values=False).notes
        assert "was not written" in note
    assert _contents(tmp_path) == written


def test_bookkeeping_is_written_but_replaces_nothing(tmp_path):
    for step in 1, 2:
        _run(lambda step=step: torch.save({"step": torch.tensor(step)}, tmp_path / "step.pt"), values=False)
    assert torch.load(tmp_path / "step.pt") == {"step": 1}


DROPS = {
    "remove": lambda new, old: os.remove(old),
    "unlink": lambda new, old: old.unlink(),
    "rmtree": lambda new, old: shutil.rmtree(old.parent),
    "replace": lambda new, old: os.replace(new, old),
    "rename": lambda new, old: old.rename(new),
    "move": lambda new, old: shutil.move(new, old),
}


@pytest.mark.parametrize("drop", DROPS.values(), ids=DROPS)
def test_the_last_checkpoint_is_not_dropped_for_one_that_was_not_written(tmp_path, drop):
    def program():
        torch.save(nn.Linear(4, 4).state_dict(), tmp_path / "new")
        drop(tmp_path / "new", tmp_path / "old")

    (tmp_path / "old").write_bytes(b"weights")
    assert "nothing was removed or renamed" in _run(program, values=False).notes[-1]
    assert _contents(tmp_path) == {tmp_path / "old": b"weights"}
    _run(program)
    assert _contents(tmp_path).get(tmp_path / "old") != b"weights"


def test_other_files_come_and_go(tmp_path):
    def program():
        (tmp_path / "lock").touch()
        (tmp_path / "lock").unlink()
        torch.save(nn.Linear(4, 4), tmp_path / "model.pt")
        with tempfile.TemporaryDirectory(dir=tmp_path) as folder:
            Path(folder, "scratch").touch()

    _run(program, values=False)
    assert list(tmp_path.iterdir()) == []


def test_what_cannot_be_skipped_says_why(tmp_path):
    def to_a_file():
        with open(tmp_path / "model.pt", "wb") as file:
            torch.save(nn.Linear(4, 4), file)

    def and_load():
        torch.save(nn.Linear(4, 4), tmp_path / "new.pt")
        torch.load(tmp_path / "new.pt")

    programs = {
        "Give it a path": to_a_file,
        "was not written": and_load,
        "shapes alone": lambda: AutoModelForCausalLM.from_config(config_of(TINY)).save_pretrained(tmp_path),
    }
    for message, program in programs.items():
        with pytest.raises(sim.SimulationError, match=message):
            _run(program, values=False)
