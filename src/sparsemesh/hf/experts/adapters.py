"""Noticing PEFT's wrappers around our experts, without importing PEFT."""

import sys
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from sparsemesh.hf.experts.factors import warn_of_merging
from sparsemesh.hf.experts.forward import asks, is_experts

PEFT_RELEASE = "0.22"
"""Releases differ in which factor is which, and nothing public says."""


def wrappers_in(model: nn.Module) -> list[Any]:
    """The adapters' layers around experts, outer ones first. PEFT nests one for each parameter."""
    return [module for module in model.modules() if _is_wrapper(module)]


def _is_wrapper(module: Any) -> bool:
    return hasattr(type(module), "get_base_layer") and is_experts(module.get_base_layer())


def why_foreign(wrapper: Any) -> str | None:
    """Why we cannot be sure what this layer means, if so."""
    version = getattr(sys.modules.get("peft"), "__version__", "")
    if version.split(".")[:2] != PEFT_RELEASE.split("."):
        return f"PEFT is at {version}, and we know the layout only of {PEFT_RELEASE}; install peft~={PEFT_RELEASE}.0"
    from sparsemesh.hf.experts.peft_layer import is_known

    return None if is_known(wrapper) else f"{type(wrapper).__name__} is not PEFT's own LoRA layer; use a LoraConfig"


def adopt(wrapper: Any) -> None:
    """Make a wrapper hand its factors to the experts, if they ask for us."""
    if not asks(wrapper.get_base_layer()):
        return
    if cause := why_foreign(wrapper):
        warn_of_merging(cause)
        return
    from sparsemesh.hf.experts.peft_layer import ParamWrapper

    ParamWrapper.take_over(wrapper)


def watch_adapters() -> None:
    """Every way to add an adapter ends with its layer taking the place of the experts."""
    register_module_module_registration_hook(_before_registering)


def _before_registering(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if _is_wrapper(child):
        adopt(child)
