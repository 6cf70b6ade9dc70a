"""One matrix of a layer's experts, between a checkpoint's tensors and the two that its module holds."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsemesh.hf.experts.forward import NAME
from sparsemesh.hf.experts.packed import SCALES, Packing, as_held
from sparsemesh.hf.quantized.stored import Checkpoint, Stored
from sparsemesh.moe.quantized.formats import FORMATS, FP8
from sparsemesh.moe.quantized.rounding import quantize


class Source(NamedTuple):
    """Where a matrix lies in a checkpoint."""

    parts: list[list[Stored]]
    """Gate and up, or the whole. Each has a weight for every expert, or one for all."""
    is_stacked: bool
    is_flipped: bool
    """Whether it is stored `[K, N]`."""
    shares_scales: bool = False
    """Whether each expert's part has codes of its own, and one tensor has the scales of the whole matrix."""

    @property
    def is_quantized(self) -> bool:
        """Once it is checked, all its weights are, or none."""
        return self.parts[0][0].scales is not None

    @property
    def of_scales(self) -> "Source":
        """Where its scales lie."""
        return Source([self.parts[0][:1]], True, self.is_flipped) if self.shares_scales else self


class Matrix(NamedTuple):
    """A matrix that its module holds packed."""

    name: str
    """Of its parameter, in the model."""
    packing: Packing
    grid: tuple[int, ...]
    """The shape of its scales."""
    source: Source | None
    """None if only transformers' converter knows how to put it together."""

    def empty(self, count: int, device: Any) -> tuple[Tensor, Tensor]:
        """Room for the data and the scales of so many experts."""
        format, (_, rows, columns), data_dtype, scale_dtype, _ = self.packing
        data = torch.empty(count, rows, FORMATS[format].data_columns(columns), dtype=data_dtype, device=device)
        return data, torch.empty(count, *self.grid[1:], dtype=scale_dtype, device=device)


def to_be_quantized(name: str, like: Tensor, source: Source | None, checkpoint: Checkpoint) -> Matrix:
    """For a matrix that is stored in 16 or 32 bits. `like` is `[E, N, K]` on the meta device."""
    made = quantize(like, checkpoint.scheme.format, block=checkpoint.scheme.block[1])
    packing = Packing(made.format, tuple(like.shape), made.data.dtype, made.scales.dtype)
    return Matrix(name, packing, tuple(made.scales.shape), source)


def as_stored(name: str, shape: tuple[int, ...], source: Source, checkpoint: Checkpoint) -> Matrix:
    """For a matrix of `[E, N, K]` that is stored quantized."""
    weights = [each for part in source.parts for each in part]
    dtypes = {(checkpoint.dtype(each.data), checkpoint.dtype(each.scales)): each for each in weights}
    if len(dtypes) > 1:
        first, second, *_ = (f"{each.data} is {data} with {scales} scales" for (data, scales), each in dtypes.items())
        raise checkpoint.refusal(f"{name} needs one format, but the checkpoint's {first}, and its {second}")
    ((data_dtype, scale_dtype),), (format, (height, width)) = dtypes, checkpoint.format_of(weights[0])
    if format == FP8.name and scale_dtype.itemsize == 2:
        scale_dtype = torch.float32
    (count, rows, columns), parts = shape, len(source.of_scales.parts)
    packing = Packing(format, shape, data_dtype, scale_dtype, is_pair=parts > 1 and rows // parts % height != 0)
    return Matrix(name, packing, (count, parts * -(-(rows // parts) // height), -(-columns // width)), source)


@torch.no_grad()
def read(
    matrix: Matrix, checkpoint: Checkpoint, tensors: Mapping[str, Any], convert: Callable[[str], Tensor],
    experts: Sequence[int], device: Any,
) -> dict[str, Tensor]:  # fmt: skip
    """Some experts' data and scales, as a module holds them. Only those are read, one at a time.

    Args:
        matrix: What to read.
        checkpoint: Where from.
        tensors: Its tensors, or slices of safetensors files.
        convert: Gives a matrix that has no source as `[E, N, K]`.
        experts: Their indices.
        device: Where to.
    """
    data, scales = matrix.empty(len(experts), device)
    source, scheme = matrix.source, checkpoint.scheme
    whole = convert(matrix.name) if source is None and not data.is_meta else None
    for place, expert in enumerate(() if data.is_meta else experts):
        if source is not None and source.is_quantized:
            for index, where, out in ((1, source, data[place]), (2, source.of_scales, scales[place])):
                pieces = _pieces(where, tensors, expert, index)
                for part, piece in zip(out.chunk(len(where.parts)), pieces, strict=True):
                    part.copy_(piece.reshape(part.shape))
            _check_sizes(matrix, source, tensors, expert)
            continue
        if source is None:
            assert whole is not None
            weight = whole[expert].to(device)
        else:
            weight = torch.cat([each.to(device) for each in _pieces(source, tensors, expert, 1)])
        # `quantize` gives a float16 weight float16 scales, and any other bfloat16 ones.
        weight = weight.to(torch.float16 if scales.dtype == torch.float16 else torch.float32).contiguous()
        try:
            made = quantize(weight[None], scheme.format, block=scheme.block[1])
        except ValueError as error:
            raise ValueError(f"expert {expert} of {matrix.name} is not finite, so it cannot be quantized") from error
        data[place], scales[place] = made.data[0], made.scales[0]
    return {matrix.name: as_held(data), matrix.name + SCALES: as_held(scales)}


def _pieces(source: Source, tensors: Mapping[str, Any], expert: int, index: int) -> Iterator[Tensor]:
    """One expert's data or scales, by their `index` in `Stored`, in each part."""
    for part in source.parts:
        piece = tensors[str(part[0][index])][expert] if source.is_stacked else tensors[str(part[expert][index])][...]
        yield piece.T if source.is_flipped else piece


def _check_sizes(matrix: Matrix, source: Source, tensors: Mapping[str, Any], expert: int) -> None:
    _, rows, columns = matrix.packing.shape
    expected = [rows // len(source.parts), columns]
    for key in () if source.is_stacked else (part[expert].sizes for part in source.parts):
        if key is not None and (found := tensors[key][...].tolist()) != expected:
            raise ValueError(f"the checkpoint's {key} says {found}, and the model needs {expected}")


def write(matrix: Matrix, checkpoint: Checkpoint, name: str, held: Tensor) -> Iterator[tuple[str, Tensor]]:
    """The checkpoint's tensors for one of the two that the module holds. They may be saved in different shards."""
    is_data, source, packing = name == matrix.name, matrix.source, matrix.packing
    whole = held.view(packing.data_dtype if is_data else packing.scale_dtype)
    if source is None or checkpoint.scheme.method == NAME:
        # No matrix has this shape, so transformers refuses it unless it has our loader.
        yield name, whole.flatten(1) if is_data else whole
        return
    source = source if is_data else source.of_scales
    for part, rows in zip(source.parts, whole.chunk(len(source.parts), 1), strict=True):
        for weight, piece in zip(part, [rows] if source.is_stacked else rows, strict=True):
            key, piece = weight.data if is_data else str(weight.scales), piece.mT if source.is_flipped else piece
            yield key, piece.to(checkpoint.dtype(key)).reshape(checkpoint.headers[key].shape)
            if is_data and weight.sizes:
                sizes = [*piece.shape[:-1], packing.shape[2]]
                yield weight.sizes, torch.tensor(sizes, dtype=checkpoint.dtype(weight.sizes), device="cpu")
