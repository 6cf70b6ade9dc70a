"""A run without values must not cost the user a real checkpoint."""

import atexit
import gc
import io
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import filelock
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import tokenizers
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
    def program(step):
        torch.save({"step": torch.tensor(step)}, tmp_path / "step.pt")
        return torch.load(tmp_path / "step.pt")

    assert [_run(partial(program, step), values=False).returns for step in (1, 2)] == [[{"step": 1}], [{"step": 2}]]
    assert torch.load(tmp_path / "step.pt") == {"step": 1}


def _replaced(old):
    (draft := old.with_name("draft")).write_text("new")
    draft.replace(old)


def _copied_over(old, copy):
    (draft := old.with_name("draft")).write_text("new")
    copy(draft, old)
    draft.unlink()


def _created_again(old):
    old.unlink()
    with open(old, "x") as file:
        file.write("new")
    with pytest.raises(FileExistsError):
        open(old, "x").close()


def _started_afresh(old):
    shutil.rmtree(old.parent)
    os.makedirs(old.parent)
    old.write_text("new")


def _through_a_link(old):
    (link := old.parents[1] / "link").symlink_to(old)
    link.write_text("new")
    link.unlink()


def _appended(old):
    with open(old, "a") as file:
        file.write(" and new")


def _by_descriptor(old):
    os.unlink(old.name, dir_fd=(folder := os.open(old.parent, os.O_RDONLY)))
    os.close(os.open(old.name, os.O_WRONLY | os.O_TRUNC, dir_fd=folder))
    os.close(folder)


def _on_a_thread(change):
    with ThreadPoolExecutor() as threads:
        threads.submit(change).result()


def _snapshot(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns, path.stat().st_mode) for path in _contents(folder)}


@pytest.fixture
def old(tmp_path):
    (path := tmp_path / "run" / "old").parent.mkdir()
    path.write_text("weights")
    before = _snapshot(tmp_path)
    yield path
    assert _snapshot(tmp_path) == before


PRETENDED = {
    "write": (lambda old: old.write_text("new"), "new"),
    "append": (_appended, "weights and new"),
    "replace": (_replaced, "new"),
    "copy": (lambda old: shutil.copyfile(os.devnull, old), ""),
    "copy with the mode": (lambda old: _copied_over(old, shutil.copy), "new"),
    "copy with the times": (lambda old: _copied_over(old, shutil.copy2), "new"),
    "remove and create": (_created_again, "new"),
    "start afresh": (_started_afresh, "new"),
    "through a link": (_through_a_link, "new"),
    "remove": (lambda old: os.remove(old), "weights"),
    "by a folder's descriptor": (_by_descriptor, ""),
    "rename": (lambda old: old.parent.rename(old.parent.with_name("backup")), "weights"),
    "touch": (Path.touch, "weights"),
}


@pytest.mark.parametrize(("change", "seen"), PRETENDED.values(), ids=PRETENDED)
def test_the_program_goes_on_and_the_old_file_stays(old, change, seen):
    result = _run(lambda: (change(old), old.read_text())[1], values=False)
    assert (result.returns, "stay as they were" in result.notes[0]) == ([seen], True)


REFUSED = {
    "truncate": lambda old: os.truncate(old, 0),
    "chmod": lambda old: old.chmod(0o600),
    "a hard link": lambda old: os.link(old, old.with_name("twin")),
    "FileIO": lambda old: io.FileIO(old, "w"),
    "a thread": lambda old: _on_a_thread(old.unlink),
    "torch.save on a thread": lambda old: _on_a_thread(lambda: torch.save({}, old)),
    "torch.save by another name": lambda old: torch.serialization.save({}, old),
    "TorchScript": lambda old: torch.jit.save(torch.jit.script(nn.Identity()), old),
    "safetensors": lambda old: safetensors.torch.save_file({"step": torch.tensor([1])}, old),
    "safetensors from NumPy": lambda old: safetensors.numpy.save_file({"x": np.ones(2)}, old),
    "a tokenizer": lambda old: tokenizers.Tokenizer(tokenizers.models.BPE()).save(str(old)),
    "SQLite": sqlite3.connect,
    "a link in its place": lambda old: (old.unlink(), old.symlink_to("elsewhere")),
    "a shell": lambda old: os.system(f"rm {old.parent}/o*"),
    "a process": lambda old: subprocess.run(["rm", "-r", "run"], cwd=old.parents[1]),
}


@pytest.mark.parametrize("change", REFUSED.values(), ids=REFUSED)
def test_any_other_change_is_an_error_with_the_line(old, change):
    with pytest.raises(sim.RankError, match=r"changes nothing that was there before it: .*\n +at .*test_checkpoints"):
        _run(lambda: change(old), values=False)


COMMANDS = {
    "an argument": lambda name: subprocess.run(["rm", name]),
    "an option": lambda name: subprocess.run(["dd", f"if={os.devnull}", f"of={name}"]),
    "quotes": lambda name: os.system(f"true; rm '{name}'"),
    "a quoted pattern": lambda name: subprocess.run(f'rm "{name[:-1]}"*', shell=True),
    "a variable": lambda name: subprocess.run('rm "$OLD"', shell=True, env=os.environ | {"OLD": name}),
    "after a reader": lambda name: os.system(f"wc -c {os.devnull} > '{name}'"),
}


@pytest.mark.parametrize("name", ["epoch=3-step=100.ckpt", "my run", "best (1).pt"])
@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_a_command_may_not_name_an_old_file_however_it_is_spelled(tmp_path, monkeypatch, command, name):
    monkeypatch.chdir(tmp_path)
    Path(name).write_text("weights")
    with pytest.raises(sim.RankError, match="leave the command out"):
        _run(lambda: command(name), values=False)
    assert Path(name).read_text() == "weights"


def test_a_command_that_only_reads_may(old):
    def program():
        subprocess.run(["git", "-C", old.parent, "rev-parse", "HEAD"], capture_output=True)
        sizes = subprocess.check_output(["wc", "-c", old]), subprocess.check_output(f"wc -c {old}", shell=True)
        return [int(size.split()[0]) for size in sizes]

    assert _run(program, values=False).returns == [[7, 7]]


def test_pruning_until_none_is_left_ends(old):
    def program():
        for _ in range(5000):
            if not (names := os.listdir(old.parent)):
                return
            os.remove(old.parent / names[0])

    with pytest.raises(sim.SimulationError, match=r"keeps removing .*old.*\n +at .*test_checkpoints"):
        _run(program, values=False)


def test_a_finalizer_is_guarded_after_the_run_and_clears_up_what_is_new(old):
    def program():
        weakref.finalize(owner := nn.Identity(), shutil.rmtree, old.parent, True)
        return owner, (folder := tempfile.TemporaryDirectory(dir=old.parent)), folder.name

    name = _run(program, values=False).returns[0][2]
    gc.collect()
    assert (old.exists(), os.path.exists(name)) == (True, False)


def test_a_thread_is_guarded_after_the_run(old):
    def later():
        is_over.wait()
        with suppress(PermissionError):
            old.unlink()

    is_over, thread = threading.Event(), threading.Thread(target=later)
    _run(thread.start, values=False)
    is_over.set()
    thread.join()
    assert old.exists()


def test_an_exit_handler_is_guarded_after_the_run(old, monkeypatch):
    monkeypatch.setattr(atexit, "register", (handlers := []).append)
    _run(lambda: atexit.register(old.unlink), values=False)
    handlers[-1]()
    assert old.exists()


def test_a_scripts_objects_are_guarded_until_the_process_ends(old, tmp_path_factory):
    (script := tmp_path_factory.mktemp("script") / "train.py").write_text("""
import os, shutil, weakref

class Run:
    def __del__(self, remove=os.remove):
        remove("run/old")

run = Run()
weakref.finalize(run, shutil.rmtree, "run", True)
os.kept = run
""")
    words = ["-m", "sparsemesh", "simulate", script, "--topology", "h100-8", "--ranks", "2", "--shapes-only"]
    subprocess.run([sys.executable, *words], cwd=old.parents[1], check=True, capture_output=True)
    assert old.exists()


def test_ranks_take_turns_at_an_old_lock(old):
    def program():
        with filelock.FileLock(old):
            time.sleep(1)
            return time.perf_counter()

    assert simulate(program, "h100-8", ranks=2, values=False).returns == pytest.approx([1, 2], abs=0.1)


def test_save_pretrained_leaves_an_earlier_model(tmp_path):
    def save(words):
        AutoModelForCausalLM.from_config(config_of(TINY, vocab_size=words)).save_pretrained(tmp_path)

    save(256)
    before = _snapshot(tmp_path)
    with pytest.raises(sim.SimulationError, match="shapes alone"):
        _run(lambda: save(512), values=False)
    assert _snapshot(tmp_path) == before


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
    assert len(_run(program, values=False).notes) == 2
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
            subprocess.run(["rm", Path(folder, "scratch")], check=True)
            safetensors.numpy.save_file({}, Path(folder, "native"))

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
    }
    for message, program in programs.items():
        with pytest.raises(sim.SimulationError, match=message):
            _run(program, values=False)
