"""Tensors that a program puts on a CUDA device go to the CPU."""

import io
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils._device
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sparsemesh.sim.compute.memory import Memory
from sparsemesh.sim.compute.shapes import Shapes, has_values, needs_values, tensors_in
from sparsemesh.sim.engine import Task
from sparsemesh.sim.source import is_users

AS_GPU = torch.device("cpu")
"""The `.device` of a tensor that the program put on the GPU. Only its identity tells it from any other CPU."""
AS_GPU_TYPE = "".join(["c", "pu"])
"""The same for the `device_type` of a mesh."""

_GETS_DEVICE = vars(torch._C.TensorBase)["device"].__get__
_HIDDEN_READS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__format__)
"""These do not pass through an op."""
_READS = (*_HIDDEN_READS, Tensor.item, Tensor.cpu, Tensor.__bool__, Tensor.__int__, Tensor.__float__)
_EXPORTS = (*_HIDDEN_READS, Tensor.__repr__, Tensor.__dlpack__, Tensor.untyped_storage)
"""Saving and pickling ask for the storage."""
_REBINDS = tuple(vars(torch._C.TensorBase)[name].__set__ for name in ("data", "grad"))
_AUTOCAST_TO_FLOAT32 = {
    *("exp", "expm1", "log", "log2", "log10", "log1p", "pow", "__pow__", "rsqrt", "reciprocal", "softplus"),
    *("sum", "cumsum", "cumprod", "logsumexp", "norm", "softmax", "log_softmax", "layer_norm", "group_norm"),
}


def is_cuda(device: object) -> bool:
    """A bare number means a GPU."""
    if isinstance(device, torch.device):
        return device.type == "cuda" or device is AS_GPU
    return (device.startswith("cuda") or device is AS_GPU_TYPE) if isinstance(device, str) else type(device) is int


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, or a plain tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def has_all_values(obj: object) -> bool:
    """Tensors may lie within any object, such as a module, so they are found as saving would find them."""
    found = []

    class Search(pickle.Pickler):
        def persistent_id(self, part: object) -> int | None:
            if not isinstance(part, Tensor):
                return None
            found.append(has_values(local(part)))
            return len(found)

    Search(io.BytesIO()).dump(obj)
    return all(found)


def _means_the_host(file: str) -> bool:
    """A library that names the CPU may mean the device that it was left with, unless it offloads a state dict."""
    return is_users(file) or file.endswith("_state_dict_utils.py")


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16) else value


class OnTheCpu(TorchFunctionMode):
    """A move to or from the GPU still copies, as the program may count on. It also guards the ways to read values."""

    def __init__(
        self, task: Task, memory: Memory, shapes: Shapes | None, on_read: Callable[[Tensor], None],
        on_rebind: Callable[[Tensor, Tensor], None],
    ) -> None:  # fmt: skip
        super().__init__()
        self._on_read, self._on_rebind = on_read, on_rebind
        self._task, self._memory, self._shapes = task, memory, shapes

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func == _GETS_DEVICE:
            return AS_GPU if self._is_on_gpu(args[0]) else func(*args)
        if func is torch.device or func is torch._C._nn._parse_to:
            return self._name_device(func, args, kwargs)
        if func is Tensor.cuda:
            return self._move(args, kwargs, to_gpu=True)
        if func is Tensor.to:
            target = kwargs.get("device", args[1] if len(args) > 1 else None)
            is_back = isinstance(target, str | torch.device) and str(target) == "cpu"
            if is_cuda(target) or (is_back and _means_the_host(sys._getframe(1).f_code.co_filename)):
                return self._move(args, kwargs, to_gpu=is_cuda(target))
        if func in (Tensor.pin_memory, Tensor.record_stream):
            return args[0] if func is Tensor.pin_memory else None
        if func in _REBINDS and isinstance(args[1], Tensor):
            self._on_rebind(*args)
        if func in _EXPORTS:
            self._on_read(args[0])
        if func in _READS:
            return self._read(func, args, kwargs)
        is_autocast = getattr(func, "__name__", "") in _AUTOCAST_TO_FLOAT32 and torch.is_autocast_enabled("cpu")
        if is_autocast and kwargs.get("dtype") is None and "out" not in kwargs:
            args, kwargs = [*map(_widened, args)], {name: _widened(value) for name, value in kwargs.items()}
        return self._make(func, args, kwargs)

    def _is_on_gpu(self, tensor: Tensor) -> bool:
        tensor = local(tensor)
        found = self._memory.find(tensor) if torch._C._has_storage(tensor) else None
        return found is not None and found.is_on_gpu

    def mark(self, result: Any, is_on_gpu: bool) -> Any:
        """Record where the program believes that some tensors are."""
        for tensor in tensors_in(result):
            if tensor.layout == torch.strided and (found := self._memory.find(local(tensor))):
                found.is_on_gpu = is_on_gpu
        return result

    def _name_device(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if args and (args[0] is AS_GPU or args[0] is AS_GPU_TYPE):
            return AS_GPU if func is torch.device else (AS_GPU, *func(*args, **kwargs)[1:])
        return func(*(f"cuda:{each}" if type(each) is int and each is args[0] else each for each in args), **kwargs)

    def _make(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        device = kwargs.get("device")
        if "pin_memory" in kwargs:
            kwargs = kwargs | {"pin_memory": False}
        if device is None and torch.utils._device.CURRENT_DEVICE is AS_GPU:
            device = AS_GPU if func in torch.utils._device._device_constructors() else None
        if is_cuda(device):
            return self.mark(func(*args, **kwargs | {"device": AS_GPU}), True)
        return func(*args, **kwargs)

    def _move(self, args: Sequence[Any], kwargs: dict[str, Any], to_gpu: bool) -> Any:
        given = [*args[2:], *kwargs.values()]
        dtype = next((each for each in given if isinstance(each, torch.dtype)), None)
        layout = kwargs.get("memory_format", torch.preserve_format)
        copy = kwargs.get("copy", False) or self._is_on_gpu(args[0]) != to_gpu
        return self.mark(args[0].to("cpu", dtype, copy=copy, memory_format=layout), to_gpu)

    def _read(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        tensor = args[0]
        if self._is_on_gpu(tensor):
            self._task.host_waits(self._task.stream.tail)
        if func is Tensor.cpu:
            return self._move(args, kwargs, to_gpu=False)
        if self._shapes is None or func not in _HIDDEN_READS or has_values(local(tensor)):
            return func(*args, **kwargs)
        if func is Tensor.__format__:
            is_number = tensor.dim() == 0 and tensor.is_floating_point()
            return (
                format(self._shapes.read(tensor), args[1]) if is_number else f"tensor(..., size={tuple(tensor.shape)})"
            )
        if func is Tensor.tolist:
            value: Any = self._shapes.read(tensor)
            for size in reversed(tensor.shape):
                value = [value] * size
            return value
        raise needs_values("a NumPy array")
