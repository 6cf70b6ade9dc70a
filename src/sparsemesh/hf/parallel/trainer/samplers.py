"""The order of the rows. Each step must take the same ones on every mesh, or a resumed run would lose its place."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate.data_loader import BatchSamplerShard  # type: ignore[import-untyped]
from torch.utils.data import Sampler
from transformers.trainer_pt_utils import BatchRebalanceSampler, LengthGroupedSampler, get_length_grouped_indices

from sparsemesh.hf.parallel.trainer.accelerator import is_ours, this_reader
from sparsemesh.hf.parallel.trainer.sizes import sizes_of


class _ByLength(Sampler[int]):
    """Trainer's own groups by one rank's share of a step, and shuffles from whatever state torch's generator is in."""

    def __init__(self, lengths: list[int], total_batch: int, seed: int) -> None:
        self._lengths, self._total_batch, self._seed, self._epoch = lengths, total_batch, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return len(self._lengths)

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(self._seed + self._epoch)
        yield from get_length_grouped_indices(self._lengths, self._total_batch, generator=generator)


def train_sampler(stock: Callable[..., Any], trainer: Any, *rest: Any, **named: Any) -> Any:
    """Trainer's random and sequential samplers know nothing of the ranks, and stay."""
    sampler, args = stock(trainer, *rest, **named), trainer.args
    if not is_ours(accelerator := trainer.accelerator):
        return sampler
    sizes = sizes_of(trainer, trainer._train_batch_size)
    if isinstance(sampler, LengthGroupedSampler):
        return _ByLength(sampler.lengths, sizes.total, args.seed if args.data_seed is None else args.data_seed)
    if isinstance(sampler, BatchRebalanceSampler):  # It would give other rows to the ranks that share a sequence.
        readers, at = accelerator.parallelism_config.dp_shard_size, this_reader(accelerator)
        return BatchRebalanceSampler(
            sampler.lengths, sizes.total, dp_size=readers, grad_accum=sizes.passes, rank=at, drop_last=sampler.drop_last
        )
    return sampler


def exposing_sampler(stock: Callable[..., Any], trainer: Any, *rest: Any, **named: Any) -> Any:
    """On resuming, accelerate wraps a rank's batches once more, and then tells the epoch only to their `sampler`."""
    loader = stock(trainer, *rest, **named)
    if is_ours(trainer.accelerator) and isinstance(shard := loader.batch_sampler, BatchSamplerShard):
        shard.sampler = getattr(shard.batch_sampler, "sampler", shard.batch_sampler)
    return loader
