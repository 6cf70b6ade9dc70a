"""The configs that the selector chooses among on each architecture, and its rule where no table has a row.

A name gives the blocks to a row and, for a cluster, the scores that each holds in registers. A lean one holds them in
fewer warps, which takes longer for one row and is less work for many. A `tile-` name gives a block's scores.
Users' tables and scripts hold the names: add, but never remove or reuse one.
"""

from functools import lru_cache
from math import inf

from sparsemesh.core.devices import GPU
from sparsemesh.selection.configs import TILES, SelectConfig, SelectShape, levels_of
from sparsemesh.tuning.lookup import Op, Option

Line = Option[SelectShape, SelectConfig]
ONE_BLOCK = "block"
"""The Triton kernel with one block for each row. It is on every menu, and suits every shape."""
# Predicted from instruction counts, for an SM at 1.7 GHz.
_LEVEL_SECONDS, _SCORE_SECONDS = 4e-6, 0.27e-9
_THREAD_OVERHEAD = 24
"""What a thread does whatever it holds, in scores that would take as long."""


def _cluster(blocks: int, warps: int, keys: int, *, any_length: bool = False) -> tuple[str, Line]:
    """A cluster reads a row that it cannot hold five times. One that is mostly empty only waits at its barriers.

    Blocks that hold less than they could pay only while the GPU has SMs to spare.
    """
    config = SelectConfig(blocks, warps, keys, hopper=True)
    held = blocks * config.tile
    shortest, longest = 0 if held <= 1024 else held // 4, inf if any_length else held
    most_rows = 512 // blocks if blocks > 1 and keys < 32 else inf
    line: Line = Option(config, lambda shape: shortest < shape.scores <= longest and shape.rows <= most_rows)
    return f"hopper-{blocks}x{config.tile}{'-lean' if warps < 16 and keys == 32 else ''}", line


def _spread(blocks: int) -> tuple[str, Line]:
    """Five launches pay only for a long row, and only while one block a row would leave the GPU idle."""
    config = SelectConfig(blocks)
    return f"spread-{blocks}", Option(config, lambda shape: shape.scores >= blocks * config.tile and shape.rows <= 64)


def _tile(config: SelectConfig) -> tuple[str, Line]:
    """A level pays if it keeps at most a quarter. A tile that is mostly empty takes as long as a full one."""

    def suits(shape: SelectShape) -> bool:
        if shape.scores > config.tile:
            return 4 * shape.k <= config.tile and config.takes(shape.scores, shape.k)
        return 4 * shape.scores > config.tile or config == TILES[0]

    return f"tile-{config.tile}", Option(config, suits)


_TILES: dict[str, Line] = dict(map(_tile, TILES))
_ONE_BLOCK: Line = Option(SelectConfig(), lambda shape: True)
_RADIX: dict[str, Line] = dict([_spread(128), _spread(32), _spread(8), (ONE_BLOCK, _ONE_BLOCK)])
# A config that does not fit gives way to the first that suits, so the clusters of 8, which stand in for 16, come first.
_HOPPER: dict[str, Line] = dict(
    [
        _cluster(8, 8, 8),
        _cluster(8, 16, 8),
        _cluster(8, 16, 16),
        _cluster(8, 16, 32),
        _cluster(8, 32, 32, any_length=True),
        _cluster(4, 16, 32),
        _cluster(1, 8, 4),
        _cluster(1, 16, 8),
        _cluster(1, 16, 16),
        _cluster(1, 4, 32),
        _cluster(1, 8, 32),
        _cluster(1, 16, 32),
        _cluster(1, 32, 32),
        _cluster(16, 16, 16),
        _cluster(16, 16, 32),
        _cluster(16, 32, 32, any_length=True),
        *_TILES.items(),
        _spread(128),
        (ONE_BLOCK, _ONE_BLOCK),
    ]
)

# For up to this many rows: the config for up to this many scores. Every one but the last holds its whole row.
# Once the clusters fill the GPU, the fewest blocks waste the least on barriers.
_SHORT_ROWS = {2**10: "1x1024", 2**12: "1x4096", 2**13: "1x8192"}
_FEW_ROWS = _SHORT_ROWS | {2**14: "8x2048", 2**15: "8x4096", 2**16: "8x8192"}
_LONG_ROWS = {2**14: "1x16384", 2**15: "1x32768", 2**16: "4x16384", 2**17: "8x16384", 2**18: "8x32768"}
_HOPPER_RULE: dict[float, dict[int, str]] = {
    7: _FEW_ROWS | {2**17: "16x8192", 2**18: "16x16384"},
    16: _FEW_ROWS | {2**17: "8x16384", 2**18: "8x32768"},
    64: _SHORT_ROWS | _LONG_ROWS,
    inf: {2**10: "1x1024", 2**12: "1x4096-lean", 2**13: "1x8192-lean"} | _LONG_ROWS,
}


def seconds_in_levels(config: SelectConfig, shape: SelectShape, sms: int) -> float:
    """The predicted time of a config with levels: for each, its launch and rounds, and its busiest SM's work."""
    return sum(
        _LEVEL_SECONDS
        + _SCORE_SECONDS * -(-shape.rows * tiles // sms) * 32 * level.warps * (level.keys + _THREAD_OVERHEAD)
        for level, tiles in levels_of(config, shape.scores, shape.k)
    )


@lru_cache(maxsize=4096)
def portable_rule(shape: SelectShape, sms: int) -> str:
    """The fastest of the tiles that suit. Where k is too large for any, a radix search."""
    if suited := [name for name, option in _TILES.items() if option.suits(shape)]:
        return min(suited, key=lambda name: seconds_in_levels(_TILES[name].config, shape, sms))
    for name, option in _RADIX.items():
        blocks = option.config.blocks
        if option.suits(shape) and shape.scores >= 4096 * blocks and shape.rows * blocks <= 4 * sms:
            return name
    return ONE_BLOCK


def _by_rule(shape: SelectShape, gpu: GPU) -> str:
    if gpu.arch != 90:
        return portable_rule(shape, gpu.sms)
    ladder = next(ladder for most, ladder in _HOPPER_RULE.items() if shape.rows <= most)
    return "hopper-" + next((name for most, name in ladder.items() if shape.scores <= most), "16x32768")


SELECT = Op(
    name="select",
    variable="SPARSEMESH_SELECT_CONFIG",
    shape_type=SelectShape,
    config_type=SelectConfig,
    menus={"sm_90": _HOPPER, "portable": _TILES | _RADIX},
    heuristic=_by_rule,
)
