"""The config for a shape and a card, by rule. Nothing is timed, and token counts fall into a few buckets."""

from dataclasses import replace
from typing import NamedTuple

from sparsemesh.card import Card
from sparsemesh.tuning.configs import BackwardConfig, ForwardConfig, Tile


class MoEShape(NamedTuple):
    """The sizes that a choice depends on."""

    rows: int
    """Tokens times experts per token."""
    experts: int
    model_width: int
    expert_width: int
    element_size: int

    @property
    def is_awkward(self) -> bool:
        """Whether tiles go through registers: float32 takes no tensor cores, and odd widths no asynchronous copies."""
        return self.element_size == 4 or self.model_width % 8 != 0 or self.expert_width % 8 != 0


# With few rows an expert, the time goes to reading weights: short tiles, long steps, and many programs in flight.
_FEW_ROWS, _SOME_ROWS = 12, 96
_SHORT = Tile(16, 128, 128)
_MEDIUM = Tile(64, 128, 64, stages=4)
_MEDIUM_EPILOGUE = Tile(64, 64, 64, stages=4)
_SHORT_SUM = Tile(128, 128, 32, occupancy=2)

# The largest accumulator that Hopper's registers hold, with as many stages as fit beside the epilogue's staging.
_HOPPER = Tile(128, 256, 64, warps=8, stages=4, slices=2, persistent=True)
_HOPPER_EPILOGUE = replace(_HOPPER, slices=8, persistent=False)

# These fit in 99 KiB of shared memory, the least of any supported card.
_PORTABLE = Tile(128, 128, 32, warps=8, stages=4, slices=2)
_PORTABLE_EPILOGUE = replace(_PORTABLE, slices=4)
_AWKWARD = Tile(64, 64, 16, warps=8, slices=2)


def choose_forward(shape: MoEShape, card: Card) -> ForwardConfig:
    """The forward config for a shape."""
    if shape.is_awkward:
        return ForwardConfig(_AWKWARD, _AWKWARD)
    if shape.rows <= _FEW_ROWS * shape.experts:
        return ForwardConfig(_SHORT, _SHORT)
    if shape.rows <= _SOME_ROWS * shape.experts:
        return ForwardConfig(_MEDIUM, _MEDIUM)
    tile = _HOPPER if card.arch == 90 else _PORTABLE
    # Gathering in the load is repeated for every column tile, so on wide experts one copy is cheaper.
    if shape.expert_width > 2048:
        return ForwardConfig(tile, tile, gather_once=True)
    return ForwardConfig(replace(tile, persistent=False), tile)


def choose_backward(shape: MoEShape, card: Card) -> BackwardConfig:
    """The backward config for a shape."""
    if shape.is_awkward:
        return BackwardConfig(_AWKWARD, _AWKWARD, _AWKWARD)
    if shape.rows <= _FEW_ROWS * shape.experts:
        return BackwardConfig(_SHORT, _SHORT, _SHORT_SUM)
    # From here on, copy once: a matrix's gradient sums over the gathered rows, so it would wait for indices every step.
    if shape.rows <= _SOME_ROWS * shape.experts:
        return BackwardConfig(_MEDIUM_EPILOGUE, _MEDIUM, _SHORT_SUM, gather_once=True)
    if card.arch != 90:
        return BackwardConfig(_PORTABLE_EPILOGUE, _PORTABLE, _PORTABLE, gather_once=True)
    # A persistent program stays with one expert. With few tiles in all, the busiest expert's would finish long last.
    tiles = shape.experts * shape.model_width * shape.expert_width // (_HOPPER.block_m * _HOPPER.block_n)
    weights = replace(_HOPPER, persistent=tiles >= 16 * card.multiprocessors)
    return BackwardConfig(_HOPPER_EPILOGUE, _HOPPER, weights, gather_once=True)
