"""The functions that accelerate and transformers' tensor parallelism put around a module's `forward`."""

from types import CellType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Replicate


def _parallel_cells(module: nn.Module) -> dict[str, CellType]:
    """What the wrapper of tensor parallelism has closed over, if the module has one."""
    forward = vars(module).get("forward")
    if forward is None or getattr(forward, "__name__", None) != "tp_forward":
        return {}
    return dict(zip(forward.__code__.co_freevars, forward.__closure__, strict=True))


def is_tensor_parallel(module: nn.Module) -> bool:
    """Whether transformers runs it on a shard of its parameters."""
    return "original_forward" in _parallel_cells(module)


def has_other_forward(module: nn.Module) -> bool:
    """Whether calling it runs anything but its class's `forward`, in wrappers that we know."""
    if "forward" not in vars(module):
        return False
    if is_tensor_parallel(module):
        inner = _parallel_cells(module)["original_forward"].cell_contents
    else:
        inner = vars(module).get("_old_forward", module.forward)
    return getattr(inner, "__func__", None) is not type(module).forward


def rebind(module: nn.Module) -> None:
    """After its class has changed. A wrapper keeps the method that it wrapped."""
    forward = MethodType(type(module).forward, module)
    if is_tensor_parallel(module):
        _parallel_cells(module)["original_forward"].cell_contents = forward
    elif "_old_forward" in vars(module):
        vars(module)["_old_forward"] = forward
    else:
        vars(module).pop("forward", None)


def summing_gradients(x: Tensor, linear: Any) -> Tensor:
    """`x`, as a tensor-parallel `linear` would take it in: backward adds up the ranks' gradients."""
    mesh = _parallel_cells(linear)["mesh"].cell_contents
    return DTensor.from_local(x, mesh, [Replicate()], run_check=False).to_local(grad_placements=[Partial()])
