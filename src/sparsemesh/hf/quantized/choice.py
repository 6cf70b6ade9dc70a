"""Whether a call of `from_pretrained` asks for experts that stay quantized."""

import importlib
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedConfig

from sparsemesh.hf.experts.forward import NAME
from sparsemesh.hf.quantized.config import ExpertsQuantConfig
from sparsemesh.hf.quantized.schemes import Scheme, cure, method_of, scheme_of


def _configs(config: Any) -> Iterator[Any]:
    yield config
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), PreTrainedConfig):
            yield from _configs(part)


def _may_have_experts(config: Any) -> bool:
    """Whether its model's file lets the experts be replaced. No model is built yet."""
    try:
        module = importlib.import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
    except ImportError:
        return False
    return hasattr(module, "use_experts_implementation")


def _has_indexer(config: Any) -> bool:
    """`patch` takes such a model even without experts, but not in the classes of transformers' quantizers."""
    return "indexed_attention" in (getattr(config, "layer_types", None) or ())


def holder_of(config: Any) -> Any:
    """The config that has the `quantization_config`, or is to. Some families keep it in their text model's."""
    text = config.get_text_config(decoder=True)
    is_in_text = not getattr(config, "quantization_config", None) and getattr(text, "quantization_config", None)
    return text if is_in_text else config


def _as_dict(settings: Any) -> dict[str, Any]:
    if settings is None or isinstance(settings, dict):
        return settings or {}
    if not hasattr(settings, "to_dict"):
        raise TypeError(f'quantization_config must be a config, such as ExpertsQuantConfig("nf4"); got {settings!r}')
    return dict(settings.to_dict(), **({"dequantize": True} if getattr(settings, "dequantize", False) else {}))


def choose(config: Any, quantization_config: Any) -> Scheme | None:
    """Settle the config for our loader, or give None to leave the checkpoint to transformers."""
    holder, given = holder_of(config), _as_dict(quantization_config)
    stored = _as_dict(getattr(holder, "quantization_config", None))
    asked = {each._experts_implementation for each in _configs(config)}
    if NAME in (method_of(stored), method_of(given)):
        own = ExpertsQuantConfig.from_dict(stored if method_of(stored) == NAME else given).to_dict()
        if stored and given and (method_of(stored) != method_of(given) or scheme_of(given) != scheme_of(own)):
            raise ValueError(
                f"the checkpoint is quantized already, with {method_of(stored)} {stored.get('format', '')}".rstrip()
                + f'; leave quantization_config out, and give experts_implementation="{NAME}"'
            )
        if others := asked - {None, NAME}:
            raise ValueError(
                f"experts_implementation={others.pop()!r} cannot run these quantized experts; leave it out"
            )
        config._experts_implementation, stored = NAME, own
    elif (
        NAME not in asked
        or not stored
        or stored.get("dequantize")
        or (given and (given.get("dequantize") or method_of(given) != method_of(stored)))
        or method_of(stored) == "bitsandbytes"  # It leaves the experts in 16 bits.
        or not any(_may_have_experts(each) or _has_indexer(each) for each in _configs(config))
    ):
        return None
    scheme = scheme_of(stored)
    if getattr(config, "distributed_config", None) is not None:
        raise ValueError(
            "distributed_config cannot shard quantized experts; use sparsemesh.hf.parallelize, "
            f"or {cure(scheme.method)}"
        )
    holder.quantization_config = stored
    return scheme
