"""Dealing out the rows, so that each counts once.

accelerate fills a short last batch with rows from the start. Here a rank's batch is short instead. One that is left
without any row must still take the step with the others, and runs a filler that has no labels and is all padding.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple
from unittest import mock

import torch
from accelerate.data_loader import BatchSamplerShard, IterableDatasetShard  # type: ignore[import-untyped]
from torch.utils.data import Dataset, IterableDataset

from sparsemesh.hf.parallel.context.shard import IGNORED
from sparsemesh.hf.parallel.trainer.accelerator import is_ours, this_reader
from sparsemesh.hf.parallel.trainer.losses import sums_over_tokens

ROWS = "rows_in_batch"
"""The key under which a counting `Collator` says how many rows it was given. A packed batch does not show that."""


def _in_groups(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    rest = iter(items)
    return iter(lambda: list(islice(rest, size)), [])


class _Batches(BatchSamplerShard):  # type: ignore[misc]
    """This rank's indices in each step. In the last there may be none."""

    def __iter__(self) -> Iterator[list[int]]:
        readers, at = self.num_processes, self.process_index
        if self.split_batches:
            size = self.batch_size // readers
            return (each[at * size : (at + 1) * size] for each in self.batch_sampler)
        return (group[at] if at < len(group) else [] for group in _in_groups(self.batch_sampler, readers))


class _Filler(NamedTuple):
    row: Any


class _Indexed(Dataset[Any]):
    """The user's dataset, which is never asked for no rows."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        return self.dataset[index]

    def __getitems__(self, indices: list[Any]) -> Any:
        if not indices:
            return [_Filler(self[0])]
        at_once = getattr(self.dataset, "__getitems__", None)
        return at_once(indices) if at_once else [self[each] for each in indices]


class _Stream(IterableDatasetShard):  # type: ignore[misc]
    """This rank's rows of a stream that all ranks read."""

    def __iter__(self) -> Iterator[Any]:
        whole, step = IterableDatasetShard(self.dataset), self.batch_size * self.num_processes
        whole.epoch = getattr(self, "epoch", 0)
        for group in _in_groups(whole, step):
            if len(group) == step or not self.drop_last:
                yield from group[self.process_index * self.batch_size :][: self.batch_size] or [_Filler(group[0])]


class Collator:
    """Around the user's."""

    def __init__(self, collate: Callable[[list[Any]], Any]) -> None:
        self._collate, self.is_counting = collate, False

    def __call__(self, rows: list[Any]) -> Any:
        """The batch of these rows, or a filler."""
        if is_filler := isinstance(rows[0], _Filler):
            batch = dict(self._collate([rows[0].row]))
            for name in batch.keys() & {"labels", "shift_labels"}:
                batch[name] = torch.full_like(batch[name], IGNORED)
            tokens = batch["input_ids" if "input_ids" in batch else "inputs_embeds"]
            batch["attention_mask"] = torch.zeros(tokens.shape[:2], dtype=torch.int64)
        else:
            batch = self._collate(rows)
        return {**batch, ROWS: 0 if is_filler else len(rows)} if self.is_counting else batch


def make_loader(stock: Callable[..., Any], trainer: Any, dataset: Any, *rest: Any, **named: Any) -> Any:
    """A loss that is a mean over each rank's rows needs them to be as many, and keeps accelerate's repeats."""
    if not is_ours(accelerator := trainer.accelerator) or not sums_over_tokens(trainer):
        return stock(trainer, dataset, *rest, **named)
    with mock.patch.multiple(accelerator.dataloader_config, dispatch_batches=False, even_batches=True):
        loader = stock(trainer, dataset, *rest, **named)
    inner = loader.base_dataloader  # It does not let its dataset be set.
    if isinstance(dataset, IterableDataset):  # Ranks that each read their own files would not end together.
        place = accelerator.parallelism_config.dp_shard_size, this_reader(accelerator)
        vars(inner)["dataset"] = _Stream(dataset, inner.batch_size, inner.drop_last, *place)
    elif isinstance(inner.batch_sampler, BatchSamplerShard) and not inner.batch_sampler.drop_last:
        vars(inner)["dataset"], inner.batch_sampler.__class__ = _Indexed(inner.dataset), _Batches
    inner.collate_fn = Collator(inner.collate_fn)
    return loader
