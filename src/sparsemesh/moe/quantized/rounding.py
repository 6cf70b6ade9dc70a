"""`quantize`: for each format, the choice of a block's scale and the rounding of its weights."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsemesh.core.arguments import check_floats
from sparsemesh.moe.quantized.formats import FP8, INT4, MXFP4, NF4, Format, format_named, scale_values
from sparsemesh.moe.quantized.weight import QuantizedWeight

_TINY = torch.finfo(torch.float32).tiny


def quantize(weight: Tensor, format: str, *, block: int | None = None) -> QuantizedWeight:
    """Round every weight to the nearest that the format has in its block. It works on one expert at a time.

    Args:
        weight: `[E, N, K]`, as `fused_moe` takes it, with any strides and sizes.
        format: "fp8", "mxfp4", "int4" or "nf4".
        block: The columns that share a scale, and in FP8 also the rows. FP8 takes 128 or 32, and int4 32 or 128; the
            first is the default.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape or value, or a weight is not finite.
    """
    found = format_named(format)
    check_floats("weight", weight, None, E=None, N=None, K=None)
    if weight.numel() == 0:
        raise ValueError(f"weight must be [E, N, K] with no size zero, got {list(weight.shape)}")
    heights = {width: height for height, width in found.blocks}
    width = found.blocks[0][1] if block is None else block
    if type(width) is not int or width not in heights:
        raise ValueError(f"block must be {' or '.join(map(str, heights))} in format {format!r}, got {block!r}")
    (count, rows, columns), height = weight.shape, heights[width]
    grid = -(-rows // height), -(-columns // width)
    data = torch.empty(count, rows, found.data_columns(columns), dtype=found.data_dtypes[0], device=weight.device)
    scale_dtype = weight.dtype if found is INT4 and weight.dtype == torch.float16 else found.scale_dtypes[0]
    scales = torch.empty(count, *grid, dtype=scale_dtype, device=weight.device)
    for expert in range(0 if weight.is_meta else count):
        padded = F.pad(weight[expert].detach().float(), (0, -columns % width, 0, -rows % height))
        blocks = padded.reshape(grid[0], height, grid[1], width)
        largest = blocks.abs().amax((1, 3), keepdim=True)
        # On shapes alone the simulator cannot give a truth value, but it gives NaN for a float, which passes.
        if float(largest.isfinite().all().float()) == 0:
            raise ValueError(f"weight has an infinity or a NaN in expert {expert}, which no format holds; replace it")
        if found in (INT4, MXFP4):  # They may round up by a seventh, which the weights' dtype has to hold.
            limit = min(torch.finfo(weight.dtype).max, torch.finfo(torch.float32).max) * 7 / 8
            blocks, largest = blocks.clamp(-limit, limit), largest.clamp(max=limit)
        codes, chosen = _ROUNDINGS[format](blocks, largest, scale_dtype)
        data[expert] = _packed(codes.view(padded.shape)[:rows], found, columns)
        scales[expert] = chosen.view(grid)
    return QuantizedWeight(data, scales, format, weight.shape)


def _packed(codes: Tensor, found: Format, columns: int) -> Tensor:
    """The bits after a row's last weight are those of a zero, or in int4 clear, as the formats' makers leave them."""
    if found is FP8:
        return codes[:, :columns]
    dtype, codes = found.data_dtypes[0], codes.to(torch.uint8)
    if found is INT4:
        codes[:, columns:] = 0
    first, second = codes[:, : 2 * dtype.itemsize * found.data_columns(columns)].unflatten(1, (-1, 2)).unbind(2)
    high, low = (first, second) if found.high_first else (second, first)
    return torch.add(low, high, alpha=16).view(dtype)


def _nearest(values: Tensor, levels: tuple[float, ...]) -> Tensor:
    """The index of each value's nearest among rising `levels`, or in a tie the lower."""
    rising = values.new_tensor(levels)
    return torch.bucketize(values.contiguous(), (rising[1:] + rising[:-1]) / 2, out_int32=True)


def _fp8(blocks: Tensor, largest: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scale = (largest / 448).clamp(min=_TINY)
    return (blocks / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def _mxfp4(blocks: Tensor, largest: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The OCP's scale puts the largest weight in [4, 8), and so may clip it to 6. Twice that scale may err less."""
    levels, sizes = MXFP4.codebook[:8], blocks.abs()

    def tried(exponent: Tensor) -> tuple[Tensor, Tensor]:
        scale = scale_values(exponent, torch.float32)
        codes = _nearest(sizes / scale, levels)
        return codes, (sizes.new_tensor(levels)[codes] * scale - sizes).double().square().sum(3, keepdim=True)

    low = ((largest.view(torch.int32) >> 23) - 2).clamp(1, 253).to(torch.uint8)
    (low_codes, low_error), (high_codes, high_error) = tried(low), tried(low + 1)
    is_higher = high_error < low_error
    return torch.where(is_higher, high_codes, low_codes) | blocks.signbit() * 8, low + is_higher


def _int4(blocks: Tensor, largest: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scale = (largest / 7.5).clamp(min=torch.finfo(dtype).tiny * (2**-10 if dtype == torch.float16 else 1)).to(dtype)
    return (blocks / scale).round().clamp(-8, 7) + 8, scale


def _nf4(blocks: Tensor, largest: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return _nearest(blocks * largest.clamp(min=_TINY).reciprocal(), NF4.codebook), largest


_ROUNDINGS: dict[str, Callable[[Tensor, Tensor, torch.dtype], tuple[Tensor, Tensor]]] = {
    FP8.name: _fp8,
    MXFP4.name: _mxfp4,
    INT4.name: _int4,
    NF4.name: _nf4,
}
"""From float32 `[N / n, n, K / k, k]` and each block's largest size, the codes and the scales of `dtype`."""
