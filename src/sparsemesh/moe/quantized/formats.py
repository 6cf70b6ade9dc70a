"""The formats: how each lays out its codes and scales, and what they stand for."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

E8M0 = (torch.uint8, torch.float8_e8m0fnu)
"""A byte s stands for 2 ** (s - 127). Checkpoints give it either dtype."""
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# The NormalFloat of QLoRA (Dettmers et al., 2023), with the float32 values that bitsandbytes gives it.
_NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip


class Format(NamedTuple):
    """A weight is the value of its code, times the scale of its block. Codes follow each other along a row."""

    name: str
    bits: int
    data_dtypes: tuple[torch.dtype, ...]
    scale_dtypes: tuple[torch.dtype, ...]
    blocks: tuple[tuple[int, int], ...]
    """The rows and columns that may share a scale. `quantize` takes the first by default."""
    codebook: tuple[float, ...] = ()
    """The value of each 4-bit code."""
    high_first: bool = False
    """Whether a byte's high nibble is the earlier column."""

    def data_columns(self, columns: int) -> int:
        """Elements of `data` in a row of so many weights."""
        return -(-columns * self.bits // (8 * self.data_dtypes[0].itemsize))

    def find_block(self, rows: int, columns: int, grid: Sequence[int]) -> tuple[int, int] | None:
        """The block that gives a matrix this `grid` of scales. If two do, both mean the same."""
        for height, width in self.blocks:
            if grid[0] == -(-rows // height) and grid[1] == -(-columns // width):
                return height, width
        return None


FP8 = Format("fp8", 8, (torch.float8_e4m3fn,), (torch.float32, *E8M0), ((128, 128), (32, 32)))
MXFP4 = Format("mxfp4", 4, (torch.uint8, torch.int8), E8M0, ((1, 32),), (*_E2M1, *(-each for each in _E2M1)))
INT4 = Format(
    "int4", 4, (torch.int32,), (torch.bfloat16, torch.float16, torch.float32), ((1, 32), (1, 128)), tuple(range(-8, 8))
)
NF4 = Format("nf4", 4, (torch.uint8,), (torch.float32,), ((1, 64),), _NF4, high_first=True)
FORMATS = {each.name: each for each in (FP8, MXFP4, INT4, NF4)}
BY_DTYPES = {
    (data, scale): each for each in FORMATS.values() for data in each.data_dtypes for scale in each.scale_dtypes
}
"""No two formats share the dtypes of both `data` and `scales`, so an operator needs only the tensors."""


def format_named(name: str) -> Format:
    """For a user's argument."""
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(map(repr, FORMATS))}; got {name!r}")
    return FORMATS[name]


def scale_values(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The numbers that stored scales stand for."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).to(dtype)


def decode(data: Tensor, scales: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    """One expert's `[N, K]`. Each product is taken in float32, or in float64 if that is asked for, and rounded once."""
    found, wide = BY_DTYPES[data.dtype, scales.dtype], torch.promote_types(dtype, torch.float32)
    if found.codebook:
        nibbles = [(byte % 16, byte // 16)[:: -1 if found.high_first else 1] for byte in range(256)]
        pairs = torch.tensor([[found.codebook[code] for code in each] for each in nibbles], dtype=wide, device="cpu")
        codes = data.view(torch.uint8).int()
        values = pairs.to(data.device).index_select(0, codes.flatten()).view(len(data), -1)[:, :columns]
    else:
        values = data.to(wide)
    block = found.find_block(len(data), columns, scales.shape)
    assert block is not None
    factors = scale_values(scales, wide).repeat_interleave(block[0], 0)[: len(data)]
    return (values * factors.repeat_interleave(block[1], 1)[:, :columns]).to(dtype)
