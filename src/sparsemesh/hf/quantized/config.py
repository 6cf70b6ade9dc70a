"""`ExpertsQuantConfig`."""

from typing import Any

import torch
from transformers.utils.quantization_config import QuantizationConfigMixin

from sparsemesh.hf.experts.forward import NAME
from sparsemesh.moe.quantized.rounding import quantize


class ExpertsQuantConfig(QuantizationConfigMixin):
    """A `quantization_config` for `from_pretrained`, which quantizes the experts as they load, and nothing else.

    It implies `experts_implementation="sparsemesh"`. The experts' matrices are then frozen, so train LoRA on them.

    Args:
        format: "fp8", "mxfp4", "int4" or "nf4".
        block: As for `sparsemesh.quantize`.

    Raises:
        ValueError: There is no such format, or it has no such block.
    """

    def __init__(self, format: str, *, block: int | None = None) -> None:
        self.quant_method: Any = NAME
        self.format = format
        self.block = quantize(torch.empty(1, 256, 256, device="meta"), format, block=block).block[1]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ExpertsQuantConfig) and self.to_dict() == other.to_dict()

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        """From what `to_dict` gives."""
        if unknown := sorted(config_dict.keys() - {"quant_method", "format", "block"}):
            raise ValueError(
                f"quantization_config has {unknown[0]!r}, which this release does not know; upgrade {NAME}"
            )
        config = cls(config_dict.get("format", ""), block=config_dict.get("block"))
        return (config, kwargs) if return_unused_kwargs else config
