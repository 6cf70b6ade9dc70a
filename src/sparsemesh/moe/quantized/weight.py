"""`QuantizedWeight`, and the checks of its tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsemesh.core.arguments import FLOATS, check_tensor
from sparsemesh.moe.quantized.formats import FORMATS, MXFP4, Format, decode, format_named


@dataclass(frozen=True, init=False, eq=False, repr=False)
class QuantizedWeight:
    """A frozen `[E, N, K]` matrix of every expert, in a checkpoint's own tensors. Nothing is copied or reordered.

    A weight is the value of its code times the scale of its block, whose size is read from the shape of `scales`.
    The last block of a row or a column may be short.

    | format | data | scales |
    | --- | --- | --- |
    | "fp8" | float8_e4m3fn `[E, N, K]` | float32 or e8m0 `[E, N/b, K/b]`, for b = 128 or 32 |
    | "mxfp4" | uint8 or int8 `[E, N, K/2]` or `[E, N, K/32, 16]` | e8m0 `[E, N, K/32]` |
    | "int4" | int32 `[E, N, K/8]`, as compressed-tensors packs it | floats `[E, N, K/g]`, for g = 32 or 128 |
    | "nf4" | uint8 `[E, N, K/2]`, as bitsandbytes packs it | float32 `[E, N, K/64]` |

    e8m0 is `torch.float8_e8m0fnu`, or its bytes as uint8.

    Args:
        data: The codes.
        scales: What they are multiplied by.
        format: One of the four names above.
        shape: `[E, N, K]`. It is needed only if K does not fill the last element of a row of `data`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value.
    """

    data: Tensor
    scales: Tensor
    format: str
    shape: torch.Size

    def __init__(self, data: Tensor, scales: Tensor, format: str, shape: Sequence[int] | None = None) -> None:
        found = format_named(format)
        check_tensor("data", data)
        check_tensor("scales", scales, data.device)
        _check_dtype("data", data, found, found.data_dtypes)
        _check_dtype("scales", scales, found, found.scale_dtypes)
        if found.name == MXFP4.name and data.dim() == 4 and data.shape[3] == 16:
            data = data.flatten(2)
        shape = _checked_shape(data, found, shape)
        _check_scales(scales, found, shape)
        for name, value in (("data", data), ("scales", scales), ("format", format), ("shape", shape)):
            object.__setattr__(self, name, value)

    @property
    def device(self) -> torch.device:
        """That of both tensors."""
        return self.data.device

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns that share a scale."""
        block = FORMATS[self.format].find_block(self.shape[1], self.shape[2], self.scales.shape[1:])
        assert block is not None
        return block

    def dequantize(self, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """The `[E, N, K]` weights, rounded to `dtype`. In float64 they are exact."""
        if dtype not in FLOATS:
            raise TypeError(f"dtype must be torch.bfloat16, float16, float32 or float64, got {dtype!r}")
        out = torch.empty(self.shape, dtype=dtype, device=self.device)
        for expert in range(0 if out.is_meta else self.shape[0]):
            out[expert] = decode(self.data[expert].detach(), self.scales[expert].detach(), self.shape[2], dtype)
        return out

    def to(self, device: torch.device | str | int) -> "QuantizedWeight":
        """On another device."""
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"device must be a torch.device or its name, got {device!r}; for a dtype, use .dequantize")
        return QuantizedWeight(self.data.to(device), self.scales.to(device), self.format, self.shape)

    def __getitem__(self, experts: slice) -> "QuantizedWeight":
        """A view of some of the experts."""
        if not isinstance(experts, slice):
            raise TypeError(f"a QuantizedWeight takes a slice of experts, such as [4:8]; got {type(experts).__name__}")
        data = self.data[experts]
        return QuantizedWeight(data, self.scales[experts], self.format, (data.shape[0], *self.shape[1:]))

    def __getstate__(self) -> dict[str, Any]:
        """With 8-bit floats as their bytes, since `pickle` cannot read them back."""
        tensors = [
            (each.view(torch.uint8) if each.itemsize == 1 else each, each.dtype) for each in (self.data, self.scales)
        ]
        return {"tensors": tensors, "format": self.format, "shape": tuple(self.shape)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """What a file holds is checked like any arguments."""
        data, scales = (each if each.dtype == dtype else each.view(dtype) for each, dtype in state["tensors"])
        QuantizedWeight.__init__(self, data, scales, state["format"], state["shape"])

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.format!r}, shape={list(self.shape)}, block={self.block}, device='{self.device}')"


torch.serialization.add_safe_globals([QuantizedWeight])

Matrix = Tensor | QuantizedWeight
"""What `fused_moe` takes for a matrix of the experts."""


def _check_dtype(name: str, tensor: Tensor, found: Format, allowed: tuple[torch.dtype, ...]) -> None:
    if tensor.dtype not in allowed:
        raise TypeError(
            f"{name} must be {' or '.join([str(each) for each in allowed])} in format {found.name!r}, got "
            f"{tensor.dtype}; pass the checkpoint's tensor uncast, or make one with sparsemesh.quantize"
        )


def _checked_shape(data: Tensor, found: Format, shape: Sequence[int] | None) -> torch.Size:
    each = 8 * data.element_size() // found.bits
    if data.dim() != 3 or data.numel() == 0:
        raise ValueError(
            f"data must be [E, N, K{f'/{each}' if each > 1 else ''}] with no size zero in format {found.name!r}, "
            f"got {list(data.shape)}; stack the experts' matrices"
        )
    count, rows, elements = data.shape
    if each > 1 and elements > 1 and data.stride(2) != 1:
        raise ValueError(f"data must have contiguous rows in format {found.name!r}; call .contiguous() on it")
    if shape is None:
        return torch.Size((count, rows, elements * each))
    if not isinstance(shape, (tuple, list)) or not all(isinstance(size, (int, torch.SymInt)) for size in shape):
        raise TypeError(f"shape must be three ints, got {shape!r}")
    if len(shape) != 3 or (shape[0], shape[1], found.data_columns(shape[2])) != (count, rows, elements):
        raise ValueError(
            f"shape is {list(shape)}, but data {list(data.shape)} in format {found.name!r} holds [E, N, K] = "
            f"{[count, rows, elements * each]}, less any padding of a row's last element; correct it, or leave it out"
        )
    return torch.Size(shape)


def _check_scales(scales: Tensor, found: Format, shape: torch.Size) -> None:
    count, rows, columns = shape
    if scales.dim() != 3 or scales.shape[0] != count or found.find_block(rows, columns, scales.shape[1:]) is None:
        grids = [f"{[count, -(-rows // n), -(-columns // k)]} for blocks of {n} x {k}" for n, k in found.blocks]
        raise ValueError(
            f"scales must be {' or '.join(grids)} beside {list(shape)} weights in format {found.name!r}, got "
            f"{list(scales.shape)}; for another block size, dequantize the weights and call sparsemesh.quantize"
        )
