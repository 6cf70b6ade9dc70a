"""The models of a trial: some built in, with random weights, and any that transformers can load."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
)
from transformers.utils import logging

from sparsemesh.core.backends import path_for
from sparsemesh.hf.experts.forward import NAME, experts_of
from sparsemesh.hf.experts.gates import find_gate
from sparsemesh.hf.parallel.streaming import check_files
from sparsemesh.hf.quantized.config import ExpertsQuantConfig
from sparsemesh.hf.sparse.patching import family_of, patch_attention, survey
from sparsemesh.trial.packed import fill_packed, rounded_normal, stored_format

SAME_LOSS = 0.01
"""On the same weights, losses further apart than this fraction are not explained by rounding."""

TINY, GRANITE, TINY_QWEN, QWEN = "tiny", "granite-1b-shape", "qwen3-tiny", "qwen3-30b-shape"
GPT_OSS = "gpt-oss-120b-shape"
_BUILT_IN: dict[str, dict[str, Any]] = {
    TINY: {
        "model_type": "granitemoe",
        "vocab_size": 256, "hidden_size": 96, "intermediate_size": 96, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_local_experts": 8, "num_experts_per_tok": 2, "attention_multiplier": 0.2,
    },
    # The sizes and multipliers of IBM's granite-3.1-1b-a400m-instruct.
    GRANITE: {
        "model_type": "granitemoe",
        "vocab_size": 49155, "hidden_size": 1024, "intermediate_size": 512, "num_hidden_layers": 24,
        "num_attention_heads": 16, "num_key_value_heads": 8, "num_local_experts": 32, "num_experts_per_tok": 8,
        "attention_multiplier": 1 / 64, "embedding_multiplier": 12.0, "logits_scaling": 6.0,
        "residual_multiplier": 0.22, "tie_word_embeddings": True, "max_position_embeddings": 131072,
    },
    # Unlike Granite, it has a load-balancing loss. Its heads are wide enough for cuDNN.
    TINY_QWEN: {
        "model_type": "qwen3_moe",
        "vocab_size": 256, "hidden_size": 128, "moe_intermediate_size": 64, "num_hidden_layers": 2,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "num_local_experts": 8,
        "num_experts_per_tok": 2, "router_aux_loss_coef": 0.01,
    },
    # The sizes of Qwen3-30B-A3B.
    QWEN: {
        "model_type": "qwen3_moe",
        "vocab_size": 151936, "hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 48,
        "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "num_local_experts": 128,
        "num_experts_per_tok": 8, "norm_topk_prob": True, "max_position_embeddings": 40960,
    },
    GPT_OSS: {
        "model_type": "gpt_oss",
        "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36,
        "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "num_local_experts": 128,
        "num_experts_per_tok": 4,
    },
}  # fmt: skip


def is_built_in(name: str) -> bool:
    """Whether the name is one of ours. Write `./tiny` for a folder of that name."""
    return name in _BUILT_IN


@contextmanager
def loading(name: str, errors: tuple[type[Exception], ...] = (OSError, ValueError, ImportError)) -> Iterator[None]:
    """Turn what transformers raises into a message about `--model`."""
    logging.disable_progress_bar()
    try:
        yield
    except errors as error:
        is_lost = name.startswith((".", "/", "~")) and not os.path.exists(name)  # It would be called a bad repo id.
        reason = "there is no such folder" if is_lost else str(error).strip().partition("\n")[0]
        if "trust_remote_code" in str(error):
            reason = "it needs code from its own repository, which is never run here"
        raise ValueError(
            f"--model: cannot load {name!r} ({reason}); give a folder that save_pretrained wrote, "
            f"a causal language model on huggingface.co, or one of {', '.join(_BUILT_IN)}"
        ) from error


def config_of(name: str, **changes: Any) -> Any:
    """A built-in model's, or the one that transformers finds."""
    if is_built_in(name):
        return AutoConfig.for_model(**_BUILT_IN[name] | changes)
    stored, _ = PreTrainedConfig.get_config_dict(name)
    # Kimi-K2 has a type and code of its own, but names DeepSeek-V3's architecture, which transformers has.
    known = getattr(transformers, (stored.get("architectures") or [""])[0], None)
    if known is not None and "auto_map" in stored and stored.get("model_type") not in CONFIG_MAPPING:
        return known.config_class.from_dict(stored | {"model_type": known.config_class.model_type}, **changes)
    return AutoConfig.from_pretrained(name, trust_remote_code=False, **changes)


def head_for(config: Any) -> Any:
    """The auto class that gives it the head of a language model. Most vision-language models have one of their own."""
    is_text_only = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    has_images = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if has_images and not is_text_only else AutoModelForCausalLM


def skeleton(name: str, *, with_head: bool = False) -> Any:
    """The model without its weights. Refuses one that has nothing for us to run."""
    # On a config that it cannot use, transformers raises errors of every type.
    with loading(name, (Exception,)), torch.device("meta"):
        config = config_of(name)
        model = (head_for(config) if with_head else AutoModel).from_config(config, trust_remote_code=False)
    if not experts_of(model):
        raise ValueError(f"--model: {name!r} has no experts that transformers lets us replace; give a MoE model")
    return model


def causal_skeleton(name: str) -> Any:
    """The same, with the head of a language model."""
    return skeleton(name, with_head=True)


def with_our_attention(model: Any) -> Any:
    """Switch its sparse attention, if it has any, as the guide has users do."""
    patch_attention(model, *survey(model))
    return model


def outline(name: str) -> Any:
    """The skeleton of a model that can be trained. Refuses any other before anything large is fetched."""
    model = causal_skeleton(name)
    # transformers' reader of headers does not know every dtype of a quantized checkpoint.
    if not stored_format(model.config) and os.path.isdir(name) and not is_built_in(name):
        with loading(name):
            check_files(name, model.config)
    return model


def load_model(name: str, device: torch.device, dtype: torch.dtype, experts: str | None, **changes: Any) -> Any:
    """A model that `outline` accepted, with the same weights every time. `experts=None` is transformers' default.

    `changes` are to a built-in model's config.
    """
    torch.manual_seed(0)
    options: dict[str, Any] = {"dtype": dtype, "experts_implementation": experts}
    model: Any
    with loading(name):
        if is_built_in(name):
            with device:
                model = AutoModelForCausalLM.from_config(config_of(name, **changes), **options)
        else:
            model = head_for(config_of(name)).from_pretrained(
                name, trust_remote_code=False, use_kernels=False, **options
            )
    return model.to(device).train()


def empty_model(config: Any, dtype: torch.dtype, attention: str | None = None) -> Any:
    """On the meta device, with the head of a language model."""
    with torch.device("meta"):
        return head_for(config).from_config(config, trust_remote_code=False, dtype=dtype, attn_implementation=attention)


def load_packed(name: str, device: torch.device, dtype: torch.dtype, format: str) -> Any:
    """The same as `load_model`, on our experts in that format. Those of a quantized checkpoint stay as they are."""
    torch.manual_seed(0)
    with loading(name):
        config = config_of(name)
        if is_built_in(name):
            draw = partial(rounded_normal, format, config.initializer_range, device)
            return fill_packed(empty_model(config, dtype), device, draw).train()
        options: dict[str, Any] = {"dtype": dtype, "experts_implementation": NAME}
        if not stored_format(config):
            options["quantization_config"] = ExpertsQuantConfig(format)
        if find_spec("accelerate"):  # The experts are then quantized on the device, which is far quicker.
            options["device_map"] = device
        model = head_for(config).from_pretrained(name, trust_remote_code=False, use_kernels=False, **options)
    return model.to(device).train()


def code_path(model: Any) -> str:
    """What runs the model's experts, and its attention if that is ours."""
    return _experts_path(model) + ", with sparse attention" * any(map(family_of, model.modules()))


def _experts_path(model: Any) -> str:
    modules = experts_of(model)
    implementation = modules[0].config._experts_implementation
    if implementation != NAME:
        return f"transformers {implementation}"
    fused = sum(find_gate(module) is not None for module in modules)
    path = str(path_for(model.device, model.dtype))
    if fused == len(modules):
        return path
    return f"unfused in {len(modules) - fused} layers; {path} in {fused}" if fused else "unfused"
