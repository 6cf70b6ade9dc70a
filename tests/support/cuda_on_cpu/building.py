"""From a kernel's source to a function of this machine. The libraries are kept beside the real binaries."""

import ctypes
import hashlib
import platform
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from filelock import FileLock

from sparsemesh.hopper import compiler

_STAND_INS = sorted(Path(__file__).parent.glob("*.*h"))
_CACHE = compiler.cache_folder() / "on-cpu"
# A kernel takes longer to build than to run, so the long loops are in the runtime, which alone is optimised.
_OPTIONS = ("-std=c++20", "-O0", "-fno-strict-aliasing", "-fPIC", "-fno-gnu-unique", "-fno-exceptions", "-pipe")
_LINKER = ("-fuse-ld=gold",) if shutil.which("ld.gold") else ()
_ENTRY = """
extern "C" const char* start_grid(const char* job, u32 blocks, u32 shared_bytes, u32 seed) {
  return run_grid<KERNEL_NAME>(KERNEL_NAME, job, blocks, CLUSTER, 32 * WARPS, shared_bytes, seed);
}
"""


def why_missing():
    return None if shutil.which("g++") and platform.machine() == "x86_64" else "needs g++ on x86-64"


@cache
def _version():
    return subprocess.check_output(["g++", "--version"])


def _compiled(text, headers, suffix, *options):
    """It is built once, however many processes ask."""
    key = hashlib.sha256(repr((text, headers, _OPTIONS, options, _version())).encode()).hexdigest()[:32]
    made = _CACHE / f"{key}{suffix}"
    _CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{made}.lock"), tempfile.TemporaryDirectory(dir=_CACHE) as folder:
        if not made.exists():
            for name, contents in {**headers, "main": text}.items():
                Path(folder, name).write_text(contents)
            command = ["g++", *_OPTIONS, *options, "main", "-o", "made"]
            built = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            assert built.returncode == 0, built.stderr
            Path(folder, "made").replace(made)
    return made


@cache
def _standard_headers():
    """All that the stand-ins take from the standard library, precompiled."""
    includes = re.findall(r"#include <.*>\n", "".join(path.read_text() for path in _STAND_INS))
    return _compiled("".join(includes), {}, ".h.gch", "-x", "c++-header").with_suffix("")


@cache
def _runtime():
    text = "".join(path.read_text() for path in sorted(Path(__file__).parent.glob("*.cpp")))
    headers = {each.name: each.read_text() for each in _STAND_INS}
    return _compiled(text, headers, ".o", "-O3", "-fvisibility=hidden", "-c", "-x", "c++")


@cache
def entry_of(source, threads, copy=0):
    """The emulator's state is global to a library, so ranks that run at once each need their own `copy`."""
    constants = {"CLUSTER": 1, "WARPS": threads // 32, "KERNEL_NAME": source.path.stem} | dict(source.constants)
    text = "".join(compiler._declare(*each) for each in constants.items()) + source.path.read_text() + _ENTRY
    # The stand-ins come last, and replace the headers that hold PTX.
    files = [*compiler.headers_for(source), *_STAND_INS]
    # Lazy binding would take more stack than a fiber has.
    options = ("-include", _standard_headers(), "-shared", *_LINKER, "-Wl,-z,now,-Bsymbolic", _runtime(), "-x", "c++")
    library = _compiled(text, {file.name: file.read_text() for file in files}, ".so", *options)
    with tempfile.TemporaryDirectory() as folder:
        entry = ctypes.CDLL(shutil.copy(library, folder)).start_grid
    entry.restype = ctypes.c_char_p
    return entry
