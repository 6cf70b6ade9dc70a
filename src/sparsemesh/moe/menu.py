"""The configs that the MoE layer chooses among on each architecture, and its rule where no table has a row.

A Triton config's name mostly gives the accumulator of its largest GEMM, and a Hopper config's the rows of a tile.
Users' tables and scripts hold the names, so each must keep its meaning.
"""

from collections.abc import Callable
from dataclasses import replace
from math import inf
from typing import TypeVar

from sparsemesh.core.devices import GPU
from sparsemesh.moe.configs import BackwardConfig, ForwardConfig, HopperConfig, MoEShape, Pass, Tile, misfit
from sparsemesh.tuning.lookup import Op, Option

Config = TypeVar("Config")
Menu = dict[str, Option[MoEShape, Config]]

# With few rows an expert, the time goes to reading weights: short tiles, long steps, and many programs in flight.
_NARROW = Tile(16, 64, 256)
_SHORT = Tile(16, 128, 128)
_MEDIUM = Tile(64, 128, 64, stages=4)
# A weight gradient sums over an expert's rows, so there the step is what shrinks.
_TINY_SUM = Tile(64, 128, 16, stages=2, occupancy=4)
_SHORT_SUM = Tile(128, 128, 32, occupancy=2)

# The largest accumulator that Hopper's registers hold, with as many stages as fit beside the epilogue's staging.
_LARGE = Tile(128, 256, 64, warps=8, stages=4, slices=2)
_LARGE_LOOP = replace(_LARGE, persistent=True)
_LARGE_EPILOGUE = replace(_LARGE, slices=8)
# Triton waits for each step's MMAs before it decodes more weights, so a second program must fill the gaps.
_DECODING = Tile(128, 128, 64, slices=2, occupancy=2)
# On Blackwell that tile leaves room for three stages beside a bias, and spills in the up GEMM. Compiled, not run.
_BLACKWELL = replace(_LARGE, stages=3)
_BLACKWELL_UP = replace(_LARGE, block_n=128)
_BLACKWELL_LOOP = replace(_BLACKWELL, persistent=True)

# These, and the short and medium ones, fit in 99 KiB of shared memory: the least of any supported GPU.
_PORTABLE = Tile(128, 128, 32, warps=8, stages=4, slices=2)
_GENERIC = Tile(64, 64, 16, warps=8, slices=2)

# FP8 takes a second accumulator, for a step's sum. An epilogue packs its result only where a tile has 128 units.
# The weights are the MMA's M, which is never under 64, so all of these sum with one instruction.
_FP8_SHORT = Tile(16, 128, 128, warps=8)
_FP8_MEDIUM = Tile(64, 64, 128)
_FP8_UP = Tile(32, 256, 128, warps=8, stages=2)


def _between(fewest: float, most: float, config: Config) -> Option[MoEShape, Config]:
    """A config for 16-bit layers of aligned widths, whose average expert has this many rows."""
    return Option(config, lambda shape: not shape.is_awkward and fewest <= shape.rows_each <= most)


def _only(condition: Callable[[MoEShape], bool], option: Option[MoEShape, Config]) -> Option[MoEShape, Config]:
    return Option(option.config, lambda shape: condition(shape) and option.suits(shape))


def _unless_quantized(option: Option[MoEShape, Config]) -> Option[MoEShape, Config]:
    return _only(lambda shape: not shape.format, option)


def _quantized_between(fewest: float, most: float, config: Config) -> Option[MoEShape, Config]:
    return _only(lambda shape: bool(shape.format), _between(fewest, most, config))


def _large_on_blackwell(configs: dict[str, Config], portable: Config) -> Menu[Config]:
    """Decoded weights go through tensor memory, which has no room for them beside the widest accumulators."""
    large = {name: _unless_quantized(_between(32, inf, each)) for name, each in configs.items()}
    return large | {"portable": _quantized_between(32, inf, portable)}


def _awkward(config: Config) -> Option[MoEShape, Config]:
    return Option(config, lambda shape: shape.is_awkward)


# name: (the fewest and the most rows an expert, the tiling, the Triton config for what those kernels cannot take)
_HOPPER_KERNELS = {
    "hopper-16": (0, 16, HopperConfig(16, cluster=1), "16x128"),
    "hopper-32": (0, 48, HopperConfig(32, cluster=1), "16x128"),
    "hopper-128": (16, 192, HopperConfig(128, cluster=1), "64x128"),
    "hopper-2x128": (32, inf, HopperConfig(128, cluster=2), "128x256"),
}


def _hopper_menu(common: Menu[Pass], more: dict[str, Pass], rivals: dict[str, tuple[float, float]]) -> Menu[Pass]:
    """The Hopper kernels' configs, and the Triton ones in those ranges of rows an expert where they can win."""
    triton = {name: option.config for name, option in common.items()} | more
    menu = {"generic": common["generic"]} | {name: _between(*rows, triton[name]) for name, rows in rivals.items()}
    return menu | {
        name: _between(fewest, most, replace(triton[stand_in], hopper=hopper))
        for name, (fewest, most, hopper, stand_in) in _HOPPER_KERNELS.items()
    }


_ANY_FORWARD = {
    "generic": _awkward(ForwardConfig(_GENERIC, _GENERIC)),
    "16x128": _between(0, 32, ForwardConfig(_SHORT, _SHORT)),
    "64x128": _between(2, 256, ForwardConfig(_MEDIUM, _MEDIUM)),
}
# In the gaps between these ranges, Triton's kernels are about level in a graph, and cost the host far more without one.
_HOPPER_FORWARD = _hopper_menu(
    _ANY_FORWARD,
    {"16x64": ForwardConfig(_NARROW, _NARROW), "128x256": ForwardConfig(_LARGE, _LARGE_LOOP)},
    {"16x64": (0, 0.5), "64x128": (24, 256)},
)
# The Hopper kernels sum a quantized matrix's columns in another order than Triton's, and a token's bits must not depend
# on its batch. So a quantized layer takes the same kernels at every token count.
_HOPPER_FORWARD |= {name: _unless_quantized(_HOPPER_FORWARD[name]) for name in ("16x64", "64x128", "hopper-2x128")}
_HOPPER_FORWARD["hopper-8"] = Option(
    ForwardConfig(_SHORT, _SHORT, hopper=HopperConfig(8, cluster=1)),
    lambda shape: not shape.is_awkward and shape.rows_each <= 4 and shape.rows <= 512,
)
_TALL = HopperConfig(128, tall=True)
_HOPPER_FORWARD |= {
    # Beside 64 rows, there is room for twice as many slabs of a quantized matrix as beside 128.
    "hopper-64": _quantized_between(4, 64, ForwardConfig(_MEDIUM, _MEDIUM, hopper=HopperConfig(64, cluster=1))),
    "hopper-wide": _quantized_between(48, 512, ForwardConfig(_DECODING, _DECODING, hopper=HopperConfig(128))),
    "hopper-tall": _quantized_between(256, inf, ForwardConfig(_DECODING, _DECODING, hopper=_TALL)),
}
_PORTABLE_FORWARD = _ANY_FORWARD | {
    "portable": _between(32, inf, ForwardConfig(_PORTABLE, _PORTABLE)),
    "portable-copy": _between(32, inf, ForwardConfig(_PORTABLE, _PORTABLE, gather_once=True)),
}
_BLACKWELL_FORWARD = _ANY_FORWARD | _large_on_blackwell(
    {
        "blackwell": ForwardConfig(_BLACKWELL_UP, _BLACKWELL_LOOP),
        "blackwell-copy": ForwardConfig(_BLACKWELL_UP, _BLACKWELL_LOOP, gather_once=True),
    },
    _PORTABLE_FORWARD["portable"].config,
)

# Past a few rows an expert, copy once: a weight gradient would otherwise wait for indices at every step.
_ANY_BACKWARD = {
    "generic": _awkward(BackwardConfig(_GENERIC, _GENERIC, _GENERIC)),
    "16x128": _between(0, 32, BackwardConfig(replace(_SHORT, slices=2), _SHORT, _TINY_SUM)),
    "64x128": _between(4, 256, BackwardConfig(replace(_MEDIUM, slices=2), _MEDIUM, _SHORT_SUM, gather_once=True)),
}
_HOPPER_BACKWARD = _hopper_menu(
    _ANY_BACKWARD,
    {"128x256": BackwardConfig(_LARGE_EPILOGUE, _LARGE_LOOP, _LARGE_LOOP, gather_once=True)},
    {"16x128": (0, 12), "64x128": (24, 256)},
)
# On quantized matrices they win nowhere, and some spill.
_HOPPER_BACKWARD |= {name: _unless_quantized(_HOPPER_BACKWARD[name]) for name in ("16x128", "64x128")}
_HOPPER_BACKWARD["hopper-tall"] = _quantized_between(
    256, inf, replace(_HOPPER_BACKWARD["hopper-2x128"].config, hopper=_TALL)
)
_PORTABLE_BACKWARD = _ANY_BACKWARD | {
    "portable": _between(32, inf, BackwardConfig(replace(_PORTABLE, slices=4), _PORTABLE, _PORTABLE, gather_once=True)),
}
_BLACKWELL_BACKWARD = _ANY_BACKWARD | _large_on_blackwell(
    {"blackwell": BackwardConfig(replace(_BLACKWELL, slices=8), _BLACKWELL_LOOP, _BLACKWELL, gather_once=True)},
    _PORTABLE_BACKWARD["portable"].config,
)


def _fp8_between(fewest: float, most: float, config: Config) -> Option[MoEShape, Config]:
    """An awkward layer takes the one for the fewest rows."""
    suits = _between(fewest, most, config).suits
    return Option(config, lambda shape: fewest == 0 if shape.is_awkward else suits(shape))


_FP8_FORWARD = {
    "fp8-16": _fp8_between(0, 32, ForwardConfig(_FP8_SHORT, _FP8_SHORT)),
    "fp8-32": _fp8_between(4, inf, ForwardConfig(_FP8_UP, replace(_FP8_SHORT, block_m=32))),
    "fp8-64": _fp8_between(16, inf, ForwardConfig(_FP8_MEDIUM, _FP8_MEDIUM)),
}
_FP8_BACKWARD = {
    "fp8-16": _fp8_between(0, 32, BackwardConfig(_FP8_SHORT, _FP8_SHORT, _TINY_SUM)),
    "fp8-64": _fp8_between(4, inf, BackwardConfig(_FP8_MEDIUM, _FP8_MEDIUM, _TINY_SUM)),
}
# name: (the fewest and the most rows an expert, the tiling, the Triton config for what those kernels cannot take)
_HOPPER_FP8_KERNELS = {
    "hopper-fp8-16": (0, 8, HopperConfig(16, cluster=1), "fp8-16"),
    "hopper-fp8-32": (4, 32, HopperConfig(32, cluster=1), "fp8-16"),
    "hopper-fp8-48": (0, 64, HopperConfig(48, cluster=1), "fp8-16"),
    "hopper-fp8-128": (16, inf, HopperConfig(128, cluster=1), "fp8-64"),
    "hopper-fp8-repack": (256, inf, HopperConfig(128, cluster=1, repacks=True), "fp8-64"),
}
_HOPPER_FP8_RULE = {4: "hopper-fp8-16", 32: "hopper-fp8-48", inf: "hopper-fp8-128"}
_REPACKS_FROM = {"mxfp4": 256, "fp8": 1536}
"""The rows an expert from which backward's copy costs less than it saves."""
_FORWARD_REPACKS_FROM = 384
"""The same for forward, which copies only MXFP4."""
FP8_CONFIGS = frozenset([*_FP8_FORWARD, *_FP8_BACKWARD, *_HOPPER_FP8_KERNELS])
"""The names of those for `fp8=True`. No other is chosen for it, and they are chosen for nothing else."""


def _hopper_fp8_menu(triton: Menu[Pass]) -> Menu[Pass]:
    """Triton's configs are left the awkward layers, so that no other changes its kernels with its batch."""
    return {"fp8-16": _awkward(triton["fp8-16"].config)} | {
        name: _between(fewest, most, replace(triton[stand_in].config, hopper=hopper))
        for name, (fewest, most, hopper, stand_in) in _HOPPER_FP8_KERNELS.items()
    }


def _menus(fp8: Menu[Pass], **menus: Menu[Pass]) -> dict[str, Menu[Pass]]:
    def only_for(is_fp8: bool, menu: Menu[Pass]) -> Menu[Pass]:
        return {name: _only(lambda shape: shape.fp8 == is_fp8, each) for name, each in menu.items()}

    return {
        arch: only_for(False, menu) | only_for(True, _hopper_fp8_menu(fp8) if arch == "sm_90" else fp8)
        for arch, menu in menus.items()
    }


# By architecture: the config for up to this many rows an expert.
_RULES = {
    90: {8: "hopper-16", 24: "hopper-32", 96: "hopper-128", inf: "hopper-2x128"},
    100: {12: "16x128", 96: "64x128", inf: "blackwell"},
}
_PORTABLE_RULE = {12: "16x128", 96: "64x128", inf: "portable"}
# A busy expert's second tile decodes its weights again, and so costs as much as the first. Taller tiles start sooner.
_DECODING_RULE = {2: "hopper-16", 8: "hopper-32", 32: "hopper-64", 96: "hopper-128", inf: "hopper-wide"}


def _by_rows(rule: dict[float, str], shape: MoEShape) -> str:
    return next(name for most, name in rule.items() if shape.rows_each <= most)


def _by_rule(shape: MoEShape, gpu: GPU) -> str:
    if shape.fp8 and gpu.arch == 90 and not shape.is_awkward:
        if shape.rows_each >= _REPACKS_FROM.get(shape.format, inf):
            return "hopper-fp8-repack"
        return _by_rows(_HOPPER_FP8_RULE, shape)
    if shape.fp8:
        return "fp8-16" if shape.is_awkward or shape.rows_each <= 12 else "fp8-64"
    if shape.is_awkward:
        return "generic"
    if shape.format and gpu.arch == 90 and shape.rows_each > 384:
        return "hopper-tall"
    rule = _PORTABLE_RULE if shape.format and gpu.arch != 90 else _RULES.get(gpu.arch, _PORTABLE_RULE)
    return _by_rows(rule, shape)


def _forward_by_rule(shape: MoEShape, gpu: GPU) -> str:
    name = _by_rule(shape, gpu)
    if name == "hopper-fp8-repack" and shape.rows_each < _FORWARD_REPACKS_FROM:
        return "hopper-fp8-128"
    if shape.fp8:
        return "fp8-32" if name == "fp8-64" and shape.rows_each <= 24 else name
    # Each block reads all the slots, and an expert's ninth row reads its matrix again.
    if name.startswith("hopper") and shape.rows <= 128 and shape.rows_each <= (2 if shape.format else 0.5):
        return "hopper-8"
    if shape.format and name.startswith("hopper") and name != "hopper-tall":
        return _by_rows(_DECODING_RULE, shape)
    # Triton's gather in the load is slow, and repeated for every column tile, so on wide experts one copy is cheaper.
    return f"{name}-copy" if shape.expert_width > 2048 and f"{name}-copy" in FORWARD.menu(gpu) else name


FORWARD = Op(
    name="moe_forward",
    variable="SPARSEMESH_MOE_FWD_CONFIG",
    shape_type=MoEShape,
    config_type=ForwardConfig,
    menus=_menus(_FP8_FORWARD, sm_90=_HOPPER_FORWARD, sm_100=_BLACKWELL_FORWARD, portable=_PORTABLE_FORWARD),
    heuristic=_forward_by_rule,
    misfit=misfit,
)
BACKWARD = Op(
    name="moe_backward",
    variable="SPARSEMESH_MOE_BWD_CONFIG",
    shape_type=MoEShape,
    config_type=BackwardConfig,
    menus=_menus(_FP8_BACKWARD, sm_90=_HOPPER_BACKWARD, sm_100=_BLACKWELL_BACKWARD, portable=_PORTABLE_BACKWARD),
    heuristic=_by_rule,
    misfit=misfit,
    fallback=lambda shape: shape._replace(frozen_rank=0),
)
