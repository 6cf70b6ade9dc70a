"""With a GPU the kernels run on it. Without one they run in Triton's interpreter, on the same tests."""

import gc
import os
from multiprocessing import forkserver

if "PYTEST_XDIST_WORKER" in os.environ:
    # Every core has a worker. Idle threads of torch and NumPy, here and in children, would spin on the others' cores.
    os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import quick_python
import quick_workers
import torch
from hypothesis import settings

from sparsemesh.core import children
from sparsemesh.core.notices import warn_once
from sparsemesh.core.replay.calls import forget_tapes
from sparsemesh.core.replay.tape import Tape
from sparsemesh.tuning.lookup import forget

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it defines kernels, so this comes first.
    os.environ["TRITON_DISABLE_LINE_INFO"] = "1"  # Nothing is profiled, and compiling takes a sixth less time.
    import quick_interpreter  # noqa: F401
    import quick_torch  # noqa: F401

    import sparsemesh.moe.backends.triton.steps
    import sparsemesh.moe.parallel.collectives.backends.triton
    import sparsemesh.ring.backends.triton.merging
    import sparsemesh.selection.backends.triton.passes
    import sparsemesh.sparse.dispatch
    import sparsemesh.sparse.loss.backends.triton.steps  # noqa: F401

    quick_python.settle()
    children._live = quick_workers.live
    pytest.Function.runtest = quick_python.with_room(pytest.Function.runtest)

# Most workers and ranks come to import these, at a second each time. Neither brings Triton into their server.
_preload = forkserver.set_forkserver_preload
forkserver.set_forkserver_preload = lambda names: _preload([*names, "pytest", "torch.fx.experimental.symbolic_shapes"])

os.environ["HF_HUB_OFFLINE"] = "1"
# Whatever the developer has tuned or forced must not reach the tests.
os.environ["XDG_CONFIG_HOME"] = os.path.join(os.path.dirname(__file__), "no-such-folder")
for variable in [name for name in os.environ if name.startswith("SPARSEMESH_")]:
    del os.environ[variable]
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make millions of objects that live to the end, which the garbage collector need never walk."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """So do the imports inside tests. On a GPU, what a fixture held would never be given back."""
    if not HAS_GPU:
        gc.collect()
        gc.freeze()


@pytest.fixture(autouse=True)
def no_tapes():
    """A replay would pass by whatever this test has replaced, or run what an earlier one had."""
    forget_tapes()


def pytest_collection_modifyitems(items):
    # These take minutes each. Started last, one would keep a single worker busy while the others stand idle.
    items.sort(key=lambda item: item.path.name != "test_compiles.py")
    for item in items:
        if not HAS_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture
def plays(monkeypatch, dirty_memory):
    """A list that grows at each replay of a tape. Without a GPU, the emulator is the driver."""
    if not HAS_GPU:
        import driver_on_cpu

        driver_on_cpu.install(monkeypatch)
    found, play = [], Tape.play
    monkeypatch.setattr(Tape, "play", lambda *arguments: found.append(1) or play(*arguments))
    return found


@pytest.fixture
def plain_cpu(monkeypatch):
    """Make CPU tensors take the plain-PyTorch path, as they do for users."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


@pytest.fixture(params=[pytest.param("kernels", marks=pytest.mark.newest_only), "plain"])
def device(request):
    """The device on which each of the two paths runs."""
    if request.param == "plain":
        request.getfixturevalue("plain_cpu")
    return "cuda" if HAS_GPU and request.param == "kernels" else "cpu"


@pytest.fixture
def tuning_dir(tmp_path, monkeypatch):
    """An empty folder for the user's own tables."""
    monkeypatch.setenv("SPARSEMESH_TUNING_DIR", str(tmp_path))
    warn_once.cache_clear()
    yield tmp_path
    forget()


@pytest.fixture
def dirty_memory():
    """Fill every fresh buffer with NaN, or the largest integer, so that reading or keeping an unwritten value shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
