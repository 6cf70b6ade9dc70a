"""NVIDIA's driver, played by the CPU emulator, so that calls on CPU tensors are recorded and replayed."""

import ctypes
import struct

import cuda_on_cpu
import pytest
import torch
from cuda_on_cpu.building import entry_of

from sparsemesh.core.replay import calls
from sparsemesh.hopper import driver, launch
from sparsemesh.moe import dispatch


def install(monkeypatch):
    if reason := cuda_on_cpu.why_missing():
        pytest.skip(reason)

    def start(sizes, source, pointer, extra):
        blocks, threads, shared_bytes, *_ = sizes
        argument = ctypes.string_at(ctypes.c_void_p.from_address(pointer).value, lengths[source])
        assert not (fault := entry_of(source, threads, 0)(argument + bytes(64), blocks, shared_bytes, 0)), fault
        return (0,)

    def load(launches, device):
        lengths.update({each.source: 128 * len(each.maps) + 8 * len(each.words) for each in launches})
        driver._loaded.update({(each.source, device): each.source for each in launches})

    def replace_address(tensor_map, address):
        assert tensor_map.getPtr() % 64 == address % 16 == 0
        ctypes.c_int64.from_address(tensor_map.getPtr()).value = address
        return (0,)

    lengths = {}
    monkeypatch.setattr(driver, "_loaded", {})
    monkeypatch.setattr(driver, "_load", load)
    monkeypatch.setattr(driver, "_enter", lambda device: None)
    monkeypatch.setattr(driver, "_configure", lambda *sizes: sizes)
    monkeypatch.setattr(driver, "_encode", lambda each: struct.pack("16q", *cuda_on_cpu._words_of(each)))
    monkeypatch.setattr(driver.cuda, "cuLaunchKernelEx", start)
    monkeypatch.setattr(driver.cuda, "cuTensorMapReplaceAddress", replace_address)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, raising=False)
    monkeypatch.setattr(launch, "_prepared", launch.lru_cache(launch._prepared.__wrapped__))
    monkeypatch.setattr(calls, "_is_on_gpu", lambda x: True)
    monkeypatch.setattr("sparsemesh.core.backends.path_on", lambda device: cuda_on_cpu.PATH)
    monkeypatch.setattr(dispatch, "hopper_runs", lambda op, gpu: True)
