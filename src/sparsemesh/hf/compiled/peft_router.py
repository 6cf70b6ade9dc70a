"""PEFT's layer for a router's weight, in a form that Dynamo can trace. `target_modules="all-linear"` makes one.

PEFT's own registers a parametrization at every call, which gives the router a new class each time. This module is
imported once a layer has an adapter.
"""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

_Stock: Any = lora.ParamWrapper


class ParamWrapper(_Stock):  # type: ignore[misc]
    """It has the name of PEFT's class, which PEFT goes by."""

    is_parametrizing = False

    def forward(self, x: Tensor, *arguments: Any, **named: Any) -> Any:
        """Call the wrapped module with the active adapters added to its weight."""
        adapters = [name for name in self.active_adapters if name in self.lora_A]
        if self.disable_adapters or self.merged or "adapter_names" in named or not adapters:
            return super().forward(x, *arguments, **named)
        delta = self.get_delta_weight(adapters[0])
        for name in adapters[1:]:
            delta = delta + self.get_delta_weight(name)
        adapted = {self.parameter_name: self.get_param() + delta}
        return torch.func.functional_call(self.base_layer, adapted, (x, *arguments), named, tie_weights=False)


def take_over(layer: nn.Module) -> bool:
    """Change the class of PEFT's layers around plain matrices, and say whether there were any."""
    wrappers: list[Any] = [each for each in layer.modules() if type(each) is _Stock]
    found = [each for each in wrappers if _is_plain(each)]
    for wrapper in found:
        wrapper.__class__ = ParamWrapper
    return bool(found)


def _is_plain(wrapper: Any) -> bool:
    weight, is_innermost = wrapper.get_param(), wrapper.base_layer is wrapper.get_base_layer()
    return bool(is_innermost and weight.dim() == 2 and weight.is_floating_point() and weight.itemsize > 1)
