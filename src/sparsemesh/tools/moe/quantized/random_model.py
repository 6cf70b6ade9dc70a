"""A transformers model with random weights, whose experts are packed from the start."""

from typing import Any

import torch
from torch import nn

from sparsemesh.hf.experts.forward import NAME, experts_of, matrix_names
from sparsemesh.hf.experts.packed import Packing, pack
from sparsemesh.tools.moe.quantized.weights import random_weight
from sparsemesh.trial.models import head_for


def random_model(config: Any, format: str, device: torch.device, attention: str | None) -> Any:
    """In bfloat16 on the device, where the experts' codes and scales are drawn. They never exist in 16 bits."""
    options = {"dtype": torch.bfloat16, "experts_implementation": NAME, "attn_implementation": attention}
    with torch.device("meta"):
        model = head_for(config).from_config(config, trust_remote_code=False, **options)
    shapes = {}
    for module in experts_of(model):
        for name in matrix_names(module):
            matrix = getattr(module, name)
            shapes[module, name] = tuple((matrix.mT if module.is_transposed else matrix).shape)
            setattr(module, name, nn.Parameter(matrix.new_empty(0, 0, 0)))
    torch.manual_seed(0)
    model.to_empty(device=device).init_weights()
    # Beside small embeddings, attention makes all tokens alike, and so their experts.
    nn.init.normal_(model.get_input_embeddings().weight)
    for seed, ((module, name), shape) in enumerate(shapes.items()):
        weight = random_weight(shape, format, device, seed)
        pack(module, name, Packing(format, shape, weight.data.dtype, weight.scales.dtype), weight.data, weight.scales)
    return model
