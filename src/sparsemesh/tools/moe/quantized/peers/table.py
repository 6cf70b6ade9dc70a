"""Which peer takes which formats and sizes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

from sparsemesh.moe.quantized.activations import BLOCK
from sparsemesh.tools.moe.bench import PEER_BOUND
from sparsemesh.tools.moe.cases import Layer
from sparsemesh.tools.moe.layers import BFLOAT16
from sparsemesh.tools.moe.peers import Implementation
from sparsemesh.tools.moe.quantized.peers import deepgemm, humming, marlin, vllm_triton
from sparsemesh.tools.moe.quantized.peers.humming import Scales

Load = Callable[[Any, Any], Implementation]
"""From `gate_up` and `down`. It is sent to other processes, so it must pickle."""

OPENAI = "openai"
WIDEST = (256, 128)
"""The multiples of H and of I that fill every peer's tiles."""
_FP8_BOUND = 32
"""FP8 rounds an activation 16 times as coarsely as bfloat16. A wrong result errs over 100 times as much."""


class Peer(NamedTuple):
    """How to get hold of a peer, and what it takes."""

    load: Load
    formats: tuple[str, ...]
    modules: tuple[str, ...] = ("vllm",)
    multiples: tuple[int, int] = (32, 32)
    """Of H and of I. vLLM rounds a layer up to these for it."""
    bound: float = PEER_BOUND
    fp8_formats: tuple[str, ...] = ()
    """Those in which it runs only where we round the activations to FP8 too."""

    def takes(self, layer: Layer) -> bool:
        """Whether it runs in that layer's rows."""
        return (layer.format or BFLOAT16) in self.formats + self.fp8_formats * layer.fp8

    @property
    def is_installed(self) -> bool:
        """A copy of the source on the path counts."""
        return all(map(find_spec, self.modules))

    def layers(self, layer: Layer) -> list[Layer]:
        """The least that it can take of a layer, and then the same in whole tiles, which may be quicker."""
        least = (128, 128) if layer.format == "fp8" else self.multiples  # Gate and up must not share a block.
        return list(dict.fromkeys(_rounded_up(layer, *multiples) for multiples in (least, WIDEST)))


def _rounded_up(layer: Layer, outer: int, inner: int) -> Layer:
    width, hidden = layer.model_width, layer.expert_width
    return replace(layer, model_width=width + -width % outer, expert_width=hidden + -hidden % inner)


def _openai(gate_up: Any, down: Any) -> Implementation:
    from sparsemesh.tools.moe.quantized.peers import openai  # It needs Triton.

    return openai.load(gate_up, down)


_HUMMING = ("humming", "vllm")


def _humming_a8(mode: Callable[..., Implementation], scales: Scales, *only_with_fp8: str) -> Peer:
    load = partial(mode, fp8=scales)
    if scales == Scales.usual:
        return Peer(load, ("fp8",), _HUMMING, bound=_FP8_BOUND, fp8_formats=only_with_fp8)
    return Peer(load, (), _HUMMING, (BLOCK, BLOCK), _FP8_BOUND, only_with_fp8)


PEERS = {
    # First, since the driver takes longest over its kernels, which ship as PTX.
    "marlin": Peer(marlin.load, ("mxfp4", "int4"), multiples=WIDEST),
    "deepgemm": Peer(deepgemm.load, (), bound=_FP8_BOUND, fp8_formats=("fp8",)),
    "humming": Peer(humming.indexed, ("mxfp4", "int4", "fp8"), _HUMMING),
    "humming-grouped": Peer(humming.grouped, ("mxfp4", "int4"), _HUMMING),
    "humming-a8": _humming_a8(humming.indexed, Scales.usual, "mxfp4"),
    "humming-a8-grouped": _humming_a8(humming.grouped, Scales.usual, "mxfp4"),
    "humming-a8-128": _humming_a8(humming.indexed, Scales.by_block, "mxfp4"),
    "humming-a8-tma": _humming_a8(humming.grouped, Scales.transposed, "fp8", "mxfp4"),
    "vllm": Peer(vllm_triton.load, (BFLOAT16,)),
    "vllm-a8": Peer(vllm_triton.load, ("fp8",), bound=_FP8_BOUND),
    OPENAI: Peer(_openai, ("mxfp4",), multiples=(32, 64)),
}
"""DeepGEMM and those with "a8" in their names round the activations to FP8."""
PACKAGES = ("vllm", "humming-kernels")
