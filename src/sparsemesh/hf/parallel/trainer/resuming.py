"""Saving, and resuming from whatever one device could go on from. Of a whole state, only rank 0 is given anything."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict
from transformers.trainer import OPTIMIZER_NAME, TRAINER_STATE_NAME

from sparsemesh.core.notices import warn_once
from sparsemesh.hf.experts.adapters import wrappers_in
from sparsemesh.hf.parallel.saving import waiting_for_rank_0
from sparsemesh.hf.parallel.trainer.accelerator import is_ours, saves_as
from sparsemesh.hf.parallel.trainer.sizes import check_sizes


def _factors(model: nn.Module) -> dict[str, Tensor]:
    """Those on the experts. Spread, they have a dimension for the experts, which PEFT's own shapes fold in."""
    sides = (getattr(wrapper, side) for wrapper in wrappers_in(model) for side in ("lora_A", "lora_B"))
    factors = {each for side in sides for each in side.parameters()}
    return {name: each for name, each in model.named_parameters() if each in factors}


def _shaped_like(own: Tensor | None, stored: Any) -> Any:
    is_refolded = own is not None and isinstance(stored, Tensor) and {own.dim(), stored.dim()} == {2, 3}
    return stored.reshape(own.shape) if own is not None and is_refolded and own.numel() == stored.numel() else stored


def _difference(model: nn.Module, stored: dict[str, Any]) -> str | None:
    """The first thing that keeps a stored state from being the model's. It need not have what is frozen."""
    own: dict[str, Any] = state_dict.get_model_state_dict(model)
    for name, each in stored.items():
        if name not in own:
            return f"has {name}, which the model lacks"
        if isinstance(each, Tensor) and each.shape != own[name].shape:
            return f"has {name} of shape {tuple(each.shape)}, and the model's is {tuple(own[name].shape)}"
    learning = state_dict.get_model_state_dict(model, options=state_dict.StateDictOptions(ignore_frozen_params=True))
    return next((f"lacks {name}" for name in learning if name not in stored), None)


def _set_model(stock: Callable[..., Any], model: nn.Module, stored: dict[str, Any], **options: Any) -> Any:
    factors = _factors(model)
    stored = {name: _shaped_like(factors.get(name), each) for name, each in stored.items()}
    dist.broadcast_object_list(difference := [_difference(model, stored)], src=0)
    if difference[0]:
        raise ValueError(
            f"resume_from_checkpoint: the checkpoint {difference[0]}; resume with the model and the adapter's "
            "settings that wrote it, or start a new run"
        )
    return stock(model, stored, **options)


def _set_optimizer(stock: Callable[..., Any], model: nn.Module, optimizer: Any, stored: Any, **options: Any) -> Any:
    """What has had no gradient, such as a vision tower on text, has no state. torch would insist on one."""
    if stored:
        factors, states = _factors(model), stored["state"]
        for name in (name for group in stored["param_groups"] for name in group["params"]):
            states[name] = {key: _shaped_like(factors.get(name), each) for key, each in states.get(name, {}).items()}
    return stock(model, optimizer, stored, **options)


def _is_whole(checkpoint: Path) -> bool:
    """Trainer writes in place, and its own state last."""
    try:
        json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())
    except (FileNotFoundError, json.JSONDecodeError):
        return False
    return True


def _newest_whole(folder: Path) -> Path:
    steps = (each.name.removeprefix("checkpoint-") for each in folder.glob("checkpoint-*"))
    for step in sorted(filter(str.isdecimal, steps), key=int, reverse=True):
        checkpoint = folder / f"checkpoint-{step}"
        if _is_whole(checkpoint):
            return checkpoint
        warn_once(f"{checkpoint} is passed over, since its run stopped while it was being written")
    raise ValueError(f"resume_from_checkpoint is True, and {folder} has no whole checkpoint; leave it out")


def train(stock: Callable[..., Any], trainer: Any, resume_from_checkpoint: Any = None, *rest: Any, **named: Any) -> Any:
    """Trainer would take the newest checkpoint even if it is unfinished, as after a kill."""
    if resume_from_checkpoint and is_ours(trainer.accelerator):
        if resume_from_checkpoint is True:
            resume_from_checkpoint = str(_newest_whole(Path(trainer.args.output_dir)))
        if trainer.is_fsdp_enabled and Path(resume_from_checkpoint, OPTIMIZER_NAME).exists():
            raise ValueError(
                f"resume_from_checkpoint: {resume_from_checkpoint} was saved without fsdp=True, and its optimizer's "
                "state does not load with it; resume it as it was trained, or start a new run from its weights"
            )
        check_sizes(trainer, Path(resume_from_checkpoint))
    return stock(trainer, resume_from_checkpoint, *rest, **named)


def save_model(stock: Callable[..., Any], trainer: Any, *rest: Any, **named: Any) -> Any:
    """Every rank waits for the files. If one went on and died, the launcher would kill rank 0 as it writes."""
    if not (is_ours(accelerator := trainer.accelerator) and saves_as(trainer, "FULL_STATE_DICT")):
        return stock(trainer, *rest, **named)  # It gathers nothing, so one rank may have called it alone.
    with waiting_for_rank_0():
        stock(trainer, *rest, **named)
    accelerator.wait_for_everyone()  # Rank 0 may host the store, and must not exit before all have read it.


def load_state(stock: Callable[..., Any], plugin: Any, accelerator: Any, *rest: Any, **named: Any) -> Any:
    """In the place of `load_fsdp_model` and of `load_fsdp_optimizer`."""
    if not is_ours(accelerator):
        return stock(plugin, accelerator, *rest, **named)
    with mock.patch.multiple(
        state_dict,
        set_model_state_dict=partial(_set_model, state_dict.set_model_state_dict),
        set_optimizer_state_dict=partial(_set_optimizer, state_dict.set_optimizer_state_dict),
    ):
        return stock(plugin, accelerator, *rest, **named)
