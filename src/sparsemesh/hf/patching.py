"""`patch`: switching one model, in place, to our experts, our sparse attention and compiled layers."""

from typing import TypeVar

from torch import nn
from transformers import PreTrainedModel

from sparsemesh.core.arguments import check_flag, positive_number
from sparsemesh.hf.experts.configs import copy_configs
from sparsemesh.hf.experts.forward import FP8_FLAG, NAME, asks, experts_of, is_experts, matrix_names
from sparsemesh.hf.experts.packed import packings
from sparsemesh.hf.sparse.patching import check_fp8_index, patch_attention, set_fp8_index, survey
from sparsemesh.hf.sparse.teaching import check_teachable, set_weight
from sparsemesh.moe.quantized.activations import WEIGHT_FORMATS

Model = TypeVar("Model", bound=nn.Module)


def patch(
    model: Model, *,
    compile: bool = False, indexer_loss: float | None = None, fp8: bool | None = None, fp8_index: bool | None = None,
) -> Model:  # fmt: skip
    """Run a MoE model on fused experts, and one such as DeepSeek-V3.2, DeepSeek-V4 or GLM-5 on sparse attention too.

    The parameters and their names stay as they are, so checkpoints open in stock transformers. The KV caches of sparse
    attention do not: they are laid out otherwise. Its indexers are frozen, unless `indexer_loss` trains them. Other
    models that were built from the same config are not affected, and patching again changes nothing.

    Args:
        model: A transformers model, with or without a head, or a module that holds one, such as PEFT's.
        compile: Whether to run each decoder layer under `torch.compile`, in the calls that have no KV cache.
        indexer_loss: The weight of the loss that trains the indexers, such as 1.0. They then learn in the backward of
            the model's `loss`, whose value stays as it is. 0 turns it off again, and None changes nothing.
        fp8: Whether the experts round their activations to FP8, as `fused_moe(fp8=True)` does. They must be packed in
            "fp8" or "mxfp4". A model starts without it, and is not saved with it. None changes nothing.
        fp8_index: Whether the indexers round their queries and keys to FP8 and cache the keys so, as DeepSeek-V3.2 is
            served. They must score single tokens. It is independent of `fp8`, and starts and is kept as that is.

    Returns:
        The same model.

    Raises:
        ImportError: This release of transformers has changed sparse attention in a way that `patch` cannot follow.
        TypeError: An argument has the wrong type.
        ValueError: The model has no experts that we can run, or its sparse attention was altered, or quantized by
            transformers otherwise than with bitsandbytes, or `indexer_loss`, `fp8` or `fp8_index` does not fit it. It
            is then left as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch takes a transformers model, got {type(model).__name__}: load the model first")
    check_flag("compile", compile)
    if indexer_loss is not None and (isinstance(indexer_loss, bool) or indexer_loss != 0):
        indexer_loss = positive_number("indexer_loss", indexer_loss)
    if fp8 is not None:
        check_flag("fp8", fp8)
    if fp8_index is not None:
        check_flag("fp8_index", fp8_index)

    decoders, kept = survey(model)
    if indexer_loss:
        check_teachable(model, decoders)
    if fp8:
        _check_formats(model)
    if fp8_index:
        check_fp8_index(model, decoders)

    if not patch_attention(model, decoders, kept):
        _switch_experts(model)
    if fp8_index is not None and decoders:
        set_fp8_index(model, fp8_index)
    if fp8 is not None:
        set_fp8(model, fp8)
    if indexer_loss is not None:
        set_weight(model, decoders, indexer_loss)
    if compile:
        # Importing the compiler takes seconds.
        from sparsemesh.hf.compiled.layers import compile_layers

        compile_layers(model)
    return model


def set_fp8(model: nn.Module, fp8: bool) -> None:
    """`patch`'s setting, without its checks."""
    for experts in experts_of(model):
        setattr(experts, FP8_FLAG, fp8)


def _check_formats(model: nn.Module) -> None:
    found = [
        (f"{path}.{name}", packings(each)[name].format if name in packings(each) else "not quantized")
        for path, each in model.named_modules()
        if is_experts(each)
        for name in matrix_names(each)
    ]
    for name, format in found or [(type(model).__name__, "without any")]:
        if format not in WEIGHT_FORMATS:
            raise ValueError(
                f"fp8=True needs experts that are packed in {' or '.join(WEIGHT_FORMATS)}, and {name} is {format}; "
                f'give from_pretrained experts_implementation="{NAME}" for a checkpoint in one of them, '
                'or else quantization_config=sparsemesh.hf.ExpertsQuantConfig("fp8")'
            )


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
