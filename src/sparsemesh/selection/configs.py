"""How the selector's kernels divide a row. A config changes speed, and never a single index."""

from dataclasses import dataclass
from typing import NamedTuple

from sparsemesh.tuning.fields import check_fields

_CHOICES = {"blocks": (1, 2, 4, 8, 16, 32, 64, 128), "warps": (4, 8, 16, 32), "keys": (1, 2, 4, 8, 16, 32)}
_LARGEST_CLUSTER = 16


@dataclass(frozen=True)
class SelectConfig:
    """The threads that work on one row."""

    blocks: int = 1
    """Thread blocks that share a row."""
    warps: int = 8
    keys: int = 8
    """The scores that a thread holds at a time."""
    hopper: bool = False
    """Run the Hopper kernel, whose blocks are a cluster. Where it cannot run, as many of Triton's blocks do."""

    def __post_init__(self) -> None:
        check_fields(self, **_CHOICES)
        if self.hopper and self.blocks > _LARGEST_CLUSTER:
            raise ValueError(f"SelectConfig.blocks must be at most {_LARGEST_CLUSTER} in a cluster, got {self.blocks}")

    @property
    def tile(self) -> int:
        """The scores that one block holds at a time."""
        return 32 * self.warps * self.keys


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
