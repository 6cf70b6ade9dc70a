"""How the selector's kernels divide a row. A config changes speed, and never a single index."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from sparsemesh.tuning.fields import check_fields

_CHOICES = {"blocks": (1, 2, 4, 8, 16, 32, 64, 128), "warps": (4, 8, 16, 32), "keys": (1, 2, 4, 8, 16, 32)}
_LARGEST_CLUSTER = 16
GROUP = 4
"""In a level, a thread loads this many neighbouring scores at once."""
_LEVEL_CHOICES = {"blocks": (1,), "warps": (4, 8, 16), "keys": (GROUP, 8, 16, 32, 64)}
_MOST_TILES = 65535
"""Of one row: CUDA's limit on a grid's second dimension."""


@dataclass(frozen=True)
class SelectConfig:
    """The threads that work on one row."""

    blocks: int = 1
    """Thread blocks that share a row."""
    warps: int = 8
    keys: int = 8
    """The scores that a thread holds at a time."""
    hopper: bool = False
    """Run the Hopper kernel, whose blocks are a cluster. Where it cannot run, the portable rule chooses."""
    levels: bool = False
    """Give each tile of a row a block, which keeps its best k for the next launch. `blocks` must be 1."""

    def __post_init__(self) -> None:
        check_fields(self, **(_LEVEL_CHOICES if self.levels else _CHOICES))
        if self.hopper and self.levels:
            raise ValueError("SelectConfig.hopper and SelectConfig.levels are two different kernels: set only one")
        if self.hopper and self.blocks > _LARGEST_CLUSTER:
            raise ValueError(f"SelectConfig.blocks must be at most {_LARGEST_CLUSTER} in a cluster, got {self.blocks}")

    @property
    def tile(self) -> int:
        """The scores that one block holds at a time."""
        return 32 * self.warps * self.keys

    def takes(self, scores: int, k: int) -> bool:
        """Whether it can choose k from a row of this length. A level has to drop at least half of each tile."""
        return not self.levels or scores <= self.tile or (2 * k <= self.tile and scores <= _MOST_TILES * self.tile)


TILES = tuple(
    SelectConfig(1, warps, keys, levels=True) for warps, keys in ((4, 8), (8, 16), (8, 32), (8, 64), (16, 64))
)
"""The menu's configs with levels, from the smallest. The last level of any config is one of these, or itself."""


def room_for(k: int) -> int:
    """The slots in which a tile keeps its best k."""
    return -(-k // GROUP) * GROUP


def levels_of(config: SelectConfig, scores: int, k: int) -> Iterator[tuple[SelectConfig, int]]:
    """Each launch's config, and its tiles to a row. A last tile up to four times as large saves a launch."""
    level = config
    while scores > level.tile:
        tiles = -(-scores // level.tile)
        yield level, tiles
        scores = tiles * room_for(k)
        level = next((last for last in TILES if scores <= last.tile <= 4 * config.tile), config)
    yield level, 1


def bucket_of(scores: int) -> int:
    """The length that a row is looked up and tuned as. It rounds up: a config is fast only on rows that it can hold."""
    return 1 << (scores - 1).bit_length()


class SelectShape(NamedTuple):
    """The sizes that the choice of a config depends on."""

    rows: int
    scores: int
    """In each row."""
    k: int

    @property
    def coordinates(self) -> tuple[float, ...]:
        """Its place among the rows of a tuning table. The length counts most, and k least."""
        return self.rows, self.scores**2, self.k**0.25

    @property
    def kind(self) -> None:
        """A row stands for every dtype, since a score takes one register in each."""
