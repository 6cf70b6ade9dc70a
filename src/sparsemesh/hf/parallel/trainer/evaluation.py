"""`Trainer`'s evaluation, in which each batch has the loss and the weight that it has on one device."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

import torch
from accelerate.utils import recursively_apply  # type: ignore[import-untyped]
from torch import Tensor

from sparsemesh.hf.parallel.context.hooks import SHARD
from sparsemesh.hf.parallel.trainer.accelerator import is_ours
from sparsemesh.hf.parallel.trainer.losses import counting, gathering_whole
from sparsemesh.hf.parallel.trainer.rows import ROWS, Collator


def _joint_loss(
    trainer: Any, stock: Callable[..., Any], model: Any, inputs: Any, return_outputs: bool = False,
    num_items_in_batch: Any = None,
) -> Any:  # fmt: skip
    """That of all the ranks' batches, on each. TRL's evaluation neither counts their tokens nor shards them."""
    if SHARD not in inputs:
        if num_items_in_batch is None:
            num_items_in_batch = trainer._get_num_items_in_batch([inputs], trainer.args.device)
        _, inputs = trainer._prepare_context_parallel_inputs(model, inputs)
    with gathering_whole(trainer):
        found = stock(model, inputs, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch)
    loss = trainer.accelerator.reduce(found[0] if return_outputs else found, "mean")
    return (loss, found[1]) if return_outputs else loss


class _Rows:
    """Gathers as many losses and predictions from each rank as it had rows."""

    def __init__(self, trainer: Any) -> None:
        self._accelerator, self._full = trainer.accelerator, trainer.args.eval_batch_size
        self._step, self._gather = trainer.prediction_step, trainer.gather_function
        self._counts: list[int] = []

    def prediction_step(self, model: Any, inputs: Any, *rest: Any, **named: Any) -> Any:
        own = torch.tensor([inputs.pop(ROWS)], device=self._accelerator.device)
        self._counts = self._accelerator.gather(own).tolist()
        return self._step(model, inputs, *rest, **named)

    def gather(self, results: Any) -> Any:
        return self._gather(results) if min(self._counts) == self._full else recursively_apply(self._short, results)

    def _short(self, own: Tensor) -> Tensor:
        found: Tensor = self._accelerator.gather(self._accelerator.pad_across_processes(own))
        parts = zip(found.chunk(len(self._counts)), self._counts, strict=True)
        return torch.cat([part[:count] for part, count in parts]) if own.dim() else found


def _repeated_losses(accelerator: Any, losses: Tensor) -> Any:
    """From accelerate's own loader. It would cut a last batch to its rows, each of which all ranks of `cp` count."""
    found, state = accelerator.gather(losses), accelerator.gradient_state
    is_short = state.end_of_dataloader and state.remainder > 0
    return found[: state.remainder * accelerator.parallelism_config.cp_size] if is_short else found


def evaluate(
    stock: Callable[..., Any], trainer: Any, dataloader: Any, description: str,
    prediction_loss_only: bool | None = None, *rest: Any, **named: Any,
) -> Any:  # fmt: skip
    """In the place of `evaluation_loop`."""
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

        replace(trainer, compute_loss=partial(_joint_loss, trainer, counting(trainer, trainer.compute_loss)))
        replace(trainer, current_gradient_accumulation_steps=1)  # Given a count of tokens, TRL divides by it.
        if isinstance(collator := getattr(dataloader, "collate_fn", None), Collator):
            rows = _Rows(trainer)
            replace(collator, is_counting=True)
            replace(trainer, prediction_step=rows.prediction_step, gather_function=rows.gather)
        elif accelerator.parallelism_config.cp_enabled:
            replace(trainer, gather_function=partial(_repeated_losses, accelerator))
        return stock(*arguments, **named)
