"""Switching one model, in place, to our attention and experts."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import transformers
from packaging.version import Version
from torch import nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel

from sparsemesh.core.extras import EXTRAS
from sparsemesh.hf.experts.forward import experts_of

Model = TypeVar("Model", bound=nn.Module)

NEWEST_TESTED = "5.27.1"
"""Under a later release of transformers, `patch` first tries itself on a miniature of the model."""


def patch(model: Model) -> Model:
    """Run a `deepseek_v32`, `glm_moe_dsa` or `glm5_next` model on sparse attention and fused experts.

    The parameters and their names stay as they are, so checkpoints open in stock transformers. Caches do not: they now
    hold the latent. The model gets its own copy of its config, and patching it again changes nothing.

    Args:
        model: One of those models, with or without a head, or a module that holds one.

    Returns:
        The same model.

    Raises:
        ImportError: This release of transformers has changed the model in a way that `patch` cannot follow.
        TypeError: It is not a module.
        ValueError: It is of another type, it is quantized, or its attention was altered. It is then left as it was.
    """
    with _blaming_the_release():
        # Importing three models takes seconds, which those who want only the experts should not pay.
        from sparsemesh.hf.sparse.layers import DECODERS
        from sparsemesh.hf.sparse.rehearsal import rehearse

    if not isinstance(model, nn.Module):
        raise TypeError(f"patch takes a transformers model, got {type(model).__name__}: load the model first")
    modules = list(model.modules())
    decoders = [module for module in modules if isinstance(module, DECODERS)]
    if not decoders:
        name = getattr(getattr(model, "config", None), "model_type", None) or type(model).__name__
        raise ValueError(
            f"patch takes whole deepseek_v32, glm_moe_dsa and glm5_next models, got {name}: "
            'to switch only the experts of a model, call its set_experts_implementation("sparsemesh")'
        )
    if any(getattr(module, "hf_quantizer", None) and getattr(module, "is_quantized", False) for module in modules):
        raise ValueError(
            'patch cannot run quantized attention: give from_pretrained experts_implementation="sparsemesh"'
        )
    if Version(transformers.__version__) > Version(NEWEST_TESTED):
        with _blaming_the_release():
            for decoder in decoders:
                rehearse(decoder, _convert)
    _convert(model)
    return model


@contextmanager
def _blaming_the_release() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ImportError(
            f"patch does not work under transformers {transformers.__version__} ({type(error).__name__}: {error}); "
            f"run `pip install '{EXTRAS['hf']},<={NEWEST_TESTED}'`"
        ) from error


def _convert(model: nn.Module) -> None:
    from sparsemesh.hf.sparse.inputs import before_forward, masks_for_generate
    from sparsemesh.hf.sparse.layers import DECODERS, switch

    modules = list(model.modules())
    decoders = [module for module in modules if isinstance(module, DECODERS)]
    switch(model)
    for module in modules:
        if isinstance(module, GenerationMixin):
            vars(module)["create_masks_for_generate"] = masks_for_generate
    fresh = [decoder for decoder in decoders if before_forward not in decoder._forward_pre_hooks.values()]
    if fresh:
        copy_configs(modules)
    for decoder in fresh:
        decoder.register_forward_pre_hook(before_forward, with_kwargs=True)
    for module in modules:
        if isinstance(module, PreTrainedModel) and experts_of(module) and set(module.modules()) & set(decoders):
            module.set_experts_implementation("sparsemesh")


def copy_configs(modules: list[nn.Module]) -> None:
    """The choice of experts is kept in the config, which all the models that were built from it share."""
    originals = [(module, vars(module).get("config")) for module in modules]
    copies: dict[int, object] = {}
    for module, config in originals:
        if isinstance(config, PreTrainedConfig):
            vars(module)["config"] = copy.deepcopy(config, copies)
