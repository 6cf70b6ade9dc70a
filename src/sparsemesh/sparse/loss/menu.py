"""How the kernels of the loss divide their work, and which config a call gets."""

from dataclasses import dataclass
from typing import NamedTuple

from sparsemesh.sparse.configs import LAUNCH, TILES
from sparsemesh.tuning.fields import check_fields
from sparsemesh.tuning.lookup import Option, ranked_op


@dataclass(frozen=True)
class LossConfig:
    """The tiles of the attention's logits, and those of the indexer's."""

    keys: int = 64
    heads: int = 64
    depth: int = 32
    """One step of the sum over a key's columns."""
    warps: int = 4
    stages: int = 3
    index_keys: int = 64
    index_heads: int = 64
    index_warps: int = 8
    index_stages: int = 2

    def __post_init__(self) -> None:
        tiles = dict.fromkeys(("keys", "heads", "depth", "index_keys", "index_heads"), TILES)
        warps, stages = LAUNCH["warps"], LAUNCH["stages"]
        check_fields(self, **tiles, warps=warps, index_warps=warps, stages=stages, index_stages=stages)


class LossShape(NamedTuple):
    """A call of `indexer_loss`, as far as backward knows it too."""

    k: int
    index_heads: int
    index_dim: int
    element_size: int

    @property
    def coordinates(self) -> tuple[float, ...]:
        """Its place among the rows of a tuning table."""
        return self.k, self.index_heads

    @property
    def kind(self) -> tuple[int, int]:
        """What decides whether a tile fits."""
        return self.index_dim, self.element_size


def _is_usual(shape: LossShape) -> bool:
    return shape.element_size == 2 and shape.index_dim <= 128


# The names are keys by heads.
_PORTABLE: dict[str, Option[LossShape, LossConfig]] = {
    "128x128": Option(LossConfig(128, 128, warps=8, index_keys=32), _is_usual),
    "32x32": Option(LossConfig(32, 32, 16, 4, 2, 16, 16, index_warps=16, index_stages=1), lambda shape: True),
}
_LARGE = {"256x128": Option(LossConfig(256, 128, 64, warps=8, stages=4, index_stages=3), _is_usual)} | _PORTABLE

LOSS = ranked_op(
    "indexer_loss",
    "SPARSEMESH_INDEXER_LOSS_CONFIG",
    LossShape,
    LossConfig,
    sm_90=_LARGE,
    sm_100=_LARGE,
    portable=_PORTABLE,
)
