"""Launching the kernel of pipeline.cuh."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from sparsemesh.core.devices import GPU
from sparsemesh.hopper.compiler import Constants, source_of
from sparsemesh.hopper.launch import Launch, TensorMap, View

THREADS = 512
SHARED_BYTES = 227 * 1024


class Product(NamedTuple):
    """One grouped product. Its struct holds the maps, then `Groups` and `independent`, then the words."""

    path: Path
    constants: Constants
    maps: tuple[TensorMap | None, ...]
    words: tuple[int, ...]


def launches(
    products: Sequence[Product], offsets: View, counters: View | None, cluster: int, gpu: GPU,
    *, overlap: bool, wave: tuple[int, int] = (0, 1),
) -> Iterator[Launch]:  # fmt: skip
    """The products in order, over the groups that int32 `offsets` marks off.

    `counters` are int32 zeros, one for each product. Without them the tiles are dealt out in turn, which saves a launch
    but suits only tiles of like size. With `overlap`, all products but the first may run at the same time.
    With `wave` as (w, W), `offsets` marks off W runs of rows in each group, and the products take only the w-th.
    """
    first, waves = offsets.address + 4 * wave[0], wave[1]
    clusters = gpu.sms // cluster
    band = 12 if clusters > 16 else 4  # On a slice of a GPU, the tiles in work would else all lie in one column.
    sizes = {"CLUSTER": cluster, "SHARED_BYTES": SHARED_BYTES, "WAVES": waves, "BAND": band}
    for number, (path, constants, maps, words) in enumerate(products):
        claimed = 0 if counters is None else counters.address + 4 * number
        words = (first, claimed, (offsets.shape[0] - 1) // waves, overlap and number > 1, *words)
        source = source_of(path, constants | sizes | {"ARGUMENT_WORDS": 16 * len(maps) + len(words)})
        yield Launch(source, clusters * cluster, THREADS, SHARED_BYTES, maps, words)
