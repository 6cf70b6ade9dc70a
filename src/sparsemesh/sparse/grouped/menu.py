"""The configs of each pass.

Users' tables and scripts hold the names: add, but never remove or reuse one.
"""

from collections.abc import Callable

from sparsemesh.sparse.grouped.configs import GatherConfig, GroupedShape, InverseConfig
from sparsemesh.tuning.lookup import Option, ranked_op


def _in_16_bits(widest: int) -> Callable[[GroupedShape], bool]:
    return lambda shape: shape.element_size == 2 and shape.dim <= widest


# The names are the keys in a step.
_GATHER: dict[str, Option[GroupedShape, GatherConfig]] = {
    "64": Option(GatherConfig(64), _in_16_bits(128)),
    "32": Option(GatherConfig(32), _in_16_bits(256)),
    "16": Option(GatherConfig(16, warps=8, stages=1, resident=1), lambda shape: True),
}

GROUPED_FORWARD = ranked_op(
    "grouped_forward", "SPARSEMESH_GROUPED_FWD_CONFIG", GroupedShape, GatherConfig, portable=_GATHER
)

# Keys by query heads.
_INVERSE: dict[str, Option[GroupedShape, InverseConfig]] = {
    "64x32": Option(InverseConfig(64, 32, stages=5, gathered=64), _in_16_bits(128)),
    "32x32": Option(InverseConfig(32, 32, warps=8), _in_16_bits(256)),
    "32x16-apart": Option(InverseConfig(32, 16, warps=8, stages=1, apart=True, gathered=16), lambda shape: True),
}
_INVERSE_WIDE: dict[str, Option[GroupedShape, InverseConfig]] = {
    "128x32": Option(InverseConfig(128, 32, warps=8, stages=5, gathered=64), _in_16_bits(128)),
    "128x64": Option(InverseConfig(128, 64, warps=8, stages=5, gathered=64), _in_16_bits(128)),
    "128x32-apart": Option(InverseConfig(128, 32, warps=8, stages=5, apart=True), _in_16_bits(256)),
}

GROUPED_BACKWARD = ranked_op(
    "grouped_backward",
    "SPARSEMESH_GROUPED_BWD_CONFIG",
    GroupedShape,
    InverseConfig,
    sm_90=_INVERSE_WIDE | _INVERSE,
    portable=_INVERSE,
)

GROUPED_OPS = GROUPED_FORWARD, GROUPED_BACKWARD
