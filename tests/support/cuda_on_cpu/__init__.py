"""Hopper kernels' own source, compiled by g++ and run on the CPU with the threads in hostile orders."""

import shutil
import struct
from itertools import chain
from pathlib import Path

from cuda_on_cpu.building import entry_of, why_missing
from sparsemesh.core import backends
from sparsemesh.hopper import compiler, launch
from sparsemesh.hopper.descriptors import box_width

__all__ = ["PATH", "KernelError", "edit", "edited_copy", "run", "start", "why_missing"]

PATH = backends.Path(True, "on the CPU")
_MAP_WORDS = 16


class KernelError(Exception):
    """What would be undefined on a GPU."""


def _words_of(tensor_map):
    if tensor_map is None:
        return [0] * _MAP_WORDS
    address, dtype, sizes, strides, box = tensor_map
    words = (address, dtype.itemsize, *sizes, *strides, box_width(dtype), *box)
    return *words, *[0] * (_MAP_WORDS - len(words))


def start(step, seed, copy=0):
    """Run one launch to its end. The seed gives the threads' order."""
    words = [*chain(*map(_words_of, step.maps)), *step.words, *[0] * 8]
    argument = struct.pack(f"{len(words)}q", *words)
    if fault := entry_of(step.source, step.threads, copy)(argument, step.blocks, step.shared_bytes, seed):
        raise KernelError(fault.decode())


def run(seed, plan, device, *arguments):
    """With a seed, this stands in for `sparsemesh.hopper.launch.run`."""
    for step in plan(*arguments):
        start(step, seed)


def edited_copy(kernels, folder, *changes):
    """Copy a folder of kernels, and the headers that all share, with pairs of old and new text."""
    shutil.copytree(kernels, folder)
    for old, new in changes:
        own = [file for file in folder.glob("*.cu*") if old in file.read_text()]
        (file,) = own or [file for file in Path(compiler.__file__).parent.glob("*.cuh") if old in file.read_text()]
        assert file.read_text().count(old) == 1
        (folder / file.name).write_text(file.read_text().replace(old, new))
    launch._prepared.cache_clear()
    return folder


def edit(monkeypatch, plans, name, folder, *changes):
    """Build the kernel whose path is `plans.name` from an edited copy in `folder`."""
    kernel = getattr(plans, name)
    monkeypatch.setattr(plans, name, edited_copy(kernel.parent, folder, *changes) / kernel.name)
