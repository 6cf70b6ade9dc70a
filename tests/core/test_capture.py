"""A first call inside a CUDA graph's capture."""

import subprocess
import sys
from types import SimpleNamespace

import first_capture
import pytest
import torch
from moe_cases import make_case

from sparsemesh import MoE, fused_moe
from sparsemesh.core import backends, graphs
from sparsemesh.moe import layer

GLOBAL, RELAXED = 0, 2
GPU = torch.device("cuda", 0)


@pytest.fixture
def thread(monkeypatch):
    """A thread whose stream captures, and a driver that holds its mode."""
    state = SimpleNamespace(mode=GLOBAL)

    def exchange(given):
        given._obj.value, state.mode = state.mode, given._obj.value
        return 0

    monkeypatch.setattr(graphs, "_driver", lambda: SimpleNamespace(cuThreadExchangeStreamCaptureMode=exchange))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    return state


def test_kernels_are_launched_with_the_ban_lifted_and_it_comes_back(thread):
    with backends.launching(GPU):
        assert thread.mode == RELAXED
    assert thread.mode == GLOBAL


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("Triton Error [CUDA]: operation not permitted when stream is capturing", "once before you capture"),
        ("CUDA error: CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED", "once before you capture"),
        ("this op cannot be captured", "this op cannot be captured"),
    ],
)
def test_if_cuda_still_objects_the_error_gives_the_cure(thread, theirs, ours):
    with pytest.raises(RuntimeError, match=ours), backends.launching(GPU):
        raise RuntimeError(theirs)
    assert thread.mode == GLOBAL


def test_the_layer_prepares_cublas_for_each_of_its_passes(thread, plain_cpu, monkeypatch):
    modes = []
    for module in (graphs, layer):
        monkeypatch.setattr(module, "is_capturing", lambda device: True)
    monkeypatch.setattr(torch.cuda, "current_blas_handle", lambda: modes.append(thread.mode))
    out = MoE(16, 8, 4, 2)(torch.ones(3, 16))
    assert modes == [RELAXED]
    out.sum().backward()
    assert modes == [RELAXED] * 2


@pytest.mark.gpu
def test_each_op_works_from_its_first_call():
    result = subprocess.run([sys.executable, first_capture.__file__], capture_output=True, text=True, timeout=240)
    assert result.stdout.splitlines() == list(first_capture.CASES), result.stderr[-5000:]


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*slow path")
def test_the_plain_path_says_that_it_cannot_be_captured():
    case = make_case(dtype=torch.float64)
    with pytest.raises(RuntimeError, match="a CUDA graph cannot capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        case.call(fused_moe, case.tensors)
