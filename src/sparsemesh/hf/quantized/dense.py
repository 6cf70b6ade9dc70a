"""The quantized weights that are not experts', such as attention's. They are few, and become ordinary ones.

16 bits tell a block's codes apart. So the scales alone are kept, and saving finds the codes again.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsemesh.hf.quantized.stored import Checkpoint, Stored
from sparsemesh.moe.quantized.formats import FORMATS, FP8, INT4, MXFP4, decode, scale_values


def shape_of(weight: Stored, checkpoint: Checkpoint) -> tuple[int, int]:
    """`[N, K]` of a quantized weight. Raise ValueError unless its tensors fit that."""
    checkpoint.check_present(weight)
    if len(stored := checkpoint.headers[weight.data].shape) != 2:
        raise checkpoint.refusal(f"the checkpoint's {weight.data} is quantized, but neither a matrix nor our experts'")
    found = FORMATS[checkpoint.format_of(weight)[0]]
    shape = stored[0], stored[1] * 8 * found.data_dtypes[0].itemsize // found.bits
    checkpoint.check(weight, shape)
    return shape


def _decode(data: Tensor, scales: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    is_narrow = data.dtype in FP8.data_dtypes and scales.dtype.itemsize == 2
    return decode(data, scales.float() if is_narrow else scales, columns, dtype)


@dataclass
class Expanded:
    """Stands for a stored tensor in transformers' loader, which indexes it when its turn comes."""

    data: Any
    """A tensor, or a slice of a safetensors file."""
    scales: Tensor
    columns: int

    def __getitem__(self, index: Any) -> Tensor:
        return _decode(self.data[...], self.scales, self.columns, torch.float32)[index]


def as_stored(weight: Stored, checkpoint: Checkpoint, scales: Tensor, value: Tensor) -> dict[str, Tensor] | None:
    """The checkpoint's tensors, or None if they no longer give `value`."""
    if value.shape != shape_of(weight, checkpoint):
        return None
    (name, (height, width)), (rows, columns) = checkpoint.format_of(weight), value.shape
    scales = scales.view(checkpoint.dtype(weight.scales))
    beside = scales.to(value.device)
    factors = scale_values(beside, torch.float32).repeat_interleave(height, 0).repeat_interleave(width, 1)
    levels = value.float() / factors.where(factors != 0, 1.0)[:rows, :columns]
    if name == FP8.name:
        data = levels.clamp(-448, 448).to(torch.float8_e4m3fn)
    else:
        codes = (levels.round().clamp(-8, 7) + 8 if name == INT4.name else _e2m1(levels)).to(torch.uint8)
        data = (codes[:, 1::2] << 4 | codes[:, ::2]).contiguous().view(checkpoint.dtype(weight.data))
    exact = _decode(data, beside, columns, torch.float32)
    # A model may have been widened after it was loaded.
    if not any(exact.to(dtype).to(value.dtype).equal(value) for dtype in (value.dtype, torch.bfloat16)):
        return None
    found = {weight.data: data.cpu(), str(weight.scales): scales}
    if weight.sizes:
        found[weight.sizes] = torch.tensor(value.shape, dtype=checkpoint.dtype(weight.sizes), device="cpu")
    return found


def _e2m1(levels: Tensor) -> Tensor:
    rising = levels.new_tensor(MXFP4.codebook[:8])
    return torch.bucketize(levels.abs().contiguous(), (rising[1:] + rising[:-1]) / 2) + 8 * levels.signbit()
