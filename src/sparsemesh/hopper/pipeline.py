"""Launching the kernel of pipeline.cuh."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from sparsemesh.core.devices import GPU
from sparsemesh.hopper.compiler import Constants, source_of
from sparsemesh.hopper.descriptors import Launch, TensorMap
from sparsemesh.hopper.launch import View

THREADS = 512
SHARED_BYTES = 227 * 1024
BLOCK_M, MMA_M = 256, 64


class GemmTypes(NamedTuple):
    """Of operand A on the MMA's M side, of B on its N side, and of the result as the epilogue gets it."""

    a: torch.dtype
    b: torch.dtype
    d: torch.dtype


class GroupedGemm(NamedTuple):
    """One launch's work. Its struct holds the maps, then `Groups` and `order`, then the words."""

    path: Path
    types: GemmTypes
    constants: Constants
    maps: tuple[TensorMap | None, ...]
    words: tuple[int, ...]
    multicasts: bool = True
    """Whether its blocks can share an operand in a cluster."""
    block_m: int = BLOCK_M
    """A quantized A may have half of it."""


def launches(
    gemms: Sequence[GroupedGemm], offsets: View, counters: View | None, cluster: int, gpu: GPU,
    *, overlap: bool, chunk: tuple[int, int] = (0, 1),
) -> Iterator[Launch]:  # fmt: skip
    """The GEMMs in order, over the groups that int32 `offsets` marks off.

    `counters` are int32 zeros, one for each GEMM. Without them tiles are assigned round-robin, which saves a launch
    but suits only tiles of like size. With `overlap`, all GEMMs but the first may run at the same time.
    With `chunk` as (c, C), `offsets` marks off C runs of rows in each group, and the GEMMs take only the c-th.
    """
    first, chunks = offsets.address + 4 * chunk[0], chunk[1]
    for number, (path, types, constants, maps, words, multicasts, block_m) in enumerate(gemms):
        blocks = cluster if multicasts else 1
        clusters = gpu.sms // blocks
        band = 12 if clusters > 16 else 4  # On a slice of a GPU, the tiles in flight would else all lie in one column.
        sizes = {"BLOCK_M": block_m, "CLUSTER": blocks, "SHARED_BYTES": SHARED_BYTES, "CHUNKS": chunks, "BAND": band}
        claimed = 0 if counters is None else counters.address + 4 * number
        words = (first, claimed, (offsets.shape[0] - 1) // chunks, min(number, 2) if overlap else 0, *words)
        elements = {"ElementA": types.a, "ElementB": types.b, "ElementD": types.d}
        source = source_of(path, constants | elements | sizes | {"ARGUMENT_WORDS": 16 * len(maps) + len(words)})
        yield Launch(source, clusters * blocks, THREADS, SHARED_BYTES, maps, words)
