"""Checks of arguments that several ops take. Each error names the argument and the cure."""

from collections.abc import Sequence
from numbers import Integral, Real

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def is_autocasting(device: torch.device) -> bool:
    """Whether autocast is on for a device. The meta device has none."""
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def check_flag(name: str, value: bool) -> None:
    """It must be True or False, and not only behave as one."""
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {type(value).__name__}")


def whole_number(name: str, value: int, least: int, most: int = 2**31 - 1) -> int:
    """NumPy's integers are taken too."""
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, Integral)):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if not least <= value <= most:
        raise ValueError(f"{name} must be from {least} to {most}, got {value}")
    return value if isinstance(value, (int, torch.SymInt)) else int(value)


def positive_number(name: str, value: float, most: float = 1e30) -> float:
    """One that float32 holds with room to spare."""
    if isinstance(value, bool) or not isinstance(value, (float, int, torch.SymFloat, Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not 1e-30 <= value <= most:
        raise ValueError(f"{name} must be positive, from 1e-30 to {most:g}, got {value}")
    return float(value)


def check_tensor(name: str, tensor: Tensor, device: torch.device | None = None) -> None:
    """It must be a tensor, and on `device` if one is given."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but must be with the others, on {device}: move it there")


def check_integers(name: str, tensor: Tensor, device: torch.device) -> None:
    """It must also be int32 or int64."""
    check_tensor(name, tensor, device)
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, got {tensor.dtype}: cast it")


def integers(name: str, tensor: Tensor, each: str, shape: Sequence[int], device: torch.device) -> Tensor:
    """The tensor, in a shape that broadcasts to `shape`."""
    check_integers(name, tensor, device)
    # A broadcast from the left would give each sequence's number to a row of every sequence whenever the sizes agree.
    sizes = zip(tensor.shape, shape, strict=False)
    # Under `torch.compile`, `in` does not find a number among symbolic sizes.
    if tensor.dim() == len(shape) and all(size == 1 or size == full for size, full in sizes):
        return tensor
    if tensor.numel() == 1:
        return tensor.reshape(())
    raise ValueError(
        f"{name} must be {list(shape)}, one entry for each {each}, got {list(tensor.shape)}: "
        "give it every dimension, with size 1 where an entry is shared"
    )


def check_shape(name: str, tensor: Tensor, **sizes: int | None) -> None:
    """None allows any size."""
    shape = tensor.shape
    fits = len(shape) == len(sizes)
    for found, size in zip(shape, sizes.values(), strict=False):  # Quicker than `all`, and every call comes here.
        fits = fits and (size is None or found == size)
    if not fits:
        pattern = ", ".join(side if size is None else f"{side}={size}" for side, size in sizes.items())
        raise ValueError(f"{name} must be [{pattern}], got {list(tensor.shape)}: reshape or transpose it")


def check_floats(name: str, tensor: Tensor, device: torch.device | None, **sizes: int | None) -> None:
    """It must be a tensor of floats, with these sizes."""
    check_tensor(name, tensor, device)
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{name} must be bfloat16, float16, float32 or float64, got {tensor.dtype}: cast it")
    check_shape(name, tensor, **sizes)


def in_one_dtype(q: Tensor, **others: Tensor) -> list[Tensor]:
    """The operands of attention, cast if autocast is on. If it is off, all must have q's dtype."""
    tensors = [q, *others.values()]
    if is_autocasting(q.device) and all(each.dtype != torch.float64 for each in tensors):
        dtype = torch.get_autocast_dtype(q.device.type)
        return [each.to(dtype) for each in tensors]
    for name, each in others.items():
        if each.dtype != q.dtype:
            raise TypeError(f"{name} must be {q.dtype} like q, got {each.dtype}: cast it, or use torch.autocast")
    return tensors
