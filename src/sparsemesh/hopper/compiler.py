"""CUDA C++ to a binary for sm_90a, through the NVRTC that comes with torch. It needs no GPU, and is cached on disk."""

import hashlib
import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from sparsemesh.core.atomic import write_file
from sparsemesh.hopper import wgmma

CACHE_VARIABLE = "SPARSEMESH_CACHE_DIR"
_OPTIONS = ("--gpu-architecture=sm_90a", "--std=c++20", "--device-as-default-execution-space", "--ptxas-options=-v")
_TYPES = {torch.bfloat16: "Bfloat16", torch.float16: "Float16", torch.float32: "float"}
_TYPES |= {torch.float8_e4m3fn: "E4m3", torch.float8_e5m2: "E5m2", torch.int32: "int", torch.int64: "i64"}


Constant = bool | int | float | str | torch.dtype
"""A string names a function, and a dtype a type."""
Constants = dict[str, Constant]


class Source(NamedTuple):
    """A file whose kernel has the file's name, and the constants that are declared ahead of it."""

    path: Path
    constants: tuple[tuple[str, Constant], ...]


def source_of(path: Path, constants: Constants) -> Source:
    """Freeze the constants."""
    return Source(path, tuple(constants.items()))


class Compiled(NamedTuple):
    """A binary, and what ptxas said about it."""

    key: str
    cubin: bytes
    log: str

    @property
    def spilled(self) -> int:
        """Bytes of stack a thread."""
        return max(map(int, re.findall(r"(\d+) bytes stack frame", self.log)))

    @property
    def serialized(self) -> bool:
        """Whether ptxas made each wgmma wait for the one before."""
        return "wgmma.mma_async instructions are serialized" in self.log


def cache_folder() -> Path:
    """Where binaries are kept."""
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "sparsemesh")


def _declare(name: str, value: Constant) -> str:
    if isinstance(value, torch.dtype):
        if value not in _TYPES:
            raise TypeError(f"the Hopper kernels have no C++ type for {name} = {value}")
        value = _TYPES[value]
    if isinstance(value, str):
        return f"#define {name} {value}\n"
    return f"[[maybe_unused]] constexpr {type(value).__name__} {name} = {str(value).lower()};\n"


def _run_nvrtc(name: str, text: str, headers: dict[str, str]) -> tuple[bytes, str]:
    from cuda.bindings import nvrtc

    contents, names = ([each.encode() for each in part] for part in (headers.values(), headers))
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), name.encode(), len(headers), contents, names)
    # From 12.9 on NVRTC has a cache of its own, whose hits come without ptxas's report.
    options = [*_OPTIONS, "--no-cache"] if nvrtc.nvrtcVersion()[1:] >= (12, 9) else _OPTIONS
    try:
        (failure,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1] + 1)
        nvrtc.nvrtcGetProgramLog(program, log)
        if failure:
            raise RuntimeError(f"NVRTC could not compile {name}:\n{log.decode()}")
        cubin = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return cubin, log.rstrip(b"\0").decode()


def headers_for(source: Source) -> list[Path]:
    """Those beside this module, and then those beside the file, which replace any of the same name."""
    return [*sorted(Path(__file__).parent.glob("*.cuh")), *sorted(source.path.parent.glob("*.cuh"))]


@cache
def compile_source(source: Source) -> Compiled:
    """Compile a file, or find it compiled."""
    from cuda.bindings import nvrtc

    text = "".join(_declare(name, value) for name, value in source.constants)
    text += f"#line 1\n{source.path.read_text(encoding='utf-8')}"
    headers = {file.name: file.read_text(encoding="utf-8") for file in headers_for(source)}
    headers["wgmma.cuh"] = wgmma.header()
    key = hashlib.sha256(repr((text, headers, _OPTIONS, nvrtc.nvrtcVersion()[1:])).encode()).hexdigest()[:32]

    file = cache_folder() / f"{source.path.stem}-{key}"
    with suppress(OSError, ValueError):
        digest, log, cubin = file.read_bytes().split(b"\0", 2)
        if digest.decode() == hashlib.sha256(cubin).hexdigest():
            return Compiled(key, cubin, log.decode())
    compiled = Compiled(key, *_run_nvrtc(source.path.name, text, headers))
    # Without a place to write, each process compiles anew.
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        digest = hashlib.sha256(compiled.cubin).hexdigest().encode()
        write_file(file, b"\0".join([digest, compiled.log.encode(), compiled.cubin]))
    return compiled
