"""`Trainer`'s steps: sharding a batch, and making the ranks' losses one device's."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any
from unittest import mock

import torch

from sparsemesh.hf.parallel.context.batch import shard_batch
from sparsemesh.hf.parallel.context.hooks import SHARD
from sparsemesh.hf.parallel.router_loss import weighing_pooled_loss
from sparsemesh.hf.parallel.trainer.accelerator import is_ours, mesh_of

_SHARDED_LOSSES = {("transformers", "Trainer.compute_loss"), ("trl", "SFTTrainer.compute_loss")}


def _has_known_loss(trainer: Any) -> bool:
    owner = type(trainer).compute_loss
    return not trainer.compute_loss_func and (owner.__module__.partition(".")[0], owner.__qualname__) in _SHARDED_LOSSES


def sums_over_tokens(trainer: Any) -> bool:
    """Whether a rank's loss is a sum over its tokens, over the count of all ranks' tokens. Then it may have none."""
    is_counted = trainer.args.average_tokens_across_devices and trainer.model_accepts_loss_kwargs
    return bool(is_counted and _has_known_loss(trainer) and hasattr(trainer.model, "generate"))


def gathering_whole(trainer: Any) -> AbstractContextManager[object]:
    """TRL gathers a sum from each rank. In a short batch accelerate would take them for rows, and drop some."""
    if not _has_known_loss(trainer):
        return nullcontext()
    return mock.patch.object(trainer.accelerator, "gather_for_metrics", trainer.accelerator.gather)


def _check_loss(trainer: Any) -> None:
    if trainer.label_smoother:  # It shifts the labels for the classes that it knows by name, and FSDP2 renames them.
        raise ValueError("label_smoothing_factor does not work with this ParallelismConfig; leave it out")
    if trainer.accelerator.parallelism_config.cp_enabled and not _has_known_loss(trainer):
        name = "compute_loss_func" if trainer.compute_loss_func else type(trainer).compute_loss.__qualname__
        raise ValueError(
            "under cp_size a rank has only its own tokens, which only the losses of Trainer and SFTTrainer allow for; "
            f"give cp_size=1 for {name}"
        )


def scaled_loss(
    stock: Callable[..., Any], trainer: Any, model: Any, inputs: Any, return_outputs: bool = False,
    num_items_in_batch: Any = None,
) -> Any:  # fmt: skip
    """Trainer takes a model's whole loss for a sum over this rank's tokens, and multiplies it by the count of ranks."""
    is_scaled = trainer.args.average_tokens_across_devices and trainer.model_accepts_loss_kwargs
    is_undone = is_ours(trainer.accelerator) and is_scaled and num_items_in_batch is not None
    with weighing_pooled_loss(model, 1 / trainer.accelerator.num_processes) if is_undone else nullcontext():
        return stock(trainer, model, inputs, return_outputs, num_items_in_batch)


def shard_inputs(stock: Callable[..., Any], trainer: Any, model: Any, inputs: Any) -> Any:
    """The mask stays a tensor, since TRL counts its tokens."""
    if not is_ours(accelerator := trainer.accelerator):
        return stock(trainer, model, inputs)
    _check_loss(trainer)
    if not accelerator.parallelism_config.cp_enabled:
        return partial(gathering_whole, trainer), inputs
    batch = shard_batch(inputs, mesh_of(accelerator))
    shard = batch["attention_mask"]
    own = torch.ones_like(batch["position_ids"].expand_as(batch["labels"])) if shard.own is None else shard.own
    return partial(gathering_whole, trainer), batch | {SHARD: shard, "attention_mask": own}
