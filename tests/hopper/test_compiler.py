"""NVRTC and its cache, which need no GPU."""

import sys

import pytest
import torch

from sparsemesh.core.backends import why_missing
from sparsemesh.hopper import compiler
from sparsemesh.hopper.compiler import compile_source, source_of

KERNEL = """#include "numbers.cuh"
extern "C" __global__ void scale(Element* values) {
  float kept[COUNT];
  for (int at = 0; at < COUNT; ++at) kept[at] = FACTOR * values[at];
  values[0] = rounded<Element>(kept[threadIdx.x]);
}
"""


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Compile as a new process would, and count NVRTC's runs."""
    monkeypatch.setenv("SPARSEMESH_CACHE_DIR", str(tmp_path / "cache"))
    real = compiler._run_nvrtc
    monkeypatch.setattr(compiler, "_run_nvrtc", lambda *arguments: build.runs.append(1) or real(*arguments))

    def build(text=KERNEL, **constants):
        (tmp_path / "scale.cu").write_text(text)
        compile_source.cache_clear()
        constants = {"Element": torch.bfloat16, "FACTOR": 1.5, "COUNT": 1} | constants
        return compile_source(source_of(tmp_path / "scale.cu", constants))

    build.runs = []
    return build


def test_a_binary_is_compiled_once_for_each_text_and_constants(build, tmp_path):
    first = build()
    assert first.cubin.startswith(b"\x7fELF")
    assert (build(), len(build.runs)) == (first, 1)
    others = [build(FACTOR=1e-7), build(Element=torch.float16), build(KERNEL.replace("FACTOR *", "FACTOR +"))]
    assert len({binary.cubin for binary in (first, *others)}) == 4
    (tmp_path / "beside.cuh").write_text("// A header that changes may change the kernel.")
    assert build().key != first.key


@pytest.mark.parametrize("keep", [0, 10, -100])
def test_a_damaged_file_in_the_cache_is_replaced(build, tmp_path, keep):
    first = build()
    (file,) = (tmp_path / "cache").iterdir()
    file.write_bytes(file.read_bytes()[:keep])
    assert build().cubin == build().cubin == first.cubin
    assert len(build.runs) == 2


def test_it_compiles_where_no_cache_can_be_written(build, tmp_path):
    (tmp_path / "cache").write_text("a file in the folder's place")
    assert build().cubin == build().cubin
    assert len(build.runs) == 2


def test_spills_are_seen(build):
    assert (build().spilled, build(COUNT=300).spilled) == (0, 1200)


def test_an_error_gives_the_file_and_the_line(build):
    with pytest.raises(RuntimeError, match=r"scale\.cu\(4\).*FACTORY"):
        build(KERNEL.replace("FACTOR", "FACTORY"))


def test_without_nvrtc_the_reason_has_the_cure(monkeypatch):
    assert why_missing() is None
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert "pip install" in why_missing.__wrapped__()
