"""What the rest of the integration knows of PEFT, which this module does not import."""

import re
import sys
from functools import wraps
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import PreTrainedModel

from sparsemesh.hf.experts.factors import cannot_spread, cannot_unpack, stay_whole, warn_of_merging
from sparsemesh.hf.experts.forward import asks, is_experts, is_spread
from sparsemesh.hf.experts.meta_factors import note_loaded, watch_if_empty
from sparsemesh.hf.experts.offloaded import refuse_on_disk, watch_if_dispatched
from sparsemesh.hf.experts.packed import has_packed, packings

PEFT_RELEASE = "0.22"
"""Releases differ in which factor is which, and nothing public says."""


def watch_adapters() -> None:
    """Every way to add an adapter ends with its layer taking the place of the experts."""
    register_module_module_registration_hook(_before_registering)
    _wrap_load_adapter()


def _before_registering(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is None:
        return
    watch_if_dispatched(child)
    if watch_if_empty(child) and not other_release():
        from sparsemesh.hf.experts.peft_layer import guard_hotswap

        guard_hotswap()
    if _is_wrapper(child):
        adopt(child)
    if name == "base_layer" and packings(unwrapped(child)):
        _adopt_early(parent)
    if name == "original_module" and type(parent).__name__ == "ModulesToSaveWrapper" and has_packed(child):
        raise ValueError(
            f"modules_to_save names a {type(child).__name__}, whose quantized experts cannot be trained in full; "
            "leave it out, and give their matrices as target_parameters"
        )


def _adopt_early(wrapper: nn.Module) -> None:
    """PEFT's layer is being built, and is about to take its factors' sizes from a parameter that holds codes."""
    if cause := _why_foreign(wrapper):
        raise cannot_unpack(cause)
    from sparsemesh.hf.experts.peft_layer import ParamWrapper

    ParamWrapper.take_over_early(wrapper)


def unwrapped(module: Any) -> Any:
    """The module inside an adapter's layers, or any other itself."""
    return module.get_base_layer() if hasattr(type(module), "get_base_layer") else module


def _is_wrapper(module: Any) -> bool:
    return (inner := unwrapped(module)) is not module and is_experts(inner)


def wrappers_in(model: nn.Module) -> list[Any]:
    """The adapters' layers around experts, outer ones first. PEFT nests one for each parameter."""
    return [module for module in model.modules() if _is_wrapper(module)]


def transformers_model(model: Any, when: str) -> Any:
    """The model itself, or the one inside PEFT's. `when` tells the user what to do about any other wrapper."""
    is_pefts = hasattr(type(model), "get_base_model") and not model.active_peft_config.is_prompt_learning
    if not isinstance(inner := model.get_base_model() if is_pefts else model, PreTrainedModel):
        raise TypeError(f"model must be a transformers model, or one with LoRA, got {type(model).__name__}; {when}")
    return inner


def saves_only_adapters(model: Any) -> bool:
    """Whether its `save_pretrained` leaves the frozen weights out."""
    return hasattr(type(model), "get_base_model") or getattr(model, "_hf_peft_config_loaded", False)


def without_adapter_layers(model: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A whole model's state under the names that `from_pretrained` knows. Deleted adapters leave their layers behind.

    Raises:
        ValueError: The model still has an adapter, which a checkpoint of whole weights has no place for.
    """
    if not any(unwrapped(each) is not each for each in model.modules()):
        return state
    if getattr(model, "peft_config", None):
        raise ValueError(
            "model has adapters that it does not save, and from_pretrained could not open its weights; "
            "give the PeftModel that get_peft_model returned, or what its merge_and_unload returns"
        )
    return {re.sub(r"\.(base_layer|original_module)(?=\.)", "", name): each for name, each in state.items()}


def other_release() -> str | None:
    """Why the PEFT that is imported, if any, is not one whose layers we know."""
    version = getattr(sys.modules.get("peft"), "__version__", "an unknown release")
    if version.split(".")[:2] == PEFT_RELEASE.split("."):
        return None
    return f"PEFT is at {version}, and we know the layout only of {PEFT_RELEASE}; install peft~={PEFT_RELEASE}.0"


def _why_foreign(wrapper: Any) -> str | None:
    """Why we cannot be sure what this layer means, if so."""
    if cause := other_release():
        return cause
    from sparsemesh.hf.experts.peft_layer import is_known

    return None if is_known(wrapper) else f"{type(wrapper).__name__} is not PEFT's own LoRA layer"


def adopt(wrapper: Any) -> None:
    """Make a wrapper hand its factors to the experts if they ask for us, and spread the factors if those are."""
    experts = unwrapped(wrapper)
    if not asks(experts) and not is_spread(experts):
        return
    if cause := _why_foreign(wrapper):
        if is_spread(experts):
            raise cannot_spread(cause)
        warn_of_merging(cause)
        return
    from sparsemesh.hf.experts.peft_layer import ParamWrapper

    ParamWrapper.take_over(wrapper)


def check_spreadable(model: nn.Module) -> None:
    """Raise ValueError if an adapter could not run on spread experts, where PEFT's own path does not work."""
    for wrapper in wrappers_in(model):
        if cause := _why_foreign(wrapper):
            raise cannot_spread(cause)
        from sparsemesh.hf.experts.peft_layer import why_unspreadable

        if cause := why_unspreadable(wrapper):
            raise cannot_spread(cause)


def _wrap_load_adapter() -> None:
    """The `load_adapter` of transformers would cut each stored factor as if it had the shape of the spread one.

    It also goes around `load_state_dict`, so no hook sees what it loses on the meta device.
    """
    base: Any = PreTrainedModel
    stock = base.load_adapter

    @wraps(stock)
    def load_adapter(model: Any, peft_model_id: Any = None, adapter_name: Any = None, *rest: Any, **named: Any) -> Any:
        refuse_on_disk(model)
        spread = any(map(is_spread, model.modules()))
        is_swap = named.get("hotswap") is True or getattr(model, "_hotswap_enabled", False)
        if spread and is_swap and wrappers_in(model):
            raise cannot_spread("it cannot be hot-swapped; load it under another adapter_name")
        token = stay_whole.set(spread)
        try:
            report = stock(model, peft_model_id, adapter_name, *rest, **named)
        finally:
            stay_whole.reset(token)
            for wrapper in wrappers_in(model) if spread else ():
                adopt(wrapper)
        note_loaded(model, adapter_name or "default")
        return report

    base.load_adapter = load_adapter


def in_stored_shapes(model: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A gathered state, with the factors of spread experts as PEFT stores them."""
    if not any(is_spread(unwrapped(each)) for each in wrappers_in(model)):
        return state
    from sparsemesh.hf.experts.peft_layer import as_stored

    return as_stored(model, state)


def factors_of(model: Any) -> dict[Tensor, Tensor | None]:
    """LoRA's factors in a model that is about to be loaded, with a whole initial value for each that has none."""
    if not hasattr(model, "peft_config"):
        return {}
    if cause := other_release():
        raise ValueError(f"load before you add the adapter, since {cause}")
    from sparsemesh.hf.experts.peft_layer import factors_beside_loading

    return factors_beside_loading(model)
