"""The format that a transformers model's experts are stored in, as its config tells it."""

from sparsemesh.hf.quantized.choice import holder_of
from sparsemesh.hf.quantized.schemes import method_of, scheme_of
from sparsemesh.moe.quantized.formats import FORMATS, MXFP4
from sparsemesh.tools.moe.cases import Layer
from sparsemesh.tools.output import warn
from sparsemesh.trial.models import config_of


def as_stored(name: str, layers: list[Layer]) -> list[Layer]:
    """The model's layers, quantized if its checkpoint would load with the experts packed."""
    config = holder_of(config_of(name))
    if not (settings := getattr(config, "quantization_config", None)):
        return layers
    try:
        _, format, block = scheme_of(settings)
    except ValueError:
        warn(f"{name}'s {method_of(settings)} experts cannot run packed, so they are tuned in bfloat16")
        return layers
    if settings.get("expert_dtype", getattr(config, "expert_dtype", None)) == "fp4":  # DeepSeek-V4's others are FP8.
        format, block = MXFP4.name, MXFP4.blocks[0]
    return [layer.quantize(format, None if block == FORMATS[format].blocks[0] else block[1]) for layer in layers]
