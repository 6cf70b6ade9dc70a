"""Two mistakes that torch lets a user make with a spread model: an optimizer that is older, and DDP around it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from weakref import WeakSet

from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from sparsemesh.hf.experts.forward import is_spread

_REPLACED = "_sparsemesh_replaced"
_checked: WeakSet[Optimizer] = WeakSet()


@contextmanager
def replacing_parameters(model: nn.Module) -> Iterator[None]:
    """Mark the parameters that leave the model in this block, and from now on look for both mistakes."""
    before = dict(model.named_parameters())
    yield
    after = set(model.parameters())
    for name, parameter in before.items():
        if parameter not in after:
            setattr(parameter, _REPLACED, name)
    _checked.clear()
    _watch()


@cache
def _watch() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_module_module_registration_hook(_before_wrapping)


def _before_step(optimizer: Optimizer, *_: object) -> None:
    if optimizer in _checked:
        return
    for parameter in (each for group in optimizer.param_groups for each in group["params"]):
        if hasattr(parameter, _REPLACED) and parameter.requires_grad and parameter.grad is None:
            raise ValueError(
                f"this optimizer holds a {getattr(parameter, _REPLACED)} that sharding has since replaced, so would "
                "never train it; make the optimizer after parallelize and fully_shard"
            )
    _checked.add(optimizer)


def _before_wrapping(parent: nn.Module, _: str, child: nn.Module | None) -> None:
    if not isinstance(parent, DistributedDataParallel) or child is None:
        return
    ignored = getattr(parent, "parameters_to_ignore", ())
    for name, parameter in child.named_parameters():
        owner = child.get_submodule(name.rpartition(".")[0])
        if isinstance(parameter, DTensor) and is_spread(owner) and name not in ignored:
            raise ValueError(
                "DDP takes every parameter to be the same on all ranks, and spread experts are not; "
                "call sparsemesh.hf.fully_shard(model, mesh) instead, and give Trainer fsdp=True"
            )
