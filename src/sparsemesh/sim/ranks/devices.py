"""Tensors that a program puts on a CUDA device go to the CPU."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sparsemesh.sim.compute.memory import Memory
from sparsemesh.sim.compute.shapes import Shapes, has_values, needs_values, tensors_in

_CPU = torch.device("cpu")
_BUILDS_A_DEVICE: tuple[Callable[..., Any], ...] = (torch.device, torch._C._nn._parse_to)


def is_cuda(device: object) -> bool:
    """A bare number means a GPU."""
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return device.startswith("cuda") if isinstance(device, str) else type(device) is int


def _local(tensor: Tensor) -> Tensor:
    return getattr(tensor, "_local_tensor", tensor)


class OnTheCpu(TorchFunctionMode):
    """A move to or from the GPU still copies, as the program may count on. It also guards the ways to read values."""

    def __init__(self, memory: Memory, shapes: Shapes | None) -> None:
        super().__init__()
        self._memory, self._shapes = memory, shapes

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _BUILDS_A_DEVICE:
            return func(*(f"cuda:{each}" if type(each) is int and each is args[0] else each for each in args), **kwargs)
        if func is Tensor.cuda or (func is Tensor.to and any(map(is_cuda, [*args[1:2], kwargs.get("device")]))):
            return self._to_gpu(args, kwargs)
        if func is Tensor.cpu and self._is_on_gpu(args[0]):
            return self._mark(args[0].clone(), False)
        if func in (Tensor.pin_memory, Tensor.record_stream):
            return args[0] if func is Tensor.pin_memory else None
        if self._shapes and func in (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__format__):
            return self._read(self._shapes, func, args, kwargs)
        if "pin_memory" in kwargs:
            kwargs = kwargs | {"pin_memory": False}
        if is_cuda(kwargs.get("device")):
            return self._mark(func(*args, **kwargs | {"device": _CPU}), True)
        return func(*args, **kwargs)

    def _is_on_gpu(self, tensor: Tensor) -> bool:
        found = self._memory.find(_local(tensor)) if tensor.layout == torch.strided else None
        return found is not None and found.is_on_gpu

    def _mark(self, result: Any, is_on_gpu: bool) -> Any:
        for tensor in tensors_in(result):
            if tensor.layout == torch.strided and (found := self._memory.find(_local(tensor))):
                found.is_on_gpu = is_on_gpu
        return result

    def _to_gpu(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        given = [*args[2:], *kwargs.values()]
        dtype = next((each for each in given if isinstance(each, torch.dtype)), None)
        layout = kwargs.get("memory_format", torch.preserve_format)
        copy = kwargs.get("copy", False) or not self._is_on_gpu(args[0])
        return self._mark(args[0].to(_CPU, dtype, copy=copy, memory_format=layout), True)

    def _read(self, shapes: Shapes, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """These do not pass through an op."""
        tensor = args[0]
        if has_values(_local(tensor)):
            return func(*args, **kwargs)
        if func is Tensor.__format__:
            is_number = tensor.dim() == 0 and tensor.is_floating_point()
            return format(shapes.read(tensor), args[1]) if is_number else f"tensor(..., size={tuple(tensor.shape)})"
        if func is Tensor.tolist:
            value: Any = shapes.read(tensor)
            for size in reversed(tensor.shape):
                value = [value] * size
            return value
        raise needs_values("a NumPy array")
