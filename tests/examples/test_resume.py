"""The example that resumes on another mesh, on gloo."""

import os
import re
import signal
from contextlib import redirect_stdout

import pytest
import transformers.models.qwen3_moe.modeling_qwen3_moe  # noqa: F401  Once, for all the forks.
from example_runs import load
from forked import needs_fork, torchrun
from torch.distributed.checkpoint import FileSystemWriter
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError


def _rank(log, arguments):
    with log.open("a") as out, redirect_stdout(out):
        load("resume_on_another_mesh")["main"](arguments)


def _run(ranks, folder, log, *options):
    torchrun(ranks, _rank, log, [str(folder), "--steps", "4", "--every", "2", *options])


def _losses(log):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (.*)", log.read_text())}


@needs_fork
@pytest.mark.usefixtures("plain_cpu")
def test_killed_while_it_saves_it_goes_on_along_the_same_curve_on_another_mesh(tmp_path, monkeypatch):
    folder, first, second, finish = tmp_path / "saved", tmp_path / "first", tmp_path / "second", FileSystemWriter.finish

    def finish_or_die(*args, **options):
        if (folder / "step-2").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        finish(*args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(FileSystemWriter, "finish", finish_or_die)
        with pytest.raises(ChildFailedError, match="SIGKILL"):
            _run(4, folder, first, "--ep", "2", "--cp", "2")
    assert sorted(path.name for path in folder.iterdir()) == ["step-2", "unfinished"]
    assert len(list((folder / "unfinished").glob("*.distcp"))) == 4

    _run(2, folder, second)
    # Step 3 shows that the weights came back, and step 4 that the optimizer's state did.
    assert _losses(second) == pytest.approx({step: _losses(first)[step] for step in (3, 4)}, abs=1e-5)
    assert sorted(path.name for path in folder.iterdir()) == ["step-2", "step-4"]
    assert len(list((folder / "step-4").glob("*.distcp"))) == 2
