"""A transformers model made ready for fine-tuning through PEFT."""

from importlib.util import find_spec
from typing import Any

import torch

from sparsemesh.hf.experts.forward import experts_of, matrix_names

_B_DEVIATION = 0.005
"""PEFT starts B at zero, where A takes no gradient and the adapter changes nothing, so no error of ours would show."""


def require_peft() -> None:
    """Raise ImportError, with the install line, unless PEFT is there."""
    if find_spec("peft") is None:
        raise ImportError("--lora needs PEFT; run `pip install 'peft>=0.22'`")


def with_adapter(model: Any, rank: int, in_float32: bool = True) -> Any:
    """The model with gradient checkpointing, and with LoRA on its attention and its experts.

    Unless the factors are `in_float32`, as is PEFT's default, they have the model's dtype.
    """
    from peft import LoraConfig, get_peft_model

    modules, experts = dict(model.named_modules()), experts_of(model)
    attention = [name for name, each in modules.items() if isinstance(each, torch.nn.Linear) and "attn." in name]
    matrices = {
        f"{name.rpartition('.')[2]}.{own}"
        for name, module in modules.items()
        if module in experts
        for own in matrix_names(module)
    }
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=attention, target_parameters=sorted(matrices))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with model.device:  # Or PEFT draws the factors on the CPU.
        adapted = get_peft_model(model, config, autocast_adapter_dtype=in_float32)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=_B_DEVIATION)
    return adapted.train()
