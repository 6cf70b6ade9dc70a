"""LoRA on a transformers model's attention and experts, through PEFT."""

from importlib.util import find_spec
from typing import Any

import torch

from sparsemesh.hf.experts.forward import experts_of, matrix_names

_B_DEVIATION = 0.005


def require_peft() -> None:
    """Raise ImportError, with the install line, unless PEFT is there."""
    if find_spec("peft") is None:
        raise ImportError("--lora needs PEFT; run `pip install 'peft~=0.22.0'`")


def _attention(model: Any) -> list[str]:
    """The decoder's projections, but for `kv_b_proj`, which sparse attention multiplies into the queries."""
    decoder = set(model.get_decoder().modules())
    return [
        f"{path}.{name}"
        for path, module in model.named_modules()
        if module in decoder and type(module).__name__.endswith("Attention")
        for name, each in module.named_children()
        if type(each) is torch.nn.Linear and name != "kv_b_proj"
    ]


def with_adapter(model: Any, rank: int, in_float32: bool = True) -> Any:
    """PEFT's model around it, with the same factors every time.

    Unless those are `in_float32`, as is PEFT's default, they have the model's dtype.
    """
    from peft import LoraConfig, get_peft_model

    experts = experts_of(model)
    matrices = {
        f"{path.rpartition('.')[2]}.{name}"
        for path, module in model.named_modules()
        if module in experts
        for name in matrix_names(module)
    }
    targets: dict[str, Any] = {"target_modules": _attention(model), "target_parameters": sorted(matrices)}
    torch.manual_seed(0)
    with model.device:  # Or PEFT draws the factors on the CPU.
        return get_peft_model(
            model, LoraConfig(r=rank, lora_alpha=2 * rank, **targets), autocast_adapter_dtype=in_float32
        )


def draw_b(model: Any) -> None:
    """PEFT starts B at zero, where A takes no gradient and the adapter changes nothing, so no error would show."""
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=_B_DEVIATION)
