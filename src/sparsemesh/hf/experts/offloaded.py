"""Refusing to load an adapter into a model that has layers on disk, which PEFT and transformers both get wrong.

transformers' `load_adapter` drops the values of the factors in those layers, without an error. PEFT's writes the
checkpoint's files again under other tensor names, and for a relative path it writes over the originals.
"""

import sys
from functools import cache, wraps
from typing import Any

from torch import nn

from sparsemesh.hf.experts.forward import asks


def _is_ours_on_disk(module: nn.Module) -> bool:
    return "disk" in (vars(module).get("hf_device_map") or {}).values() and any(map(asks, module.modules()))


def refuse_on_disk(model: nn.Module) -> None:
    """Raise ValueError if it is, or holds, such a model that asks for us."""
    if any(map(_is_ours_on_disk, model.modules())):
        raise ValueError(
            "an adapter cannot be loaded while device_map keeps layers on disk: its values would be lost there, and "
            "PEFT may write over the checkpoint. Load the model again with nothing on disk, by quantizing its experts "
            "or raising max_memory; or merge the adapter into it where it fits"
        )


def watch_if_dispatched(child: nn.Module) -> None:
    """For a module that is being registered. PEFT puts the model inside its own, and only then loads the adapter."""
    if "peft" in sys.modules and "hf_device_map" in vars(child):
        _guard_peft()


@cache
def _guard_peft() -> None:
    owner = sys.modules["peft"].PeftModel
    stock = owner.load_adapter

    @wraps(stock)
    def load_adapter(model: nn.Module, *arguments: Any, **named: Any) -> Any:
        refuse_on_disk(model)
        return stock(model, *arguments, **named)

    owner.load_adapter = load_adapter
