"""`patch`: switching one model, in place, to our experts, our sparse attention and compiled layers."""

from typing import TypeVar

from torch import nn
from transformers import PreTrainedModel

from sparsemesh.hf.experts.configs import copy_configs
from sparsemesh.hf.experts.forward import NAME, asks, experts_of
from sparsemesh.hf.sparse.patching import patch_attention

Model = TypeVar("Model", bound=nn.Module)


def patch(model: Model, *, compile: bool = False) -> Model:
    """Run a MoE model on fused experts, and one such as DeepSeek-V3.2, DeepSeek-V4 or GLM-5 on sparse attention too.

    The parameters and their names stay as they are, so checkpoints open in stock transformers. The KV caches of sparse
    attention do not: they now hold the latent. Its indexers are frozen. Other models that were built from the same
    config are not affected, and patching again changes nothing.

    Args:
        model: A transformers model, with or without a head, or a module that holds one, such as PEFT's.
        compile: Whether to run each decoder layer under `torch.compile`, in the calls that have no KV cache.

    Returns:
        The same model.

    Raises:
        ImportError: This release of transformers has changed sparse attention in a way that `patch` cannot follow.
        TypeError: An argument has the wrong type.
        ValueError: The model has no experts that we can run, or its sparse attention was altered, or quantized by
            transformers otherwise than with bitsandbytes. It is then left as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch takes a transformers model, got {type(model).__name__}: load the model first")
    if not isinstance(compile, bool):
        raise TypeError(f"compile must be True or False, got {compile!r}")
    if not patch_attention(model):
        _switch_experts(model)
    if compile:
        # Importing the compiler takes seconds.
        from sparsemesh.hf.compiled.layers import compile_layers

        compile_layers(model)
    return model


def _outermost(module: nn.Module) -> list[PreTrainedModel]:
    if isinstance(module, PreTrainedModel):
        return [module]
    return [each for child in module.children() for each in _outermost(child)]


def _switch_experts(model: nn.Module) -> None:
    owners = [each for each in _outermost(model) if experts_of(each)]
    if not owners:
        name = getattr(getattr(model, "config", None), "model_type", None) or type(model).__name__
        raise ValueError(
            f"patch takes a whole model with experts that transformers lets us replace, got {name}; "
            f'if it is a quantized MoE model, give from_pretrained experts_implementation="{NAME}"'
        )
    if not all(map(asks, experts_of(model))):
        copy_configs(list(model.modules()))
    for owner in owners:
        owner.set_experts_implementation(NAME)
