"""Remembering how an op lays out its results. torch's own cache for fake tensors takes several times as long."""

from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

_MOST_REMEMBERED = 2**16
_PLAIN = (int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


class _UnusualError(Exception):
    """Such a call is left to torch."""


class _Layout(NamedTuple):
    shape: Sequence[int]
    stride: Sequence[int]
    dtype: torch.dtype
    device: torch.device
    base: int | None
    """The input that it is a view of."""
    offset: int


class _Input(NamedTuple):
    """A result that is an input itself."""

    place: int


_known: dict[Hashable, object] = {}


def _described(value: object) -> object:
    if isinstance(value, Tensor):
        if value.layout != torch.strided or value.is_complex() or value.is_quantized:
            raise _UnusualError
        device = value.fake_device if isinstance(value, FakeTensor) else (value.device,)
        return value.shape, value.stride(), value.dtype, device, value.storage_offset(), value.untyped_storage().size()
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    if not isinstance(value, _PLAIN):
        raise _UnusualError
    return type(value), value


@cache
def _outs(func: Any) -> list[str]:
    """An op may resize these arguments."""
    return [each.name for each in func._schema.arguments if each.is_out]


def key_of(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Hashable | None:
    """All that the layout of an op's results depends on, or None if it may do more than write values."""
    if torch.Tag.inplace_view in func.tags or any(name in kwargs for name in _outs(func)):
        return None
    try:
        return func, _described(args), _described(list(kwargs.items())), torch.get_default_dtype()
    except _UnusualError:
        return None


def _shell(layout: _Layout) -> Tensor:
    return torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device="meta")


def _recipe(out: object, inputs: list[Tensor], storages: list[int]) -> object:
    if out is None:
        return None
    if type(out) in (list, tuple):
        return type(out)(_recipe(each, inputs, storages) for each in out)  # type: ignore[call-arg, attr-defined]
    if (place := next((place for place, tensor in enumerate(inputs) if tensor is out), None)) is not None:
        return _Input(place)
    if not isinstance(out, FakeTensor) or out.layout != torch.strided or out.is_complex():
        raise _UnusualError
    storage = out.untyped_storage()
    base = storages.index(id(storage)) if id(storage) in storages else None
    layout = _Layout(out.shape, out.stride(), out.dtype, out.fake_device, base, int(out.storage_offset()))
    needed = _shell(layout).untyped_storage().size() + layout.offset * out.element_size()
    if base is None:
        storages.append(id(storage))
        is_usual = needed == storage.size() and not layout.offset
    else:
        is_usual = base < len(inputs) and needed <= storage.size()
    if not is_usual:
        raise _UnusualError
    return layout


def remember(key: Hashable, out: object, inputs: list[Tensor]) -> None:
    """Keep what torch found, unless its results lie in memory in some unusual way."""
    storages = [id(tensor.untyped_storage()) for tensor in inputs]
    if len(set(storages)) < len(storages):  # It would not show which of them a result belongs to.
        return
    if len(_known) >= _MOST_REMEMBERED:
        _known.clear()
    try:
        _known[key] = _recipe(out, inputs, storages)
    except _UnusualError:
        return


def is_known(key: Hashable) -> bool:
    """Whether `recall` can answer."""
    return key in _known


def _made(recipe: Any, inputs: list[Tensor], mode: FakeTensorMode) -> Any:
    if isinstance(recipe, _Input):
        return inputs[recipe.place]
    if not isinstance(recipe, _Layout):
        return recipe and type(recipe)(_made(each, inputs, mode) for each in recipe)
    shell = _shell(recipe)
    if recipe.base is not None:
        shell.set_(inputs[recipe.base].untyped_storage(), recipe.offset, recipe.shape, recipe.stride)
    return FakeTensor(mode, shell, recipe.device)


def recall(key: Hashable, inputs: list[Tensor], mode: FakeTensorMode) -> Any:
    """New results for these inputs."""
    with torch._C._DisableTorchDispatch():
        return _made(_known[key], inputs, mode)
