"""How a trial fine-tunes, and the model that each of its two sides makes of that."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from sparsemesh import hf
from sparsemesh.hf.compiled.layers import compile_layers
from sparsemesh.hf.experts.adapters import wrappers_in
from sparsemesh.hf.experts.forward import NAME
from sparsemesh.trial.adapter import with_adapter
from sparsemesh.trial.models import load_model, load_packed, with_our_attention
from sparsemesh.trial.packed import unpack


@dataclass(frozen=True)
class Recipe:
    """Both sides follow it."""

    lora: int | None = None
    """The rank."""
    format: str | None = None
    """The experts', if they are quantized."""
    compile: bool = False
    checkpointing: bool = False

    def describe(self, dtype: str) -> list[str]:
        """A line for what the sides share, and one for how they differ on quantized experts."""
        shared = [f"LoRA of rank {self.lora} on attention and experts"] if self.lora else []
        shared += ["gradient checkpointing"] * self.checkpointing + ["compiled layers"] * self.compile
        lines = [f"Both runs have {', '.join(shared)}"] if shared else []
        if self.format:
            lines.append(
                f"The experts are frozen. Ours stay packed in {self.format}; stock trains on the same values, "
                f"dequantized to {dtype} beforehand"
            )
        return lines


def checkpoint_layers(model: Any) -> None:
    """Turn gradient checkpointing on. Newer releases of transformers warn of that name."""
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)({"use_reentrant": False})


def prepare(
    name: str, recipe: Recipe, device: torch.device, dtype: torch.dtype, is_ours: bool, on_mesh: bool = False
) -> Any:
    """The model of one side, ready to train. On a mesh the factors have its dtype, as FSDP2 needs."""
    if recipe.format is None:
        model = load_model(name, device, dtype, NAME if is_ours else None)
    else:
        model = load_packed(name, device, dtype, recipe.format)
        if not is_ours:
            unpack(model)
    if is_ours:
        with_our_attention(model)
    if recipe.checkpointing:
        checkpoint_layers(model)
    if recipe.lora:
        # The adapter is added in place, and `Learner` finds the router's loss only on an unwrapped model.
        model = with_adapter(model, recipe.lora, in_float32=not on_mesh).get_base_model()
    return (compiled(model, is_ours) if recipe.compile else model).train()


@cache
def _never_compiled(wrapper: Any) -> type:
    return type(wrapper.__name__, (wrapper,), {"forward": torch.compiler.disable(wrapper.forward)})


def compiled(model: Any, is_ours: bool) -> Any:
    """Stock's layers are compiled in the same way as ours, so that the compiler's gain does not count as ours."""
    if is_ours:
        return hf.patch(model, compile=True)
    # PEFT's own path gives the experts a new class at every call, for which Dynamo would compile anew each time.
    for wrapper in wrappers_in(model):
        wrapper.__class__ = _never_compiled(wrapper.__class__)
    compile_layers(model)
    return model
