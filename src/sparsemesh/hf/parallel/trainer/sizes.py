"""The sizes of a checkpoint's run, which Trainer's own state lacks, and whether a run of other sizes can go on."""

import json
from collections.abc import Callable
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

from transformers import TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import has_length

from sparsemesh.core.atomic import write_file
from sparsemesh.hf.experts.adapters import wrappers_in
from sparsemesh.hf.parallel.trainer.accelerator import is_ours, saves_as

_FILE = "run_sizes.json"


class _Sizes(NamedTuple):
    sequences_in_a_pass: int
    passes: int
    ep_size: int

    @property
    def total(self) -> int:
        return self.sequences_in_a_pass * self.passes

    def steps_when_dropping(self, rows: int) -> int:
        """In an epoch. Only a short pass is dropped, and a short step is not."""
        return ceil(rows // self.sequences_in_a_pass / self.passes)


def sizes_of(trainer: Any, batch_size: int) -> _Sizes:
    """On all ranks together, from the batch size that Trainer gives its loader."""
    config = trainer.accelerator.parallelism_config
    readers = 1 if trainer.accelerator.split_batches else config.dp_shard_size
    return _Sizes(readers * batch_size, trainer.args.gradient_accumulation_steps, config.ep_size)


def save_sizes(stock: Callable[..., Any], trainer: Any, output_dir: str) -> None:
    """Beside the optimizer's state. Trainer's own comes later, so no whole checkpoint lacks them."""
    stock(trainer, output_dir)
    if is_ours(trainer.accelerator) and trainer.args.should_save:
        write_file(Path(output_dir, _FILE), json.dumps(sizes_of(trainer, trainer._train_batch_size)._asdict()))


def _lost_place(trainer: Any, saved: _Sizes, own: _Sizes) -> str | None:
    """Trainer finds its place in the data by counting steps."""
    args, data = trainer.args, trainer.train_dataset
    if args.ignore_data_skip:
        return None
    drops_a_pass = args.dataloader_drop_last and has_length(data) and args.train_sampling_strategy != "batch_rebalance"

    def keeps_place(sizes: _Sizes) -> bool:
        is_as_long = not drops_a_pass or sizes.steps_when_dropping(len(data)) == saved.steps_when_dropping(len(data))
        return sizes.total == saved.total and is_as_long

    if keeps_place(own):
        return None
    cause = f"took {saved.total} sequences a step, and this one takes {own.total}"
    if own.total == saved.total:
        cause = "had another number of steps in an epoch, under dataloader_drop_last"
    cure = f"gradient_accumulation_steps={(passes := max(saved.total // own.sequences_in_a_pass, 1))}"
    if not keeps_place(own._replace(passes=passes)):
        cure = (
            f"gradient_accumulation_steps={saved.passes} and a per_device_train_batch_size that makes "
            f"{saved.sequences_in_a_pass} sequences on all ranks together"
        )
    return (
        f"{cause}, so this run would repeat or skip data; give {cure}, or ignore_data_skip=True to start an epoch anew"
    )


def _refolded_factors(trainer: Any, saved: _Sizes, own: _Sizes) -> str | None:
    """Spread factors have a dimension for the experts. A whole state can be reshaped, and shards cannot."""
    is_refolded = (saved.ep_size == 1) != (own.ep_size == 1)
    if not (is_refolded and saves_as(trainer, "SHARDED_STATE_DICT") and wrappers_in(trainer.model)):
        return None
    return (
        f"had ep_size={saved.ep_size}, and under SHARDED_STATE_DICT an adapter on the experts cannot go to or from "
        f"ep_size=1; give {'ep_size=1' if saved.ep_size == 1 else 'an ep_size over 1'}"
    )


def check_sizes(trainer: Any, checkpoint: Path) -> None:
    """Raise ValueError unless this run can go on. A checkpoint from accelerate's own config has no sizes."""
    if not (checkpoint / _FILE).exists():
        return
    batch_size = trainer.args.train_batch_size
    if trainer.args.auto_find_batch_size:  # Trainer then goes on with the checkpoint's.
        batch_size = TrainerState.load_from_json(str(checkpoint / TRAINER_STATE_NAME)).train_batch_size
    saved, own = _Sizes(**json.loads((checkpoint / _FILE).read_bytes())), sizes_of(trainer, batch_size)
    if obstacle := _refolded_factors(trainer, saved, own) or _lost_place(trainer, saved, own):
        raise ValueError(f"resume_from_checkpoint: the checkpoint's run {obstacle}")
