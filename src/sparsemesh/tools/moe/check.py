"""What `sparsemesh check moe` runs."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch

from sparsemesh.core.devices import GPU, INTERPRETER
from sparsemesh.moe.activation import Activation
from sparsemesh.moe.configs import MoEShape
from sparsemesh.moe.menu import BACKWARD, FORWARD, FP8_CONFIGS
from sparsemesh.tools.check.gate import Plan, blind_spots, check_names
from sparsemesh.tools.moe.cases import Layer
from sparsemesh.tools.moe.probe import LORA_RED_ARMS, RED_ARMS, MoEProbe, Problem
from sparsemesh.tools.moe.quantized.faults import FORMAT_RED_ARMS, FP8_RED_ARMS
from sparsemesh.tuning.lookup import Option

_EVEN = Problem(Layer(2048, 768, 16, 1), tokens=256)
# No size is a multiple of a tile, one expert is empty, and every persistent program takes several turns.
_RAGGED = Problem(Layer(1032, 520, 13, 3), tokens=3001, busy=12)
# The interpreter takes milliseconds for each step of each tile.
_SMALL_EVEN = Problem(Layer(64, 32, 2, 1, torch.float16), tokens=32)
_SMALL_RAGGED = Problem(Layer(136, 72, 3, 2, torch.float16), tokens=85, busy=2)
# The Hopper kernels take quantized widths that are multiples of 32. No larger block divides these.
_PACKED = replace(_RAGGED, layer=Layer(1056, 544, 13, 3))
_SMALL_PACKED = Problem(Layer(160, 96, 3, 2, torch.float16), tokens=13, busy=2)
RANKS = (24, 70)
"""LoRA's. They differ, neither fills whole MMA steps, and one needs two blocks of the thin GEMMs."""


def _problems(even: Problem, ragged: Problem) -> list[Problem]:
    layer = ragged.layer
    odd = replace(layer, model_width=layer.model_width - 5, expert_width=layer.expert_width - 3)
    others = (
        replace(layer, activation=Activation("gpt_oss"), interleaved=True, transposed=True, bias=True),
        replace(layer, dtype=torch.float16, pair=True),
        replace(odd, dtype=torch.float32),
        replace(odd, activation=Activation("relu2")),
    )
    # The last needs hardly a binary of its own: its gate_up is the ragged problem's, and its down is the one before's.
    adapted = [
        replace(ragged, layer=replace(layer, ranks=ranks), is_frozen=all(ranks)) for ranks in (RANKS, (0, RANKS[1]))
    ]
    return [even, ragged, *(replace(ragged, layer=other) for other in others), *adapted]


def _quantized_problems(packed: Problem) -> tuple[list[Problem], list[Problem]]:
    """One of each format, for every config; and the other blocks, scales and sizes, for the heuristic's config alone.

    Each problem needs binaries of its own for each config, so the layouts and LoRA are shared out among the formats.
    """
    layer = packed.layer
    gpt_oss = replace(layer, activation=Activation("gpt_oss"), interleaved=True, bias=True, ranks=(8, RANKS[0]))
    cut = replace(layer, model_width=layer.model_width - 24, expert_width=layer.expert_width - 24)
    usual = layer.quantize("nf4"), layer.quantize("fp8"), gpt_oss.quantize("mxfp4"), layer.quantize("int4")
    others = (
        replace(layer, pair=True).quantize("fp8", 32, torch.uint8),
        replace(layer, bias=True).quantize("int4", 128),
        replace(cut, dtype=torch.float16).quantize("mxfp4"),
        replace(cut, expert_width=cut.expert_width - 3, pair=True).quantize("nf4"),
    )
    return [replace(packed, layer=each) for each in usual], [replace(packed, layer=each) for each in others]


def _fp8_problems(packed: Problem) -> tuple[list[Problem], list[Problem]]:
    """Likewise, with FP8 activations. Only the first's I lets backward's epilogue pack gate and up apart."""
    layer = replace(packed.layer, fp8=True)
    gpt_oss = replace(layer, activation=Activation("gpt_oss"), interleaved=True, bias=True, ranks=(8, RANKS[0]))
    usual = replace(layer, expert_width=-(-layer.expert_width // 128) * 128).quantize("fp8"), gpt_oss.quantize("mxfp4")
    odd = replace(layer, model_width=layer.model_width - 27, expert_width=layer.expert_width - 27, pair=True)
    others = replace(layer, pair=True).quantize("fp8"), layer.quantize("fp8", 32, torch.uint8), odd.quantize("mxfp4")
    return [replace(packed, layer=each) for each in usual], [replace(packed, layer=each) for each in others]


def _applies(name: str, option: Option[MoEShape, Any], shape: MoEShape) -> bool:
    """Whether some token count could bring the config, or nearly so."""
    if shape.fp8:
        return any(option.suits(shape._replace(rows=shape.experts * each)) for each in (1, 32, 1024))
    return name not in FP8_CONFIGS and (option.suits(shape) or not shape.is_awkward)


def _usual(probe: MoEProbe, gpu: GPU) -> str:
    return probe.op.heuristic(probe.problem.layer.shape(probe.problem.tokens), gpu)


def plan_moe(gpu: GPU, only: Collection[str] = ()) -> Plan:
    """Every config of the GPU's menu, or `only` those so named, on each problem that it could be chosen for."""
    menus = {backward: (BACKWARD if backward else FORWARD).menu(gpu) for backward in (False, True)}
    known = list(dict.fromkeys(name for menu in menus.values() for name in menu))
    check_names(only, known, "--config")
    problems = _problems(_SMALL_EVEN, _SMALL_RAGGED) if gpu == INTERPRETER else _problems(_EVEN, _RAGGED)
    packed = _SMALL_PACKED if gpu == INTERPRETER else _PACKED
    (formats, variants), (in_fp8, fp8_variants) = _quantized_problems(packed), _fp8_problems(packed)
    checks = [
        (MoEProbe(problem, backward), name)
        for problem in (*problems, *formats, *in_fp8)
        for shape in [problem.layer.shape(problem.tokens)]
        for backward, menu in menus.items()
        for name, option in menu.items()
        if (name in only or not only) and _applies(name, option, shape)
    ]
    probes = [MoEProbe(problem, backward) for problem in (*variants, *fp8_variants) for backward in menus]
    checks += [(probe, name) for probe in probes if (name := _usual(probe, gpu)) in only or not only]
    usual = FORWARD.heuristic(problems[0].layer.shape(problems[0].tokens), gpu)
    red_arms = [(arm, MoEProbe(problems[0], False, arm), usual) for arm in RED_ARMS]
    adapted = replace(next(problem for problem in problems if problem.is_frozen), tokens=problems[0].tokens)
    if gpu == INTERPRETER:  # On a GPU, a smaller layer would need binaries of its own.
        adapted = replace(_SMALL_EVEN, layer=replace(_SMALL_EVEN.layer, ranks=(8, 8)), is_frozen=True)
    red_arms += [(arm, MoEProbe(adapted, False, arm), usual) for arm in LORA_RED_ARMS]
    planted = [(arm, MoEProbe(formats[0], False, arm)) for arm in FORMAT_RED_ARMS]
    if not only or FP8_CONFIGS.intersection(only):
        planted += [(arm, MoEProbe(in_fp8[0], False, arm)) for arm in FP8_RED_ARMS]
    red_arms += [(arm, probe, _usual(probe, gpu)) for arm, probe in planted]

    not_checked = ["other sizes, layouts and activations; `sparsemesh tune` checks each config on your own"]
    if only and (rest := [name for name in known if name not in only]):
        not_checked.append(f"the configs that were not named: {', '.join(rest)}")
    if gpu == INTERPRETER:
        not_checked += [
            "bfloat16, which the interpreter computes wrongly: float16 ran instead",
            "that all configs give the same bits, which only a GPU's sums show",
            f"the full sizes, which would take hours: {_EVEN}; {_RAGGED}",
        ]
    return Plan(red_arms, checks, not_checked + blind_spots(gpu))
