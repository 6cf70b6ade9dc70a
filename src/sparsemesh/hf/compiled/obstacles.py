"""What keeps a layer from being compiled: removing what we can, and naming the rest."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as everywhere

from sparsemesh.hf.experts.adapters import other_release

_KINDS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_KNOWN = ("sparsemesh.", "transformers.utils.output_capturing", "torch.distributed.")


def _is_known(hook: object) -> bool:
    function = hook.func if isinstance(hook, partial) else hook
    return str(getattr(function, "__module__", None)).startswith(_KNOWN)


def _parametrizes(module: nn.Module) -> bool:
    """Whether Dynamo would follow PEFT as it gives a module a new class. `torch.compiler.disable` keeps it out."""
    if type(module).__name__ != "ParamWrapper" or getattr(module.forward, "_torchdynamo_disable", False):
        return False
    return getattr(module, "is_parametrizing", True)


def _device_hook(module: nn.Module) -> Any:
    """The one that accelerate gives every module of a model with a `device_map`."""
    return vars(module).get("_hf_hook")


def _only_moves(hook: Any, device: object) -> bool:
    return type(hook).__name__ == "AlignDevicesHook" and not hook.offload and hook.execution_device == device


def _drop_device_hooks(layer: nn.Module) -> bool:
    """Each would tie the graph to its layer. They do nothing where the layer's own has moved the inputs already."""
    inner = [each for each in layer.modules() if each is not layer and _device_hook(each)]
    device = getattr(_device_hook(layer), "execution_device", None)
    if not inner or not all(_only_moves(_device_hook(each), device) for each in (layer, *inner)):
        return False
    from accelerate.hooks import remove_hook_from_module  # type: ignore[import-untyped]

    for module in inner:
        remove_hook_from_module(module)
        if getattr(vars(module).get("forward"), "__func__", None) is type(module).forward:
            del module.forward
    return True


def clear_obstacles(layer: nn.Module) -> bool:
    """Make its modules traceable, and say whether that changed anything. Adapters may have come after `patch`."""
    if _drop_device_hooks(layer):
        return True
    if other_release():
        return False
    from sparsemesh.hf.compiled.peft_router import take_over

    return take_over(layer)


def find_obstacle(layer: nn.Module) -> str | None:
    """Why this call should run as it is, if so.

    Dynamo would trace a user's hook. One that counts or collects would then be compiled anew at every call.
    """
    if torch._C._len_torch_dispatch_stack():
        return "a TorchDispatchMode is active, as under selective checkpointing"
    if any(getattr(everywhere, f"_global{kind}") for kind in _KINDS):
        return "a hook is registered for all modules"
    for name, module in layer.named_modules():
        if not name:  # The layer's own hooks run outside the graph.
            continue
        if _device_hook(module):
            return "device_map offloads it, or puts it on several devices"
        if _parametrizes(module):
            return "PEFT adds an adapter to a copy of one of its parameters at every call"
        if not all(_is_known(hook) for kind in _KINDS for hook in getattr(module, kind).values()):
            return "a module inside it has a hook; remove that, or put it on the layer"
    return None
