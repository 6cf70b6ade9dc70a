"""Switching a model with sparse attention, in place, to our attention and experts."""

from collections.abc import Iterator
from contextlib import contextmanager

import transformers
from packaging.version import Version
from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from sparsemesh.core.extras import EXTRAS
from sparsemesh.hf.experts.configs import copy_configs
from sparsemesh.hf.experts.forward import experts_of

NEWEST_TESTED = "5.27.1"
"""Under a later release of transformers, `patch` first tries itself on a miniature of the model."""
_FAMILIES = {"deepseek_v32", "glm_moe_dsa", "glm5_next"}


def patch_attention(model: nn.Module) -> bool:
    """Switch sparse attention and the experts beside it, or raise and switch nothing. False if there is none."""
    modules = list(model.modules())
    if not any(_FAMILIES.intersection(kind.__module__.split(".")) for each in modules for kind in type(each).__mro__):
        return False
    with _blaming_the_release():
        # Importing three models takes seconds, which those who want only the experts should not pay.
        from sparsemesh.hf.sparse.layers import DECODERS
        from sparsemesh.hf.sparse.rehearsal import rehearse

    decoders = [module for module in modules if isinstance(module, DECODERS)]
    if not decoders:
        return False
    if any(getattr(module, "hf_quantizer", None) and getattr(module, "is_quantized", False) for module in modules):
        raise ValueError(
            'patch cannot run quantized attention: give from_pretrained experts_implementation="sparsemesh"'
        )
    if Version(transformers.__version__) > Version(NEWEST_TESTED):
        with _blaming_the_release():
            for decoder in decoders:
                rehearse(decoder, _convert)
    _convert(model)
    return True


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
