"""The Hopper selector's own source, compiled by g++ and run on the CPU with its threads in hostile orders."""

import ctypes
import platform
import shutil
import struct
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from sparsemesh import paths
from sparsemesh.hopper.compiler import _declare

PATH = paths.Path(True, "on the CPU")
_ENTRY = """
extern "C" const char* run(const Selection* job, u32 blocks, u32 shared_bytes, u32 seed) {
  return run_grid<select_rows>(job, blocks, shared_bytes, seed);
}
"""


class KernelError(Exception):
    """What would be undefined on a GPU."""


def why_missing():
    return None if shutil.which("g++") and platform.machine() == "x86_64" else "needs g++ on x86-64"


@cache
def _build(source):
    text = "".join(_declare(*constant) for constant in source.constants) + f'#include "{source.path}"\n{_ENTRY}'
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        # Lazy binding would take more stack than a fiber has.
        options = ["-std=c++20", "-O1", "-shared", "-fPIC", "-fno-gnu-unique", "-Wl,-z,now,-Bsymbolic"]
        command = ["g++", *options, "-I", Path(__file__).parent, "-x", "c++", "-", "-o", library]
        built = subprocess.run(command, input=text, capture_output=True, text=True)
        assert built.returncode == 0, built.stderr
        entry = ctypes.CDLL(str(library)).run
    entry.restype = ctypes.c_char_p
    return entry


def run(seed, plan, device, *arguments):
    """With a seed for the threads' order, this stands in for `sparsemesh.hopper.launch.run`."""
    for launch in plan(*arguments):
        argument = struct.pack(f"{len(launch.words)}q", *launch.words)
        if fault := _build(launch.source)(argument, launch.blocks, launch.shared_bytes, seed):
            raise KernelError(fault.decode())
