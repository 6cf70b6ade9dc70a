"""No write that fails costs the file that it was to replace."""

import os
import resource
import stat
from contextlib import contextmanager

import pytest
import torch
import typer
from typer.testing import CliRunner

from sparsemesh import sim
from sparsemesh.cli import app
from sparsemesh.core.atomic import replacing, write_file
from sparsemesh.tools.bench.command import save
from sparsemesh.trial.plot import plot_losses


@contextmanager
def full_disk():
    """Python ignores SIGXFSZ, so a write past the limit raises."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def _result():
    return sim.simulate(lambda: torch.ones(4) + 1, "h100-8", ranks=1)


WRITERS = {
    "trace.json": lambda path: sim.write_trace(_result(), path),
    "mesh.svg": lambda path: sim.plot(_result(), path),
    "losses.png": lambda path: plot_losses({"stock": [2, 1], "ours": [2, 1]}, "", path),
    "bench.json": lambda path: save({"rows": [1, 2, 3]}, path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_full_disk_leaves_the_old_file(name, tmp_path):
    WRITERS[name](path := tmp_path / name)
    old = path.read_bytes()
    with pytest.raises((OSError, typer.Exit)), full_disk():
        WRITERS[name](path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (old, [path])


def test_fit_says_that_the_disk_is_full(tmp_path, monkeypatch):
    monkeypatch.setattr("sparsemesh.sim.fit.fitting._STARTS", 1)
    monkeypatch.chdir(tmp_path)
    rows = "".join(f"broadcast,{4**n},{20 + 4**n / 2e5},2\n" for n in range(5, 15))
    (tmp_path / "times.csv").write_text("op,size_bytes,time_us,ranks\n" + rows)
    CliRunner().invoke(app, command := ["simulate", "fit", "times.csv", "--overwrite"])
    old = (tmp_path / "cluster.yaml").read_text()
    with full_disk():
        result = CliRunner().invoke(app, command)
    assert (result.exit_code, (tmp_path / "cluster.yaml").read_text()) == (1, old)
    assert "cannot write cluster.yaml (File too large), so it is as it was" in result.stderr


def test_a_link_and_its_permissions_stay(tmp_path):
    (real := tmp_path / "real").touch(0o640)
    (link := tmp_path / "link").symlink_to(real)
    with replacing(link) as file:
        file.write(b"new")
        file.flush()
        assert real.read_bytes() == b""
    assert (link.is_symlink(), real.read_bytes(), stat.S_IMODE(real.stat().st_mode)) == (True, b"new", 0o640)


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_file(pipe, "through")
        assert (reader.read(), pipe.is_fifo()) == (b"through", True)


def test_an_error_names_the_file_and_not_its_draft(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"nowhere/ours\.yaml"):
        write_file(tmp_path / "nowhere" / "ours.yaml", "")
