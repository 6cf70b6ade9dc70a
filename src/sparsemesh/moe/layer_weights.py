"""How `MoE` holds quantized matrices: each as two frozen parameters, `<name>` and `<name>_scales`.

Both are bytes, since `.to` and mixed precision cast every floating parameter, and no integer one.
"""

from typing import Any

import torch
from torch import Tensor, nn

from sparsemesh.moe.parallel.sharded import as_sharded, is_sharded
from sparsemesh.moe.quantized.formats import FORMATS
from sparsemesh.moe.quantized.rounding import quantize
from sparsemesh.moe.quantized.weight import QuantizedWeight

_MATRICES = ("gate_up", "down")


def quantize_matrices(layer: Any, format: str) -> None:
    """Replace both matrices, or raise and replace neither. Each rank quantizes its own experts."""
    held = {}
    for name in _MATRICES:
        matrix = getattr(layer, name)
        mesh = matrix.device_mesh if is_sharded(matrix) else None
        if mesh is not None and (layer.parallel is None or mesh != layer.parallel.mesh):
            raise ValueError(f"{name} has been sharded by FSDP2 or another wrapper; quantize the layer before that")
        packed = quantize(matrix if mesh is None else matrix.to_local(), format)
        for key, tensor in ((name, packed.data), (f"{name}_scales", packed.scales)):
            own = tensor.view(torch.uint8)
            held[key] = nn.Parameter(own, False) if mesh is None else as_sharded(own, mesh, False)
    for key, parameter in held.items():
        setattr(layer, key, parameter)


def check_state(state: dict[str, Tensor], prefix: str, is_quantized: bool) -> None:
    """Raise ValueError where loading would cast weights to bytes, or take FP8's bytes, of that shape, for weights."""
    for key in (prefix + name for name in _MATRICES):
        if not isinstance(given := state.get(key), Tensor):
            continue
        if is_quantized and given.is_floating_point():
            raise ValueError(
                f"state_dict has {key} in {given.dtype}, and the layer is quantized; load it before .quantize()"
            )
        if not is_quantized and given.dtype == torch.uint8:
            raise ValueError(
                f"state_dict has {key} quantized, and the layer is not; call .quantize() with the same format first"
            )


def matrix_of(layer: Any, name: str, format: str, columns: int) -> QuantizedWeight:
    """This rank's experts of a matrix that has so many columns. Nothing is copied."""
    held, found = (getattr(layer, key) for key in (name, f"{name}_scales")), FORMATS[format]
    data, scales = (each.to_local() if layer.parallel is not None and is_sharded(each) else each for each in held)
    shape = data.shape[0], data.shape[1], columns
    return QuantizedWeight(data.view(found.data_dtypes[0]), scales.view(found.scale_dtypes[0]), format, shape)
