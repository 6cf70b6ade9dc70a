"""The same tests reach every path of the selector through its public functions."""

import json
from functools import partial
from itertools import count

import cuda_on_cpu
import pytest
import torch

from sparsemesh.hopper import launch
from sparsemesh.selection import dispatch
from sparsemesh.selection.backends.hopper import passes
from sparsemesh.selection.menu import SELECT

HAS_GPU = torch.cuda.is_available()
# Small tiles, so that short rows take several.
CONFIGS = {
    "one-block": {"warps": 4, "keys": 2},
    "spread": {"blocks": 4, "warps": 4, "keys": 1},
    "levels": {"warps": 4, "keys": 4, "levels": True},
    "cluster": {"blocks": 4, "warps": 4, "keys": 2, "hopper": True},
}


@pytest.fixture
def force(monkeypatch):
    def force(config):
        monkeypatch.setenv(SELECT.variable, config if isinstance(config, str) else json.dumps(config))

    return force


@pytest.fixture
def emulated(monkeypatch):
    """Run cluster configs on CPU tensors, each launch with its threads in a new order."""
    if reason := cuda_on_cpu.why_missing():
        pytest.skip(reason)
    seeds = count()
    monkeypatch.setattr("sparsemesh.core.backends.path_on", lambda device: cuda_on_cpu.PATH)
    monkeypatch.setattr(dispatch, "hopper_runs", lambda op, gpu: True)
    monkeypatch.setattr(launch, "run", lambda *arguments: cuda_on_cpu.run(next(seeds), *arguments))
    return "cpu"


@pytest.fixture
def hopper(request):
    """The device on which the Hopper kernel runs."""
    if HAS_GPU and torch.cuda.get_device_capability() == (9, 0):
        return "cuda"
    return request.getfixturevalue("emulated")


@pytest.fixture(params=["plain", *CONFIGS])
def device(request, force, dirty_memory):
    if request.param == "plain":
        request.getfixturevalue("plain_cpu")
        return "cpu"
    force(CONFIGS[request.param])
    return request.getfixturevalue("hopper") if request.param == "cluster" else "cuda" if HAS_GPU else "cpu"


@pytest.fixture
def edit_kernel(tmp_path, monkeypatch):
    """Call it once, with pairs of old and new text. The Hopper kernel is then built from an edited copy."""
    yield partial(cuda_on_cpu.edit, monkeypatch, passes, "KERNEL", tmp_path / "hopper")
    launch._prepared.cache_clear()
