"""The configs that the selector chooses among on each architecture, and its rule where no table has a row.

A name gives the blocks to a row and, for a cluster, the scores that each holds in registers. A lean one holds them in
fewer warps, which takes longer for one row and is less work for many.
Users' tables and scripts hold the names: add, but never remove or reuse one.
"""

from math import inf

from sparsemesh.core.devices import GPU
from sparsemesh.selection.configs import SelectConfig, SelectShape
from sparsemesh.tuning.lookup import Op, Option

Line = Option[SelectShape, SelectConfig]
ONE_BLOCK = "block"
"""The Triton kernel with one block for each row. It is on every menu, and suits every shape."""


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


_ONE_BLOCK: Line = Option(SelectConfig(), lambda shape: True)
_PORTABLE: dict[str, Line] = dict([_spread(128), _spread(32), _spread(8), (ONE_BLOCK, _ONE_BLOCK)])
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


def _by_rule(shape: SelectShape, gpu: GPU) -> str:
    if gpu.arch == 90:
        ladder = next(ladder for most, ladder in _HOPPER_RULE.items() if shape.rows <= most)
        return "hopper-" + next((name for most, name in ladder.items() if shape.scores <= most), "16x32768")
    for name, option in _PORTABLE.items():
        blocks = option.config.blocks
        if option.suits(shape) and shape.scores >= 4096 * blocks and shape.rows * blocks <= 4 * gpu.sms:
            return name
    return ONE_BLOCK


SELECT = Op(
    name="select",
    variable="SPARSEMESH_SELECT_CONFIG",
    shape_type=SelectShape,
    config_type=SelectConfig,
    menus={"sm_90": _HOPPER, "portable": _PORTABLE},
    heuristic=_by_rule,
    misfit=lambda config, shape, gpu: None,
)
