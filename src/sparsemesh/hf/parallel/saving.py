"""`save`: a checkpoint for stock transformers, from a model whose parameters are DTensors."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from sparsemesh.hf.experts.adapters import in_stored_shapes, saves_only_adapters, without_adapter_layers
from sparsemesh.hf.experts.forward import experts_of
from sparsemesh.hf.parallel.folders import replace_checkpoint
from sparsemesh.hf.parallel.shards import mesh_device
from sparsemesh.hf.parallel.streaming import forget_dequantizing

_LONGEST_WRITE = timedelta(days=1)
_SPREAD = "_sparsemesh_spread"


@torch.no_grad()
def save(model: Any, folder: str | os.PathLike[str], **options: Any) -> None:
    """Write a checkpoint that stock `from_pretrained` opens. Every rank calls this together, and rank 0 writes.

    However it is stopped, the folder holds all of its old checkpoint or all of the new one, and its other files. A
    device holds one whole tensor at a time, and rank 0's host all of them. `options` go to `save_pretrained`. Of a
    model with adapters, it writes those, for stock PEFT.

    Raises:
        ValueError: The model has no weights yet, or has adapters that its `save_pretrained` does not know of.
        OSError: On every rank, if rank 0 could not write.
    """
    is_writer, state, gathered = dist.get_rank() == 0, model.state_dict(keep_vars=True), dict[int, Tensor]()
    if empty := next((name for name, tensor in state.items() if tensor.is_meta), None):
        raise ValueError(f"model's {empty} is on the meta device, so there is nothing to save; call load first")
    if "state_dict" in options:
        raise TypeError("save gathers the model's own state; leave state_dict out")
    if options.get("push_to_hub"):
        options.setdefault("repo_id", Path(folder).name)
    if saves_only_adapters(getattr(model, "_orig_mod", model)):
        state = _without_frozen_experts(model, state)
    else:
        state = without_adapter_layers(model, state)
    for tensor in {id(tensor): tensor for tensor in state.values()}.values():  # Tied weights stay one tensor.
        whole = _gather(tensor) if isinstance(tensor, DTensor) else tensor
        if is_writer:
            gathered[id(tensor)] = whole.detach().cpu()
    failure: list[str | None] = [None]
    with waiting_for_rank_0():
        if is_writer:
            try:
                # `torch.compile` puts this into the names of what it wraps.
                whole_state = {name.replace("_orig_mod.", ""): gathered[id(tensor)] for name, tensor in state.items()}
                write = partial(model.save_pretrained, state_dict=in_stored_shapes(model, whole_state), **options)
                with _uncompiled(model):
                    replace_checkpoint(Path(folder), write, options.get("variant"))
            except Exception as error:  # The other ranks are waiting to hear.
                failure = [f"{type(error).__name__}: {error}"]
    dist.broadcast_object_list(failure, src=0)
    if failure[0]:
        raise OSError(f"rank 0 could not save to folder {str(folder)!r} ({failure[0]})")


@contextmanager
def waiting_for_rank_0() -> Iterator[None]:
    """All ranks enter, and none leaves before rank 0. A collective would run into the group's timeout."""
    store, key = dist.distributed_c10d._get_default_store(), [f"sparsemesh-saved-{uuid.uuid4().hex}"]
    dist.broadcast_object_list(key, src=0)
    try:
        yield
    finally:
        if dist.get_rank() == 0:
            store.set(key[0], "")
    store.wait(key, _LONGEST_WRITE)


@contextmanager
def _uncompiled(model: nn.Module) -> Iterator[None]:
    """PEFT picks an adapter's tensors by its modules' names, and would leave out those of a compiled layer."""
    children = [(parent, *each) for parent in model.modules() for each in parent._modules.items()]
    try:
        for parent, name, child in children:
            parent._modules[name] = getattr(child, "_orig_mod", child)
        yield
    finally:
        for parent, name, child in children:
            parent._modules[name] = child


def _without_frozen_experts(model: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """They are most of the model, and no part of an adapter unless PEFT has made a copy to train."""
    matrices = {id(each) for module in experts_of(model) for each in module.parameters() if each.dim() == 3}
    return {name: each for name, each in state.items() if id(each) not in matrices or "modules_to_save" in name}


def _gather(tensor: DTensor) -> Tensor:
    """NCCL cannot reach a shard that FSDP2 keeps on the host."""
    on_device: Any = tensor.detach().to(mesh_device(tensor))
    whole: Tensor = on_device.full_tensor()
    return whole


def guard_saving(model: nn.Module) -> None:
    """`save_pretrained` would write the config and delete old shards, and only then fail on the first DTensor."""
    _wrap_save_pretrained()
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            setattr(module, _SPREAD, True)


@cache
def _wrap_save_pretrained() -> None:
    base: Any = PreTrainedModel
    stock = base.save_pretrained

    @wraps(stock)
    def save_pretrained(model: Any, *arguments: Any, **options: Any) -> Any:
        if hasattr(model, _SPREAD):  # Trainers gather the state themselves, and call this on one rank.
            state = options.get("state_dict", arguments[2] if len(arguments) > 2 else None)
            if any(isinstance(each, DTensor) for each in (model.state_dict() if state is None else state).values()):
                raise ValueError(
                    "save_pretrained cannot gather a model that is spread over ranks; "
                    "call sparsemesh.hf.save(model, folder) on every rank"
                )
            forget_dequantizing(model)
        return stock(model, *arguments, **options)

    base.save_pretrained = save_pretrained
