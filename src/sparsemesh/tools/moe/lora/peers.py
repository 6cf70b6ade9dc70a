"""The other implementations of LoRA on frozen SwiGLU experts, each behind `fused_moe`'s arguments."""

import logging
import os
import sys
import tempfile
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsemesh.moe.api import fused_moe
from sparsemesh.moe.lora import LoRA, scales_of
from sparsemesh.tools.bench.imports import skip_init
from sparsemesh.tools.moe.peers import Implementation

# (BLOCK_M, BLOCK_N, BLOCK_K). Axolotl's own profiles name the first two as the winners on Hopper.
AXOLOTL_TILES = [(64, 64, 64), (128, 64, 32), (128, 64, 64), (64, 64, 128)]
_MATRICES = ("gate_up_proj", "down_proj")


def _pairs(lora: LoRA) -> list[tuple[Any, Any, float]]:
    """A, B and the scale, for each matrix."""
    return list(zip(lora[0:4:2], lora[1:4:2], scales_of(lora), strict=True))


def merged(x: Tensor, indices: Tensor, weights: Tensor, *matrices: Tensor, lora: LoRA) -> Tensor:
    """PEFT's method around our layer: one `baddbmm` makes a copy of all the experts, which then takes a gradient."""
    gate_up, down = (
        torch.baddbmm(matrix, b.to(matrix.dtype), a.to(matrix.dtype), alpha=scale)
        for matrix, (a, b, scale) in zip(matrices, _pairs(lora), strict=True)
    )
    return fused_moe(x, indices, weights, gate_up, down)


def _as_module(gate_up: Tensor, down: Tensor) -> Any:
    """What the peers read of transformers' experts."""
    module: Any = torch.nn.Module()
    for name, matrix in zip(_MATRICES, (gate_up, down), strict=True):
        module.register_parameter(name, torch.nn.Parameter(matrix, requires_grad=False))
    module.num_experts, module.hidden_dim, module.intermediate_dim = down.shape
    module.act_fn = torch.nn.SiLU()
    return module


def _unsloth(gate_up: Tensor, down: Tensor, narrow: bool, compiled: bool = False) -> Implementation:
    os.environ.setdefault("UNSLOTH_COMPILE_LOCATION", str(Path(tempfile.gettempdir(), f"unsloth-{os.getuid()}")))
    skip_init("unsloth_zoo", "temporary_patches")  # These would patch transformers.
    unsloth, module = import_module("unsloth_zoo.temporary_patches.moe_utils"), _as_module(gate_up, down)
    stashes = [unsloth.moe_lora_stash_name(name) for name in _MATRICES]

    def eager(x: Tensor, indices: Tensor, weights: Tensor) -> Any:
        return unsloth.forward_native_grouped_mm(module, x, indices, weights)

    forward: Callable[..., Tensor] | None = None if compiled else eager

    def layer(x: Tensor, indices: Tensor, weights: Tensor, *_: Tensor, lora: LoRA) -> Tensor:
        nonlocal forward
        for stash, (a, b, scale) in zip(stashes, _pairs(lora), strict=True):
            setattr(module, stash, (a.mT, b.mT, scale, module.num_experts))
        if forward is None:
            eager(x, indices, weights)  # Unsloth probes the device in its first call, which must not be traced.
            torch.compiler.reset()  # Each workload gets code for its own shapes, however many came before.
            forward = torch.compile(eager, dynamic=False)
        return forward(x, indices, weights)

    return layer


def _unsloth_compiled(gate_up: Tensor, down: Tensor, narrow: bool) -> Implementation:
    return _unsloth(gate_up, down, narrow, compiled=True)


def _axolotl(gate_up: Tensor, down: Tensor, narrow: bool) -> Implementation:
    skip_init("axolotl", "utils", "integrations", "integrations.kernels", "integrations.kernels.libs")
    logs: Any = ModuleType("axolotl.utils.logging")  # Its own imports the rest of the trainer.
    logs.get_logger = logging.getLogger
    sys.modules.setdefault(logs.__name__, logs)
    package, module = "axolotl.integrations.kernels.libs.scattermoe_lora", _as_module(gate_up, down)
    forward = import_module(f"{package}.experts").scattermoe_experts_forward
    if narrow:
        tuner = import_module(f"{package}.kernels.lora_ops")._scatter2scatter_lora
        kept = {(*tile, 4, 3) for tile in AXOLOTL_TILES}
        names = ("BLOCK_M", "BLOCK_N", "BLOCK_K", "num_warps", "num_stages")
        tuner.configs = [each for each in tuner.configs if tuple(map(each.all_kwargs().get, names)) in kept]

    def layer(x: Tensor, indices: Tensor, weights: Tensor, *_: Tensor, lora: LoRA) -> Any:
        flat = [(a.flatten(0, 1), b.transpose(0, 1).flatten(1), scale) for a, b, scale in _pairs(lora)]
        module._scattermoe_lora = dict(zip(_MATRICES, flat, strict=True))
        return forward(module, x, indices, weights)

    return layer


class Peer(NamedTuple):
    """How to get hold of a peer, and how it likes its factors. All get them in the experts' dtype."""

    load: Callable[[Tensor, Tensor, bool], Implementation]
    """Takes `gate_up`, `down`, and whether to cut the peer's own tuning to a few configs."""
    package: str
    a_order: tuple[int, int, int]
    """The dimensions of `[E, r, in]`, from the outermost in memory to the innermost."""
    b_order: tuple[int, int, int]
    """The same for `[E, out, r]`."""

    @property
    def is_installed(self) -> bool:
        """A copy of the source on the path counts."""
        return find_spec(self.package) is not None


PEERS = {
    "unsloth": Peer(_unsloth, "unsloth_zoo", (0, 2, 1), (0, 2, 1)),
    "unsloth-compiled": Peer(_unsloth_compiled, "unsloth_zoo", (0, 2, 1), (0, 2, 1)),
    "axolotl": Peer(_axolotl, "axolotl", (0, 1, 2), (1, 0, 2)),
}
