"""ROCm builds of torch call AMD's GPUs "cuda" too, and describe them with fewer properties."""

from types import SimpleNamespace

import pytest
import torch

from sparsemesh.core import backends
from sparsemesh.core.devices import gpu_of
from sparsemesh.moe.parallel.symmetric.memory import why_unfit

GPU = torch.device("cuda", 0)


@pytest.fixture
def mi250(plain_cpu, monkeypatch):
    found = SimpleNamespace(name="AMD Instinct MI250X", major=9, minor=0, multi_processor_count=110)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: found)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(backends, "_path_on", backends._path_on.__wrapped__)
    gpu_of.cache_clear()
    yield
    gpu_of.cache_clear()


def test_an_amd_gpu_is_described_and_gets_plain_pytorch(mi250):
    assert gpu_of(GPU).sms == 110
    assert not backends.path_on(GPU).kernels
    assert not backends.hopper_runs("fused_moe", gpu_of(GPU))
    assert "AMD Instinct MI250X runs plain PyTorch" in why_unfit(GPU)
