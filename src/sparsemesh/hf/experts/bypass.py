"""Saying so when a model asks for our experts and would not run them.

transformers then never calls our function, so nothing in that function could tell. We hear of a model as it is built
or switched, and look no further at one that does not ask for us.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from sparsemesh.core.notices import warn_once
from sparsemesh.hf.experts.adapters import adopt, wrappers_in
from sparsemesh.hf.experts.forward import NAME, asks, experts_of, is_experts, is_spread
from sparsemesh.hf.experts.packed import has_packed, packings

_LIGER_CURE = 'give Trainer liger_kernel_config={"swiglu": False}, or Liger\'s own function swiglu=False'
_LIGER = f"Liger has replaced this model's experts with its own, so ours do not run; {_LIGER_CURE}"
_AT_LOAD = (
    f'give from_pretrained experts_implementation="{NAME}", and for a checkpoint in 16 bits '
    "quantization_config=sparsemesh.hf.ExpertsQuantConfig({!r})"
)


def watch_models() -> None:
    """Add a look at the model to the two public methods through which it can come to ask for us."""
    base: Any = PreTrainedModel
    build, switch = base.post_init, base.set_experts_implementation

    @wraps(build)
    def post_init(model: Any) -> None:
        build(model)
        if asks(model):
            _look_at(model, is_whole=False)

    @wraps(switch)
    def set_experts_implementation(model: Any, experts_implementation: str | dict[str, str]) -> None:
        given = experts_implementation
        is_asking = NAME in (given.values() if isinstance(given, dict) else (given,))
        if is_asking:
            for module in model.modules():
                _refuse_fp8(module)
        elif has_packed(model):
            raise ValueError(f"this model's experts are quantized, which {given!r} cannot run; load it again with that")
        switch(model, given)
        # transformers overlooks the experts of a tower that is no model of its own.
        for module in experts_of(model) if isinstance(given, str) else ():
            if is_asking != asks(module):
                module.config._experts_implementation = model.get_correct_experts_implementation(given)
        if is_asking:
            _look_at(model, is_whole=True)

    base.post_init, base.set_experts_implementation = post_init, set_experts_implementation


def _look_at(model: Any, is_whole: bool) -> None:
    _watch_replacements()
    modules, text = experts_of(model), model.config.get_text_config()
    if modules:
        _hook_once(model, _before_model)
        _before_model(model, None)
    for wrapper in wrappers_in(model):
        adopt(wrapper)
    if not modules:
        names = (type(each).__name__ for each in model.modules() if not isinstance(each, PreTrainedModel))
        theirs = next((name for name in names if name.endswith(("Experts", "Moe", "MoE", "SparseMLP"))), None)
        # A vision tower is built with its model's choice of experts, and rightly has none.
        if theirs or is_whole or text.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            _warn_of(theirs, text.model_type)
    for module in model.modules():
        # A kernel from the hub for a whole MoE block reads the experts' weights, and never calls them.
        if hasattr(module, "kernel_layer_name") and any(child in modules for child in module.children()):
            _hook_once(module, _before_block)


def _hook_once(module: nn.Module, hook: Callable[[Any, object], None]) -> None:
    if hook not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(hook)


def _warn_of(theirs: str | None, model_type: str) -> None:
    if theirs == "LigerExperts":
        warn_once(_LIGER)
    elif theirs is None:
        warn_once(f"this {model_type} model has no experts, so nothing is fused")
    elif "mxfp4" in theirs.lower():
        warn_once(f"transformers has packed these experts in MXFP4, so nothing is fused; {_AT_LOAD.format('mxfp4')}")
    else:
        warn_once(f"this {model_type} model has {theirs}, which transformers does not let us replace: nothing is fused")


def _refuse_fp8(module: nn.Module) -> None:
    """These have a registry of their own, and an activation that is guessed from the config. Ours keep the model's."""
    if type(module).__name__ == "FP8Experts":
        raise ValueError(f"we cannot run experts that transformers has packed in FP8; {_AT_LOAD.format('fp8')}")


@cache
def _watch_replacements() -> None:
    register_module_module_registration_hook(_before_replacing)


def _before_replacing(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    """Quantizers swap modules after the model is built, and before its weights are read."""
    old = vars(parent).get("_modules", {}).get(name)
    if old is None or new is None or not (ours := [each for each in experts_of(old) if asks(each)]):
        return
    for module in new.modules():
        _refuse_fp8(module)
    theirs = [type(each).__name__ for each in new.modules() if "Experts" in type(each).__name__]
    if theirs and not experts_of(new):
        _warn_of(theirs[0], ours[0].config.model_type)


def _has_ligers_forward(module: Any) -> bool:
    return getattr(module.forward, "__qualname__", None) == "LigerExperts.forward"


def _before_model(model: nn.Module, _: object) -> None:
    """Liger replaces all of a model's experts or none. A hook on each would take a tenth of its time in decoding."""
    first = None if torch.compiler.is_compiling() else next(filter(is_experts, model.modules()), None)
    if first is not None and _has_ligers_forward(first) and asks(first) and not _state_of(first):
        warn_once(_LIGER)


def guard(module: nn.Module) -> None:
    """For experts that are now quantized or spread: make a call raise unless it is ours, which alone reads them."""
    _hook_once(module, _before_experts)


def _state_of(module: nn.Module) -> str | None:
    return "spread over ranks" if is_spread(module) else "quantized" if packings(module) else None


def check_before_compiling(layer: nn.Module) -> None:
    """Make the checks that a call of the layer would, and a compiled one leaves out."""
    for module in layer.modules():
        for check in (_before_experts, _before_block):
            if check in module._forward_pre_hooks.values():
                check(module, None)


def _before_experts(module: Any, _: object) -> None:
    if torch.compiler.is_compiling() or not (state := _state_of(module)):
        return
    if _has_ligers_forward(module):
        raise ValueError(f"these experts are {state}, and Liger's, which replaced them, cannot be; {_LIGER_CURE}")
    if not asks(module):
        raise ValueError(
            f"these experts are {state}, which {module.config._experts_implementation!r} cannot run; "
            f'call model.set_experts_implementation("{NAME}")'
        )


def _before_block(block: Any, _: object) -> None:
    if torch.compiler.is_compiling() or getattr(block.forward, "__func__", None) is type(block).forward:
        return
    if not hasattr(block, "_old_forward") and any(map(asks, experts_of(block))):
        cause = f"a kernel from the hub runs {type(block).__name__}, so ours do not; load with use_kernels=False"
        if has_packed(block):
            raise ValueError(f"only our kernels read these quantized experts, but {cause}")
        warn_once(cause)
