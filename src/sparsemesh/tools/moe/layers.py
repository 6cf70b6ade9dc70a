"""The layers that a user can name: workloads, explicit sizes, and transformers models."""

from dataclasses import replace
from typing import Any

from sparsemesh.core.extras import require
from sparsemesh.moe.activation import Activation
from sparsemesh.moe.arguments import MAX_SLOTS
from sparsemesh.moe.quantized.activations import WEIGHT_FORMATS
from sparsemesh.moe.quantized.formats import FORMATS
from sparsemesh.tools.check.gate import check_names
from sparsemesh.tools.moe.cases import Layer
from sparsemesh.tools.moe.workloads import WORKLOADS
from sparsemesh.tools.tune.sweep import parse_sizes

NAMED = {
    **{name: workload.layer for name, workload in WORKLOADS.items()},
    "qwen3-235b": Layer(4096, 1536, 128, 8),
    "deepseek-v2-lite": Layer(2048, 1408, 64, 6),
    "gpt-oss-20b": Layer(
        2880, 2880, 32, 4, activation=Activation("gpt_oss"), interleaved=True, transposed=True, bias=True
    ),
    "glm-4.5-air": Layer(4096, 1408, 128, 8),
}
"""The benchmark's layers, and four more models'. The H100's shipped table has them all."""
BFLOAT16 = "bfloat16"
"""What `--format` calls experts that are not quantized."""
FORMAT_NAMES = (*FORMATS, BFLOAT16)


def parse_shape(text: str) -> Layer:
    """A SwiGLU layer in the default layout, from "H,I,E,K"."""
    if not (sizes := parse_sizes(text, 4)):
        raise ValueError(f"--shape must be four positive integers H,I,E,K, such as 2048,768,128,8; got {text!r}")
    width, inner, experts, top_k = sizes
    return Layer(width, inner, experts, top_k)


def in_format(layer: Layer, format: str | None, fp8: bool) -> Layer:
    """As `--format` and `--fp8` ask for it. With no format, it keeps its own."""
    if format is not None and format != BFLOAT16:
        check_names([format], FORMAT_NAMES, "--format")
        layer = layer.quantize(format)
    if fp8 and layer.format not in WEIGHT_FORMATS:
        formats = " or ".join(f"--format {name}" for name in WEIGHT_FORMATS)
        raise ValueError(f"--fp8 is not for experts in {layer.format or BFLOAT16}; give {formats}, and no other")
    return replace(layer, fp8=fp8)


def check_tunable(layer: Layer, tokens: tuple[int, ...]) -> None:
    """Refuse a layer for which there is nothing to choose, or a call that `fused_moe` would refuse."""
    if not 0 < layer.top_k <= layer.experts:
        raise ValueError(f"K must be from 1 to E, but the layer is {layer}; --shape is H,I,E,K")
    if layer.shape(1).is_awkward:
        raise ValueError(f"there is nothing to tune for {layer}: one config serves unless H and I are multiples of 8")
    if max(tokens) * layer.top_k > MAX_SLOTS:
        raise ValueError(f"--tokens times K is at most 2**30; for {layer}, give {MAX_SLOTS // layer.top_k} or fewer")


def model_layers(name: str) -> list[Layer]:
    """The distinct MoE layers of a transformers model, with their layouts. Only its config is read."""
    require("hf")
    from sparsemesh.hf.experts.forward import experts_of
    from sparsemesh.hf.experts.gates import find_gate
    from sparsemesh.trial.models import skeleton

    model, layers = skeleton(name), []
    for module in experts_of(model):
        if (gate := find_gate(module)) is None:
            raise ValueError(f"--model: no fused activation matches the one in {name!r}, so there is nothing to tune")
        experts, width, inner = (module.down_proj.mT if module.is_transposed else module.down_proj).shape
        layout = {"interleaved": gate[4], "transposed": module.is_transposed, "bias": module.has_bias}
        top_k = _top_k(model, module, name)
        layers.append(Layer(width, inner, experts, top_k, activation=Activation(*gate[:4]), **layout))
    return list(dict.fromkeys(layers))


def stored_layers(name: str) -> list[Layer]:
    """The same, in the format that the model's checkpoint has them in."""
    layers = model_layers(name)
    from sparsemesh.tools.moe.quantized.checkpoints import as_stored

    return as_stored(name, layers)


def _top_k(model: Any, experts: Any, name: str) -> int:
    """The router, which stands beside the experts, knows it under one name; configs have several."""
    block = next(module for module in model.modules() if any(child is experts for child in module.children()))
    found = [getattr(module, "top_k", None) for module in block.modules()]
    found += [getattr(experts.config, key, None) for key in ("num_experts_per_tok", "top_k_experts", "moe_topk")]
    for top_k in found:
        if isinstance(top_k, int):
            return top_k
    raise ValueError(f"--model: cannot tell how many experts a token of {name!r} takes; use --shape H,I,E,K")
