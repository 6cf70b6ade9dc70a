"""Hopper kernels' own source, compiled by g++ and run on the CPU with the threads in hostile orders."""

import atexit
import ctypes
import platform
import re
import shutil
import struct
import subprocess
import tempfile
from functools import cache
from itertools import chain
from pathlib import Path

from sparsemesh import paths
from sparsemesh.hopper import compiler, launch
from sparsemesh.hopper.compiler import _declare

PATH = paths.Path(True, "on the CPU")
_OPTIONS = ("-std=c++20", "-O1", "-fno-strict-aliasing", "-fPIC", "-fno-gnu-unique")
_ENTRY = """
extern "C" const char* run(const char* job, u32 blocks, u32 shared_bytes, u32 seed) {
  return run_grid<KERNEL_NAME>(KERNEL_NAME, job, blocks, shared_bytes, seed);
}
"""


class KernelError(Exception):
    """What would be undefined on a GPU."""


def why_missing():
    return None if shutil.which("g++") and platform.machine() == "x86_64" else "needs g++ on x86-64"


@cache
def _standard_headers():
    """A precompiled header of all that the stand-ins take from the standard library."""
    folder = tempfile.TemporaryDirectory()
    header = Path(folder.name, "standard.h")
    stand_ins = "".join(path.read_text() for path in sorted(Path(__file__).parent.glob("*.*h")))
    header.write_text("".join(re.findall(r"#include <.*>\n", stand_ins)))
    subprocess.run(["g++", *_OPTIONS, "-x", "c++-header", header], check=True)
    atexit.register(folder.cleanup)
    return header


@cache
def _build(source):
    constants = {"CLUSTER": 1, "KERNEL_NAME": source.path.stem} | dict(source.constants)
    text = "".join(_declare(*constant) for constant in constants.items()) + f'#include "{source.path}"\n{_ENTRY}'
    with tempfile.TemporaryDirectory() as folder:
        # The headers beside this file replace those that hold PTX.
        for header in (*Path(compiler.__file__).parent.glob("*.cuh"), *Path(__file__).parent.glob("*.*h")):
            shutil.copy(header, folder)
        library = Path(folder, "kernel.so")
        # Lazy binding would take more stack than a fiber has.
        options = [*_OPTIONS, "-include", _standard_headers(), "-shared", "-Wl,-z,now,-Bsymbolic"]
        command = ["g++", *options, "-I", folder, "-x", "c++", "-", "-o", library]
        built = subprocess.run(command, input=text, capture_output=True, text=True)
        assert built.returncode == 0, built.stderr
        entry = ctypes.CDLL(str(library)).run
    entry.restype = ctypes.c_char_p
    return entry


def run(seed, plan, device, *arguments):
    """With a seed for the threads' order, this stands in for `sparsemesh.hopper.launch.run`."""
    for step in plan(*arguments):
        maps = ((each.address, *each.sizes, *each.strides, *each.box, *[0] * 8) for each in step.maps)
        words = [*chain(*maps), *step.words, *[0] * 8]
        argument = struct.pack(f"{len(words)}q", *words)
        if fault := _build(step.source)(argument, step.blocks, step.shared_bytes, seed):
            raise KernelError(fault.decode())


def edit(monkeypatch, plans, name, folder, *changes):
    """Build the kernel whose path is `plans.name` from a copy in `folder`, with pairs of old and new text."""
    kernel = getattr(plans, name)
    shutil.copytree(kernel.parent, folder)
    for old, new in changes:
        (file,) = [file for file in folder.glob("*.cu*") if old in file.read_text()]
        assert file.read_text().count(old) == 1
        file.write_text(file.read_text().replace(old, new))
    monkeypatch.setattr(plans, name, folder / kernel.name)
    launch._prepared.cache_clear()
