"""Resuming from whatever checkpoint one device could go on from. Of a whole state, only rank 0 is given anything."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict
from transformers.trainer import OPTIMIZER_NAME, TRAINER_STATE_NAME

from sparsemesh.core.notices import warn_once
from sparsemesh.hf.experts.adapters import wrappers_in
from sparsemesh.hf.parallel.trainer.accelerator import is_ours


def _factors(model: nn.Module) -> dict[str, Tensor]:
    """Those on the experts. Spread, they have a dimension for the experts, which PEFT's own shapes fold in."""
    sides = (getattr(wrapper, side) for wrapper in wrappers_in(model) for side in ("lora_A", "lora_B"))
    factors = {each for side in sides for each in side.parameters()}
    return {name: each for name, each in model.named_parameters() if each in factors}


def _shaped_like(own: Tensor | None, stored: Any) -> Any:
    is_refolded = own is not None and isinstance(stored, Tensor) and {own.dim(), stored.dim()} == {2, 3}
    return stored.reshape(own.shape) if own is not None and is_refolded else stored


def _set_model(stock: Callable[..., Any], model: nn.Module, stored: dict[str, Any], **options: Any) -> Any:
    factors = _factors(model)
    return stock(model, {name: _shaped_like(factors.get(name), each) for name, each in stored.items()}, **options)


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
    return stock(trainer, resume_from_checkpoint, *rest, **named)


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
