"""Noticing that Liger has taken over a model's experts.

Its `swiglu` option, which is on by default, replaces the experts' `forward` or their class. transformers then never
calls our function, so nothing in that function could tell.
"""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from sparsemesh.hf.experts import experts_of
from sparsemesh.notices import warn_once

_CURE = 'give Trainer liger_kernel_config={"swiglu": False}, or Liger\'s own function swiglu=False'
_BYPASSED = f"Liger has replaced this model's experts with its own, so ours do not run; {_CURE}"


def _before_experts(module: Any, _: object) -> None:
    if torch.compiler.is_compiling() or getattr(module.forward, "__qualname__", None) != "LigerExperts.forward":
        return
    if hasattr(module, "expert_parallel"):
        raise ValueError(f"these experts are spread over ranks, and Liger's, which replaced them, cannot be; {_CURE}")
    if module.config._experts_implementation == "sparsemesh":
        warn_once(_BYPASSED)


def watch_experts(model: nn.Module) -> None:
    """Warn now if the model was built with Liger's experts, and at a later call if it is given them."""
    if any(type(module).__name__ == "LigerExperts" for module in model.modules()):
        warn_once(_BYPASSED)
    for module in experts_of(model):
        if _before_experts not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_before_experts)


def watch_new_model(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """For torch to call as one module is put in another, which is the only sign that we get of a model's loading."""
    if isinstance(child, PreTrainedModel) and child.config._experts_implementation == "sparsemesh":
        watch_experts(child)
