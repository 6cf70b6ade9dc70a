import json

import pytest

from sparsemesh.sparse import operators
from sparsemesh.sparse.backends.triton import backward


@pytest.fixture
def force(monkeypatch):
    def force(op, config):
        monkeypatch.setenv(op.variable, config if isinstance(config, str) else json.dumps(config))

    return force


@pytest.fixture(autouse=True)
def _dirty_memory_with_atomics(dirty_memory, monkeypatch):
    """Fresh buffers hold NaN, but our ops are not told to be deterministic."""
    for module in (backward, operators):
        monkeypatch.setattr(module, "are_deterministic_algorithms_enabled", lambda: False)
