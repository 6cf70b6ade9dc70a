"""Ranks that are forks of the test's own process, and so need not import torch and transformers again."""

import gc
import multiprocessing
import os

import pytest
import torch
from quick_python import with_room
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

needs_fork = pytest.mark.skipif(torch.cuda.is_available(), reason="a process that has used a GPU cannot fork")


def torchrun(ranks, function, *arguments):
    """The agent that the command `torchrun --standalone` starts. Returns what each rank's call returned."""
    config = LaunchConfig(
        min_nodes=1, max_nodes=1, nproc_per_node=ranks, rdzv_backend="c10d", rdzv_endpoint="localhost:0",
        local_addr="127.0.0.1", run_id="test", max_restarts=0, monitor_interval=0.05, start_method="fork",
    )  # fmt: skip
    return elastic_launch(config, _rank)(multiprocessing.get_context("fork").Barrier(ranks), function, *arguments)


def _rank(all_are_forked, function, *arguments):
    # The agent's store holds glibc's resolver lock as it accepts a rank. One forked just then would inherit it, locked.
    all_are_forked.wait(timeout=60)
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    gc.freeze()  # To walk what the rank has inherited would copy every page of it.
    return with_room(function)(*arguments)


def fork_children(monkeypatch):
    """Make `sparsemesh.core.children` fork, and not ask its server to."""
    fork, get_context = multiprocessing.get_context("fork"), multiprocessing.get_context

    class Process(fork.Process):
        def run(self):
            torch.set_num_threads(1)
            super().run()

    class Context(type(fork)):
        def set_forkserver_preload(self, names):
            pass

    Context.Process = Process
    monkeypatch.setattr(
        multiprocessing, "get_context", lambda name=None: Context() if name == "forkserver" else get_context(name)
    )
