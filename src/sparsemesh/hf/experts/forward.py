"""The forward function that transformers' experts modules call."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import grouped_mm_experts_forward

from sparsemesh.core.arguments import is_autocasting
from sparsemesh.hf.experts.factors import Factors, cannot_spread
from sparsemesh.hf.experts.gates import Gate, apply_gate, find_gate, is_parametrized, other_option
from sparsemesh.hf.experts.packed import SCALES, matrix_of, packings
from sparsemesh.hf.experts.spread_unfused import can_group, run_spread_unfused
from sparsemesh.moe.activation import Activation, as_activation
from sparsemesh.moe.api import fused_moe
from sparsemesh.moe.operators import replayed_forward
from sparsemesh.moe.reference import mix_experts

NAME = "sparsemesh"
FP8_FLAG = "fp8_activations"
"""The attribute in which `patch` leaves its `fp8` on each experts module."""
UNFUSED = "they run unfused, and only the fused ones take factors; leave them out of the adapter's targets"


def is_experts(module: torch.nn.Module) -> bool:
    """Whether transformers lets us replace its implementation. A wrapper that hands attributes on is not it."""
    return hasattr(type(module), "_apply_gate") and hasattr(module, "has_gate")


def experts_of(model: torch.nn.Module) -> list[Any]:
    """The modules whose implementation transformers lets us replace."""
    return [module for module in model.modules() if is_experts(module)]


def asks(module: torch.nn.Module) -> bool:
    """Whether a model, or its experts, is set to our implementation."""
    return getattr(vars(module).get("config"), "_experts_implementation", None) == NAME


def is_spread(module: torch.nn.Module) -> bool:
    """Whether `parallelize` has left each rank a part of these experts."""
    return "expert_parallel" in vars(module)


def matrix_names(module: Any) -> tuple[str, str]:
    """Those of the experts' two parameters."""
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def spread_parameters(module: Any) -> dict[str, Tensor]:
    """Those that `parallelize` cuts by expert: the two matrices, their biases and their scales."""
    names = [name + ending for name in matrix_names(module) for ending in ("", "_bias", SCALES)]
    return {name: each for name, each in module.named_parameters(recurse=False) if name in names}


def _matrix(module: Any, name: str) -> Any:
    if name in packings(module):
        return matrix_of(module, name, is_spread(module))
    return getattr(module, name).mT if module.is_transposed else getattr(module, name)


def _dtype(module: Any, x: Tensor) -> torch.dtype:
    """That of the module's floating parameters. FSDP2's mixed precision casts those and the tokens, but no buffer."""
    for name in ("down_proj", matrix_names(module)[0], "down_proj_bias"):
        if (own := getattr(module, name, None)) is not None and own.is_floating_point():
            dtype: torch.dtype = own.dtype
            return dtype
    dtype = x.dtype if x.dtype.itemsize == 2 else module.unpacked_like.dtype
    return dtype


def _parameters(module: Any) -> tuple[Any, Any, Tensor | None, Tensor | None]:
    """The module's matrices and biases, as views in `fused_moe`'s layout."""
    name, _ = matrix_names(module)
    first, down = _matrix(module, name), _matrix(module, "down_proj")
    if module.has_bias:
        return first, down, getattr(module, f"{name}_bias"), module.down_proj_bias
    return first, down, None, None


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, factors: Factors | None = None
) -> Tensor:
    """Run a transformers experts module on `hidden_states [T, H]`, with `[T, K]` routing, through `fused_moe`."""
    gate, own = find_gate(module), vars(module)
    if torch.compiler.is_compiling() or gate is None or factors or is_spread(module) or is_parametrized(module):
        return _run(module, gate, hidden_states, top_k_index, top_k_weights, factors)
    parameters, buffers = own["_parameters"], own["_buffers"]
    layout = (
        type(module), gate, module.has_gate, module.has_bias, module.is_transposed, *parameters, *buffers,
        *packings(module).items(), own.get(FP8_FLAG),
    )  # fmt: skip
    tensors = *parameters.values(), *buffers.values()
    return _run_plain(hidden_states, top_k_index, top_k_weights, layout, *tensors, module=module, gate=gate)[0]


@replayed_forward
def _run_plain(x: Tensor, indices: Tensor, weights: Tensor, *_: object, module: Any, gate: Gate) -> Sequence[Tensor]:
    """The unnamed arguments are all that is read of the module, so a replay need not look at it again."""
    return (_run(module, gate, x, indices, weights, None),)


def _run(
    module: Any, gate: Gate | None, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor,
    factors: Factors | None,
) -> Tensor:  # fmt: skip
    parallel = vars(module).get("expert_parallel")
    if gate is None and packings(module):
        raise ValueError("these experts are quantized, and their activation no longer matches a fused one")
    if gate is None and parallel is not None:
        if factors is not None:
            raise cannot_spread(UNFUSED)
        run = torch.compiler.disable(_spread_unfused) if torch.compiler.is_compiling() else _spread_unfused
        spread: Tensor = run(module, hidden_states, top_k_index, top_k_weights)
        return spread
    if gate is None:
        return _unfused(module, hidden_states, top_k_index, top_k_weights)
    kind, limit, alpha, up_limit, interleaved = gate
    first, down, first_bias, down_bias = _parameters(module)
    # Like transformers' default, accept tokens from a float32 norm, and give back their dtype.
    autocast, dtype = is_autocasting(hidden_states.device), _dtype(module, hidden_states)
    experts = fused_moe if parallel is None else partial(parallel, average=True)
    own_dtype = hidden_states.dtype
    out = experts(
        hidden_states if autocast or own_dtype == dtype else hidden_states.to(dtype),
        top_k_index,
        top_k_weights if top_k_weights.dtype == dtype else top_k_weights.float(),
        first,
        down,
        activation=as_activation(kind) if limit is None and alpha is None else Activation(kind, limit, alpha, up_limit),
        interleaved=interleaved,
        gate_up_bias=first_bias,
        down_bias=down_bias,
        lora=None if factors is None else factors.take(*matrix_names(module)),
        fp8=getattr(module, FP8_FLAG, False),  # Through `vars`, a compiled graph would not notice it appear.
    )
    return out if out.dtype == own_dtype else out.to(own_dtype)


def _spread_unfused(module: Any, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    names, own = matrix_names(module), spread_parameters(module)
    named = zip((*names, *(f"{name}_bias" for name in names)), _parameters(module), strict=True)
    whole = {name: each for name, each in module.named_parameters() if name not in own}
    spread = {name: each for name, each in named if each is not None}
    return run_spread_unfused(module, x, indices, weights, spread, whole)


def _unfused(module: Any, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """Call the module's own activation: in transformers' default where its `grouped_mm` runs, else expert by expert."""
    first, down, first_bias, down_bias = _parameters(module)
    if can_group(down):
        out: Tensor = grouped_mm_experts_forward(module, x, indices, weights)
        return out
    if other_option(module):
        eager: Tensor = type(module).forward.__wrapped__(module, x, indices, weights)
        return eager
    function = partial(apply_gate, module)
    return mix_experts(x.to(down.dtype), indices, weights, first, down, first_bias, down_bias, function).to(x.dtype)
