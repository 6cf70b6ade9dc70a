"""Which models can be context-parallel: those shown to be right, in the settings that are right."""

import sys
from collections.abc import Iterator
from typing import Any

import transformers
from packaging.version import Version
from torch import nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from sparsemesh.hf.parallel.context.families import FAMILIES, SINCE, SPARSE_FAMILIES, VISION_FAMILIES
from sparsemesh.hf.parallel.context.indexed import is_sparse
from sparsemesh.hf.parallel.context.mixers import can_shard, find_mixers
from sparsemesh.hf.parallel.shards import class_before_fsdp
from sparsemesh.hf.sparse.families import families_of, stock_class

_LAYERS = {"full_attention", "sliding_attention", "mlp", "moe"}
_MIXER_LAYERS = {"linear_attention", "conv", "hybrid"}
_ROPES = {"default", "linear", "yarn", "llama3", "proportional"}
"""Those that turn each token by its own position alone."""
_ROPES_BY_LENGTH = {"dynamic", "longrope"}
_TOKENWISE = (
    *(nn.LayerNorm, nn.RMSNorm, nn.Dropout, nn.Identity, nn.GELU, nn.ReLU, nn.SiLU, nn.Sigmoid, nn.Tanh),
    *(nn.Module, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict, nn.Sequential),
)
_LIBRARIES = (
    *("transformers.activations", "transformers.integrations.", "transformers.pytorch_utils"),
    *("peft.", "liger_kernel.", "sparsemesh."),
)
"""Their modules stand in for projections, norms, activations, MLPs and experts, which take each token alone."""
_WRAPPERS = ("torch.distributed.algorithms._checkpoint.", "torch._dynamo.")

_proven: dict[type, set[type]] = {}
"""For each class of model that `verify_context` has passed, the classes of the modules that it had."""


def text_model(model: PreTrainedModel) -> PreTrainedModel:
    """The model itself, or the decoder of text in a vision-language model."""
    config = model.config.get_text_config()
    parts = (each for each in model.modules() if isinstance(each, PreTrainedModel) and each.config is config)
    return next(parts, model)


def check_context(model: PreTrainedModel) -> None:
    """Raise ValueError unless context parallelism is known to give this model one device's loss and gradients."""
    check_settings(model)
    if reason := _unknown_code(model):
        raise ValueError(
            f"{_refusal(model, reason)}, or first call sparsemesh.hf.verify_context on a small model of this class"
        )


def check_settings(model: PreTrainedModel) -> None:
    """Raise ValueError if it has something that the ring cannot honour, whatever its class."""
    if reason := next(_obstacles(model), ""):
        raise ValueError(_refusal(model, reason))


def admit(model: PreTrainedModel) -> None:
    """From now on, accept models of this class that are made of the same classes of module."""
    _proven.setdefault(class_before_fsdp(model), set()).update(map(class_before_fsdp, model.modules()))


def _refusal(model: PreTrainedModel, reason: str) -> str:
    return f"{type(model).__name__} cannot use context parallelism, as {reason}: leave `cp` out of the mesh"


def _obstacles(model: PreTrainedModel) -> Iterator[str]:
    text = text_model(model)
    config, modules, mixers = text.config, list(text.modules()), find_mixers(text)
    if not text._can_set_attn_implementation():
        yield "its attention does not go through AttentionInterface"
    if model.config.is_encoder_decoder or config.get_text_config() is not config:
        yield "it is more than a decoder of text"
    if not (model.base_model is model or isinstance(model, GenerationMixin)):
        yield "its head is not that of a causal language model"
    layers = set(getattr(config, "layer_types", None) or ()) - _LAYERS - (_MIXER_LAYERS if mixers else set())
    if layers and not is_sparse(text.base_model):
        unless = " (unless sparsemesh.hf.patch comes first)" if families_of(text.base_model) else ""
        yield f"it has layers of {' and '.join(sorted(layers))}{unless}"
    if unfit := next((each for each in mixers if not can_shard(each)), None):
        yield f"its {type(unfit).__name__} is a convolution or a recurrence over the tokens that we cannot shard"
    if getattr(config, "attn_logit_softcapping", None):
        yield "its attention has capped scores (attn_logit_softcapping)"
    # Cross-attention is not causal either, but runs only on tensors that `shard_batch` refuses.
    own = (module for name, module in text.named_modules() if "cross" not in name)
    if any(getattr(each, "is_causal", None) is False for each in (config, *own)):
        yield "its attention is not causal"
    if getattr(config, "z_loss_coefficient", 0):
        yield "its z-loss is a mean over each rank's own tokens (z_loss_coefficient)"
    if any(getattr(module, "layerdrop", 0) for module in modules):
        yield "its layerdrop would have each rank skip other layers"
    ropes = _rope_types(config)
    # PhiMoE picks `long_mscale` or `short_mscale` by the last position, in every RoPE but the default.
    if by_length := ropes - {"default"} if config.model_type == "phimoe" else ropes & _ROPES_BY_LENGTH:
        yield f"its {' and '.join(sorted(by_length))} RoPE would go by each shard's own last position"
    if unknown := ropes - _ROPES:
        yield f"its {' and '.join(sorted(unknown))} RoPE has not been shown to go by each token's position alone"


def _rope_types(config: Any) -> set[str]:
    """There is one set of parameters, or one for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return {each["rope_type"] for each in (rope, *rope.values()) if isinstance(each, dict) and "rope_type" in each}


def _unknown_code(model: PreTrainedModel) -> str:
    kind, head, text = class_before_fsdp(model), _listed_head(model), text_model(model)
    if head is None and kind not in _proven:
        return f"{model.config.model_type or kind.__name__} models have not been shown to be right with it"
    # A vision-language model may hold the decoder of another family.
    proven, homes = _proven.get(kind, set()), {each.__module__ for each in (head, _listed_head(text)) if each}
    for name, module in (("", model.base_model), *text.base_model.named_modules()):
        is_head = head is not None and isinstance(module, head)  # A few heads are their own `base_model`.
        if not (is_head or class_before_fsdp(module) in proven or _is_known(module, homes)):
            where, part = f"its {name}" if name else "its decoder", class_before_fsdp(module)
            return f"{where} is a {part.__module__}.{part.__name__}, which has not been shown to be right"
    return ""


def _listed_head(model: PreTrainedModel) -> type | None:
    """The head of a listed family that the model is an instance of, or whose bare decoder it is."""
    stock = next((kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers.models.")), None)
    if stock is None:
        return None
    release, home = Version(transformers.__version__), vars(sys.modules[stock.__module__])
    sparse = SPARSE_FAMILIES if is_sparse(text_model(model).base_model) else frozenset()
    listed = (
        (FAMILIES, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
        (VISION_FAMILIES, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
        (sparse, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
        (sparse, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
    )
    for family, name in ((family, names.get(family, "")) for families, names in listed for family in families):
        head: type[PreTrainedModel] | None = home.get(name)
        if head is None or release < Version(SINCE.get(family, "0")):
            continue
        config: Any = head.config_class
        configs = config, config.sub_configs.get("text_config")
        if isinstance(model, head) or (model.base_model is model and type(model.config) in configs):
            return head
    return None


def _is_known(module: nn.Module, homes: set[str]) -> bool:
    """Whether it is from one of these modeling files, or leaves the meeting of tokens to what is."""
    kind = stock_class(class_before_fsdp(module))
    if kind.__module__ in homes or kind.__module__.startswith(_WRAPPERS):
        return True
    if kind in _TOKENWISE or isinstance(module, nn.Linear | nn.Embedding):  # Quantized ones are subclasses.
        return True
    if kind is nn.Conv1d:  # `_obstacles` has seen to the module that holds it.
        return True
    attends = any(hasattr(part, "is_causal") or "Attention" in type(part).__name__ for part in module.modules())
    return kind.__module__.startswith(_LIBRARIES) and not attends
