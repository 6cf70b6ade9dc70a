"""How the kernels divide their work, and the sizes that the choice depends on."""

from dataclasses import dataclass
from typing import NamedTuple

from sparsemesh.sparse.configs import LAUNCH
from sparsemesh.tuning.fields import check_fields

HEADS = 16
"""The query heads of one KV head that a program takes: the rows of the smallest MMA."""
_TILES = (16, 32, 64, 128)


@dataclass(frozen=True)
class GatherConfig:
    """One program of forward, which walks along one query's list."""

    keys: int = 32
    warps: int = 4
    stages: int = 3
    resident: int = 2
    """The programs that an SM runs at once. Lists are split until there are that many. With 0 none is."""

    def __post_init__(self) -> None:
        check_fields(self, keys=_TILES, **LAUNCH, resident=(0, 1, 2, 4))


@dataclass(frozen=True)
class InverseConfig:
    """One program of the gradients of k and v, which walks along the queries that see one tile of keys."""

    keys: int = 32
    heads: int = 32
    """The query heads in one step, which are those of several queries."""
    warps: int = 4
    stages: int = 2
    apart: bool = False
    """Launch once for k and once for v. That takes a fifth GEMM, and half the registers."""
    gathered: int = 32
    """The keys in one step of q's gradient, which walks along a list as forward does."""

    def __post_init__(self) -> None:
        check_fields(self, keys=_TILES[1:], heads=_TILES, **LAUNCH, gathered=_TILES)


class GroupedShape(NamedTuple):
    """A call of `grouped_sparse_attention`."""

    queries: int
    """Of all sequences and KV heads."""
    k: int
    """The tokens that a list can name."""
    block: int
    group: int
    dim: int
    element_size: int

    @property
    def coordinates(self) -> tuple[float, ...]:
        """Its place among the rows of a tuning table."""
        return self.queries, self.k, self.block, self.group

    @property
    def kind(self) -> tuple[int, int]:
        """What decides whether a tile fits."""
        return self.dim, self.element_size


def inverse_bytes(lists: int, tokens: int, keys: int) -> int:
    """What inverting one query's lists takes, for tiles of `keys` keys: a bit a token, and a number a tile."""
    return lists * -(-tokens // keys) * (keys // 8 + 4)
