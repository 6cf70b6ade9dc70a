"""The rows of `bench moe --format`, and who runs in each."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from enum import StrEnum
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

from sparsemesh.core.devices import gpu_of
from sparsemesh.moe.api import fused_moe
from sparsemesh.moe.configs import MoEConfig, MoEShape
from sparsemesh.moe.menu import FORWARD
from sparsemesh.tools.bench.report import OURS
from sparsemesh.tools.moe.bench import OUR_BOUND
from sparsemesh.tools.moe.cases import Layer
from sparsemesh.tools.moe.layers import BFLOAT16, in_format
from sparsemesh.tools.moe.peers import Implementation
from sparsemesh.tools.moe.quantized.peers.table import OPENAI, PEERS, Load
from sparsemesh.tools.moe.workloads import LORA_WORKLOADS

TRITON, PLAIN, UNROUNDED = "our Triton", "our bfloat16", "ours without FP8"
OWN = (OURS, TRITON, PLAIN, UNROUNDED)
"""Those that are held to the accuracy rule. All others are peers."""
PADDED, WITH_FP8 = ", padded", " with FP8 activations"
_COUNTS = (1, 16, 256, 4096)
TOKENS = {"fp8": _COUNTS[:3], "mxfp4": _COUNTS, "int4": _COUNTS, "nf4": (), BFLOAT16: _COUNTS}
"""Forward's, by default. No peer takes NF4, and at 4096 tokens FP8 activations are another class of arithmetic."""


class Part(StrEnum):
    """The comparisons."""

    forward = "forward"
    triton = "triton"
    training = "training"


class Entrant(NamedTuple):
    """One implementation in a row."""

    name: str
    layer: Layer
    """The row's, unless it is padded, in bfloat16, or held to the reference without FP8 activations."""
    load: Load | None
    """None for a peer that is not installed."""
    bound: float = OUR_BOUND


class Row(NamedTuple):
    """Implementations that are timed against each other."""

    workload: str
    layer: Layer
    tokens: int
    is_training: bool
    """Forward+backward on frozen matrices, or else forward with nothing kept."""
    entrants: tuple[Entrant, ...]

    @property
    def format(self) -> str:
        """As the options have it."""
        return (self.layer.format or BFLOAT16) + WITH_FP8 * self.layer.fp8

    def __str__(self) -> str:
        return f"{self.workload}, {self.format}, T={self.tokens}{', training' * self.is_training}"


def _as_chosen(gate_up: Any, down: Any) -> Implementation:
    return fused_moe


def _on_triton(gate_up: Any, down: Any) -> Implementation:
    """The chosen config's Triton tiles, which run wherever the Hopper kernels cannot."""

    @cache
    def config(rows: int) -> MoEConfig:
        experts, width, inner = down.shape
        shape = MoEShape(rows, experts, width, inner, 2, format=down.format)
        return MoEConfig(replace(FORWARD.choose(shape, gpu_of(down.device)).config, hopper=None))

    def layer(x: Tensor, indices: Tensor, *rest: Any) -> Tensor:
        return fused_moe(x, indices, *rest, config=config(indices.numel()))

    return layer


def _forward_entrants(layer: Layer, parts: Collection[Part], peers: Sequence[str]) -> tuple[Entrant, ...]:
    found, peers = [Entrant(OURS, layer, _as_chosen)], [name for name in peers if PEERS[name].takes(layer)]
    if fp8 := layer.fp8:
        layer = replace(layer, fp8=False)
        found.append(Entrant(UNROUNDED, layer, _as_chosen))
    if Part.triton in parts and not fp8 and layer.format in PEERS[OPENAI].formats:
        found.append(Entrant(TRITON, layer, _on_triton))
    elif Part.forward not in parts:
        return ()
    for name in peers:
        if Part.forward in parts or name == OPENAI:
            load = peer.load if (peer := PEERS[name]).is_installed else None
            found += [Entrant(name + PADDED * at, each, load, peer.bound) for at, each in enumerate(peer.layers(layer))]
    return tuple(found)


def plan_rows(
    formats: Sequence[str], workloads: Sequence[str], parts: Collection[Part], peers: Sequence[str],
    tokens: Sequence[int] | None = None, fp8: bool = False,
) -> list[Row]:  # fmt: skip
    """Those of one layer follow each other, and so share its weights. `tokens` are forward's, if that runs."""
    rows, training_tokens = [], tokens if set(parts) == {Part.training} else None
    for format in formats:
        for name in workloads:
            plain, most = LORA_WORKLOADS[name].layer, LORA_WORKLOADS[name].tokens
            layer, counts = in_format(plain, format, fp8), _COUNTS if fp8 else TOKENS[format]
            if entrants := _forward_entrants(layer, parts, peers):
                rows += [Row(name, layer, count, False, entrants) for count in tokens or counts]
            if Part.training in parts and layer.format:
                both = Entrant(OURS, layer, _as_chosen), Entrant(PLAIN, plain, _as_chosen)
                rows += [Row(name, layer, count, True, both) for count in training_tokens or [most]]
    return rows
