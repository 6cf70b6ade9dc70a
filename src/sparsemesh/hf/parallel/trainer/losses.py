"""`Trainer`'s steps: sharding a batch, and making the ranks' losses one device's."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from sparsemesh.hf.parallel.context.batch import shard_batch
from sparsemesh.hf.parallel.context.hooks import SHARD
from sparsemesh.hf.parallel.context.shard import IGNORED
from sparsemesh.hf.parallel.router_loss import pooled_term, weighing_pooled_loss
from sparsemesh.hf.parallel.trainer.accelerator import is_ours, mesh_of

_SHARDED_LOSSES = {("transformers", "Trainer.compute_loss"), ("trl", "SFTTrainer.compute_loss")}


def _has_known_loss(trainer: Any) -> bool:
    owner = type(trainer).compute_loss
    return not trainer.compute_loss_func and (owner.__module__.partition(".")[0], owner.__qualname__) in _SHARDED_LOSSES


def sums_over_tokens(trainer: Any) -> bool:
    """Whether a rank's loss is a sum over its tokens, over the count of all ranks' tokens. Then it may have none."""
    is_counted = trainer.args.average_tokens_across_devices and _has_known_loss(trainer)
    return is_counted and hasattr(trainer.model, "generate")


def _takes_batch_means(trainer: Any) -> bool:
    """Vision-language heads tell `Trainer` not to count tokens. One device then takes the mean over each batch's."""
    return not trainer.model_accepts_loss_kwargs and sums_over_tokens(trainer)


def _count(inputs: Any) -> Tensor:
    targets: Tensor = inputs["shift_labels"] if "shift_labels" in inputs else inputs["labels"][..., 1:]
    return (targets != IGNORED).sum()


def _counted_loss(
    trainer: Any, stock: Callable[..., Any], model: Any, inputs: Any, return_outputs: bool = False,
    num_items_in_batch: Any = None,
) -> Any:  # fmt: skip
    """With the count of all ranks' tokens in this batch alone. `Trainer` divides by the accumulated batches itself."""
    if "labels" in inputs:
        num_items_in_batch = trainer.accelerator.gather(_count(inputs).to(trainer.args.device)).sum().clamp(min=1)
    with mock.patch.object(trainer, "current_gradient_accumulation_steps", 1, create=True):
        return stock(model, inputs, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch)


def counting(trainer: Any, compute_loss: Callable[..., Any]) -> Callable[..., Any]:
    """The trainer's `compute_loss`, which is given a count of tokens even where `Trainer` makes none."""
    return partial(_counted_loss, trainer, compute_loss) if _takes_batch_means(trainer) else compute_loss


def gathering_whole(trainer: Any) -> AbstractContextManager[object]:
    """TRL gathers a sum from each rank. In a short batch accelerate would take them for rows, and drop some."""
    if not _has_known_loss(trainer):
        return nullcontext()
    return mock.patch.object(trainer.accelerator, "gather_for_metrics", trainer.accelerator.gather)


@contextmanager
def _training(trainer: Any) -> Iterator[None]:
    with gathering_whole(trainer), mock.patch.object(trainer, "compute_loss", counting(trainer, trainer.compute_loss)):
        yield


def _check_settings(trainer: Any) -> None:
    if trainer.label_smoother:  # It shifts the labels for the classes that it knows by name, and FSDP2 renames them.
        raise ValueError("label_smoothing_factor does not work with this ParallelismConfig; leave it out")
    if trainer.args.optim == "adafactor":  # Its state is in plain tensors, which torch will not mix with shards.
        raise ValueError('optim="adafactor" does not work with this ParallelismConfig; take "adamw_torch"')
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
    if is_ours(trainer.accelerator) and num_items_in_batch is not None and _takes_batch_means(trainer):
        # Not every such head would hand the count on to its loss, so its mean is weighed here.
        divisor = float(inputs["num_items_in_batch"]) if SHARD in inputs else _count(inputs)
        share = divisor * trainer.accelerator.num_processes / num_items_in_batch
        loss, outputs = stock(trainer, model, inputs, True, None)
        pooled = pooled_term(model, outputs)
        loss = (loss - pooled).masked_fill(share == 0, 0) * share + pooled  # A mean over no labels is NaN.
        return (loss, outputs) if return_outputs else loss
    is_scaled = trainer.args.average_tokens_across_devices and trainer.model_accepts_loss_kwargs
    is_undone = is_ours(trainer.accelerator) and is_scaled and num_items_in_batch is not None
    with weighing_pooled_loss(model, 1 / trainer.accelerator.num_processes) if is_undone else nullcontext():
        return stock(trainer, model, inputs, return_outputs, num_items_in_batch)


def shard_inputs(stock: Callable[..., Any], trainer: Any, model: Any, inputs: Any) -> Any:
    """The mask stays a tensor, since TRL counts its tokens."""
    if not is_ours(accelerator := trainer.accelerator):
        return stock(trainer, model, inputs)
    _check_settings(trainer)
    if not accelerator.parallelism_config.cp_enabled:
        return partial(_training, trainer), inputs
    batch = shard_batch(inputs, mesh_of(accelerator))
    shard = batch["attention_mask"]
    own = torch.ones_like(batch["position_ids"].expand_as(batch["labels"])) if shard.own is None else shard.own
    return partial(_training, trainer), batch | {SHARD: shard, "attention_mask": own}


def count_input_tokens(stock: Callable[..., None], trainer: Any, inputs: Any) -> None:
    """`Trainer` adds up all ranks' batches before they are sharded, and those of `cp` are the same one."""
    state, before = trainer.state, trainer.state.num_input_tokens_seen
    stock(trainer, inputs)
    if is_ours(accelerator := trainer.accelerator):
        added = state.num_input_tokens_seen - before
        state.num_input_tokens_seen = before + added // accelerator.parallelism_config.cp_size
