"""How the kernels of sparse attention divide their work, and the sizes that the choice depends on."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from sparsemesh.tuning.fields import check_fields

MOST_SPLITS = 64
"""Into which forward splits one list."""
LARGE_LSE = {2: 256.0, 4: 16.0}
"""By element size, the log-sum-exp past which backward takes a head's softmax anew.

`exp(logit - lse)` is off by a few of float32's ulps of the logit, which from there on would show in the gradients.
"""
SCRATCH_BYTES = 288 * 2**20
"""What a chunk of queries may take. In attention's backward with 128 heads and k of 2048, that is two queries an SM."""

TILES = (16, 32, 64, 128, 256)
LAUNCH = {"warps": (1, 2, 4, 8, 16), "stages": (1, 2, 3, 4, 5, 6)}


@dataclass(frozen=True)
class PoolConfig:
    """One program of `pool_keys`."""

    pools: int = 16
    warps: int = 4

    def __post_init__(self) -> None:
        check_fields(self, pools=(1, 2, 4, 8, 16, 32, 64), warps=LAUNCH["warps"])


@dataclass(frozen=True)
class ScoreConfig:
    """One block of `index_scores`."""

    queries: int = 16
    """The most that it scores."""
    keys: int = 64
    warps: int = 4
    stages: int = 2
    hopper: bool = False
    """Run the Hopper kernel, which needs only `queries`. Where it cannot run, Triton's does."""

    def __post_init__(self) -> None:
        check_fields(self, queries=(1, 2, 4, 8, 16, 32, 64), keys=TILES, **LAUNCH)


@dataclass(frozen=True)
class AttendConfig:
    """One block of the forward pass of `sparse_attention`."""

    heads: int = 16
    keys: int = 32
    warps: int = 4
    stages: int = 2
    resident: int = 1
    """The blocks that an SM runs at once. Lists are split until there are that many. With 0 none is."""
    hopper: bool = False
    """Run the Hopper kernel, which needs only `resident`. Where it cannot run, Triton's does."""

    def __post_init__(self) -> None:
        check_fields(self, heads=TILES, keys=TILES, resident=(0, 1, 2, 4), **LAUNCH)


@lru_cache(maxsize=1024)
def count_splits(blocks: int, tiles: int, slots: int, most: int, merge: int = 6) -> int:
    """Into how many splits to cut each of `blocks` lists of `tiles`, if the GPU runs `slots` blocks at once.

    A block's start and end take about four tiles' time, and writing and merging a split `merge` more.
    """

    def steps(splits: int) -> int:
        return -(-blocks * splits // slots) * (-(-tiles // splits) + 4 + merge * (splits > 1))

    return min(range(1, min(tiles, most, 8 * slots // blocks) + 1), key=steps, default=1)


def scores_on_hopper(heads: int, dim: int, element_size: int) -> bool:
    """Whether the Hopper kernel of `index_scores` is built for these sizes."""
    return element_size <= 2 and dim in (64, 128) and heads % 8 == 0 and heads <= 256


def attends_on_hopper(dim: int, value_dim: int, element_size: int) -> bool:
    """The same for `sparse_attention`."""
    return element_size == 2 and value_dim == 512 and dim in (512, 576)


def fuses_backward(heads: int) -> bool:
    """Whether Hopper's backward is one kernel, which stores no probabilities: if its tiles of 64 heads are odd."""
    return -(-heads // 64) % 2 == 1


@dataclass(frozen=True)
class GradientConfig:
    """The tiles of the backward pass's three GEMMs. Each has two of the three sides, and sums along the third."""

    heads: int = 64
    keys: int = 64
    columns: int = 64
    depth: int = 32
    """One step of the sum."""
    warps: int = 4
    stages: int = 2
    hopper: bool = False
    """Run the Hopper kernels, which need none of the above. Where they cannot run, Triton's do."""

    def __post_init__(self) -> None:
        check_fields(self, **dict.fromkeys(("heads", "keys", "columns", "depth"), TILES), **LAUNCH)


class PoolShape(NamedTuple):
    """A call of `pool_keys`."""

    pools: int
    """Of all sequences."""
    pool: int
    dim: int

    @property
    def coordinates(self) -> tuple[float, ...]:
        """Its place among the rows of a tuning table."""
        return self

    @property
    def kind(self) -> None:
        """Any row can stand for it."""


class ScoreShape(NamedTuple):
    """A call of `index_scores`."""

    sequences: int
    queries: int
    keys: int
    """Of each sequence, as are the queries."""
    heads: int
    dim: int
    element_size: int
    """1 for e4m3."""

    @property
    def coordinates(self) -> tuple[float, ...]:
        """Its place among the rows of a tuning table. How many queries share a key counts most."""
        return self.queries**2, self.sequences * self.keys, self.heads

    @property
    def kind(self) -> tuple[int, int]:
        """What decides whether a tile fits."""
        return self.dim, self.element_size


class AttendShape(NamedTuple):
    """A call of `sparse_attention`."""

    queries: int
    """Of all sequences."""
    k: int
    heads: int
    dim: int
    value_dim: int
    element_size: int

    @property
    def coordinates(self) -> tuple[float, ...]:
        """Its place among the rows of a tuning table."""
        return self.queries, self.k, self.heads**2

    @property
    def kind(self) -> tuple[int, int, int]:
        """What decides whether a tile fits."""
        return self.dim, self.value_dim, self.element_size
