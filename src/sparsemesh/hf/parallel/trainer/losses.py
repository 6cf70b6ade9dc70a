"""`Trainer`'s steps: sharding a batch, and making the ranks' losses one device's."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any
from unittest import mock

import torch

from sparsemesh.hf.parallel.context.batch import shard_batch
from sparsemesh.hf.parallel.context.hooks import SHARD
from sparsemesh.hf.parallel.router_loss import weighing_pooled_loss
from sparsemesh.hf.parallel.trainer.accelerator import is_ours, mesh_of

_SHARDED_LOSSES = {("transformers", "Trainer.compute_loss"), ("trl", "SFTTrainer.compute_loss")}


def _check_loss(trainer: Any) -> None:
    if trainer.label_smoother:  # It shifts the labels for the classes that it knows by name, and FSDP2 renames them.
        raise ValueError("label_smoothing_factor does not work with this ParallelismConfig; leave it out")
    owner = type(trainer).compute_loss
    is_known = (owner.__module__.partition(".")[0], owner.__qualname__) in _SHARDED_LOSSES
    if trainer.accelerator.parallelism_config.cp_enabled and (trainer.compute_loss_func or not is_known):
        raise ValueError(
            "under cp_size a rank has only its own tokens, which only the losses of Trainer and SFTTrainer allow for; "
            f"give cp_size=1 for {'compute_loss_func' if trainer.compute_loss_func else owner.__qualname__}"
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
        return nullcontext, inputs
    batch = shard_batch(inputs, mesh_of(accelerator))
    shard = batch["attention_mask"]
    own = torch.ones_like(batch["position_ids"].expand_as(batch["labels"])) if shard.own is None else shard.own
    return nullcontext, batch | {SHARD: shard, "attention_mask": own}


def _joint_loss(
    trainer: Any, stock: Callable[..., Any], model: Any, inputs: Any, return_outputs: bool = False,
    num_items_in_batch: Any = None,
) -> Any:  # fmt: skip
    """That of all the ranks' batches, on each. TRL's evaluation neither counts their tokens nor shards them."""
    if SHARD not in inputs:
        if num_items_in_batch is None:
            num_items_in_batch = trainer._get_num_items_in_batch([inputs], trainer.args.device)
        _, inputs = trainer._prepare_context_parallel_inputs(model, inputs)
    found = stock(model, inputs, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch)
    loss = trainer.accelerator.reduce(found[0] if return_outputs else found, "mean")
    return (loss, found[1]) if return_outputs else loss


def evaluate(
    stock: Callable[..., Any], trainer: Any, dataloader: Any, description: str,
    prediction_loss_only: bool | None = None, *rest: Any, **named: Any,
) -> Any:  # fmt: skip
    """Evaluate so that each batch has the loss and the weight that it has on one device."""
    arguments = trainer, dataloader, description, prediction_loss_only, *rest
    if not is_ours(accelerator := trainer.accelerator):
        return stock(*arguments, **named)
    is_loss_only = trainer.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
    if accelerator.parallelism_config.cp_enabled and not is_loss_only:
        raise ValueError(
            "under cp_size a rank has only its own tokens' logits; evaluate the loss alone, without compute_metrics "
            "or predict"
        )
    with ExitStack() as stack:

        def replace(owner: object, **members: Any) -> None:
            stack.enter_context(mock.patch.multiple(owner, create=True, **members))

        replace(trainer, compute_loss=partial(_joint_loss, trainer, trainer.compute_loss))
        replace(trainer, current_gradient_accumulation_steps=1)  # Given a count of tokens, TRL divides by it.
        if accelerator.parallelism_config.cp_enabled:
            replace(trainer, gather_function=partial(_gather_losses, accelerator))
            replace(accelerator, gather_for_metrics=accelerator.gather)  # Or a short batch drops some ranks' sums.
        return stock(*arguments, **named)


def _gather_losses(accelerator: Any, losses: Any) -> Any:
    """A batch counts once for each row on each rank. accelerate would cut a short last one to its rows."""
    found, state = accelerator.gather(losses), accelerator.gradient_state
    is_short = state.end_of_dataloader and state.remainder > 0
    return found[: state.remainder * accelerator.parallelism_config.cp_size] if is_short else found
