"""The configs that each op of sparse attention chooses among, and its rule where no table has a row.

Users' tables and scripts hold the names: add, but never remove or reuse one.
"""

from sparsemesh.sparse.configs import (
    AttendConfig,
    AttendShape,
    GradientConfig,
    PoolConfig,
    PoolShape,
    ScoreConfig,
    ScoreShape,
    attends_on_hopper,
    scores_on_hopper,
)
from sparsemesh.tuning.lookup import Op, Option, ranked_op

POOL = Op(
    name="pool_keys",
    variable="SPARSEMESH_POOL_KEYS_CONFIG",
    shape_type=PoolShape,
    config_type=PoolConfig,
    menus={"portable": {f"{pools}": Option(PoolConfig(pools), lambda shape: True) for pools in (4, 16)}},
    heuristic=lambda shape, gpu: "16" if shape.pools >= 64 * gpu.sms else "4",
)


def _score_on_hopper(queries: int) -> Option[ScoreShape, ScoreConfig]:
    def suits(shape: ScoreShape) -> bool:
        fits = scores_on_hopper(shape.heads, *shape.kind)
        return fits and (queries == 1 or (shape.queries > queries // 2 and queries * shape.heads <= 256))

    return Option(ScoreConfig(queries, hopper=True), suits)


# The names are queries by keys.
_SCORE: dict[str, Option[ScoreShape, ScoreConfig]] = {
    "32x128": Option(ScoreConfig(32, 128), lambda shape: shape.element_size <= 2 and shape.dim <= 128),
    "16x32": Option(ScoreConfig(16, 32, stages=1), lambda shape: True),
}
_SCORE_ON_HOPPER = {f"hopper-{queries}": _score_on_hopper(queries) for queries in (8, 4, 2, 1)} | _SCORE

SCORE = ranked_op(
    "index_scores", "SPARSEMESH_INDEX_SCORES_CONFIG", ScoreShape, ScoreConfig, sm_90=_SCORE_ON_HOPPER, portable=_SCORE
)

# Heads by keys.
_ATTEND: dict[str, Option[AttendShape, AttendConfig]] = {
    "16x32": Option(AttendConfig(16, 32, resident=2), lambda shape: shape.element_size == 2),
    "16x16": Option(AttendConfig(16, 16, warps=8, stages=1), lambda shape: True),
}
_ATTEND_WIDE: dict[str, Option[AttendShape, AttendConfig]] = {
    "32x32": Option(AttendConfig(32, 32, warps=8), lambda shape: shape.element_size == 2 and shape.heads > 16),
}
_ATTEND_ON_HOPPER: dict[str, Option[AttendShape, AttendConfig]] = {
    "hopper": Option(AttendConfig(hopper=True), lambda shape: attends_on_hopper(*shape.kind)),
}

ATTEND = ranked_op(
    "sparse_forward",
    "SPARSEMESH_SPARSE_FWD_CONFIG",
    AttendShape,
    AttendConfig,
    sm_90=_ATTEND_ON_HOPPER | _ATTEND_WIDE | _ATTEND,
    sm_100=_ATTEND_WIDE | _ATTEND,
    portable=_ATTEND,
)

# Heads by keys by columns.
_GRADIENT: dict[str, Option[AttendShape, GradientConfig]] = {
    "64x64x128": Option(GradientConfig(64, 64, 128, warps=8, stages=3), lambda shape: shape.element_size == 2),
    "32x32x32": Option(GradientConfig(32, 32, 32, depth=16), lambda shape: True),
}


def _wide_gradient(heads: int) -> Option[AttendShape, GradientConfig]:
    config = GradientConfig(heads, 128, 128, depth=64, warps=8, stages=3)
    return Option(config, lambda shape: shape.element_size == 2 and shape.heads > heads // 2)


_GRADIENT_WIDE = {f"{heads}x128x128": _wide_gradient(heads) for heads in (128, 64)}
_GRADIENT_ON_HOPPER: dict[str, Option[AttendShape, GradientConfig]] = {
    "hopper": Option(GradientConfig(hopper=True), lambda shape: attends_on_hopper(*shape.kind)),
}

GRADIENT = ranked_op(
    "sparse_backward",
    "SPARSEMESH_SPARSE_BWD_CONFIG",
    AttendShape,
    GradientConfig,
    sm_90=_GRADIENT_ON_HOPPER | _GRADIENT_WIDE | _GRADIENT,
    portable=_GRADIENT,
)

OPS = POOL, SCORE, ATTEND, GRADIENT
