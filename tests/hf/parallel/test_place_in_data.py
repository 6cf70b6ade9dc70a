"""A trainer's steps take the same rows on every mesh, and a resumed run goes on with the right ones or is refused."""

import pytest
import torch.distributed as dist
from adapted import adapt, base
from forked import needs_fork
from trainer_runs import SHALLOW, across, import_for_the_ranks, make_trainer, rows
from transformers import TrainerCallback

pytestmark = [needs_fork, pytest.mark.usefixtures("plain_cpu"), pytest.mark.filterwarnings("ignore")]
pytest.importorskip("accelerate", reason="needs the dev extra")

SPREAD, SPLIT, ALONE = {"dp_shard_size": 2, "ep_size": 2}, {"dp_shard_size": 1, "cp_size": 2}, {"dp_shard_size": 1}
ROWS = rows(21)


class Steps(TrainerCallback):
    """The rows that all ranks took in each step, by their places in the data."""

    def __init__(self, trainer):
        self.taken, self.own, step = {}, set(), trainer.training_step

        def noting(model, inputs, *rest):
            pairs = zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
            tokens = (row[mask.bool()].tolist() for row, mask in pairs)
            self.own |= {ROWS.index(each) for each in tokens if each}
            return step(model, inputs, *rest)

        trainer.training_step = noting
        trainer.add_callback(self)

    def on_step_end(self, args, state, control, **_):
        dist.all_gather_object(every := [None] * dist.get_world_size(), self.own)
        self.taken[state.global_step], self.own = set().union(*every), set()


def run(folder, sizes, batch, passes, resume=None, model=None, **options):
    settings = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": passes, "eval_strategy": "no"}
    settings |= {"max_steps": 2, "save_steps": 1} | options
    steps = Steps(trainer := make_trainer("Trainer", str(folder), sizes, model or base(**SHALLOW), **settings))
    trainer.train(resume and str(resume))
    return steps.taken


@pytest.mark.parametrize("strategy", ["random", "group_by_length", "batch_rebalance"])
def test_a_run_that_is_resumed_in_its_second_epoch_takes_the_same_rows_on_any_mesh(strategy, tmp_path):
    import_for_the_ranks("Trainer")
    options = {"train_sampling_strategy": strategy, "max_steps": 8, "save_steps": 6}

    def resumed(sizes, batch=2, passes=3):
        return run(tmp_path / "resumed", sizes, batch, passes, tmp_path / "checkpoint-6", **options)

    whole, same, split = across(
        2, lambda: (run(tmp_path, SPREAD, 3, 1, **options), resumed(SPREAD, 3, 1), resumed(SPLIT))
    )
    epochs = [[whole[step] for step in range(first, first + 4)] for first in (1, 5)]
    assert epochs[0] != epochs[1]
    assert [set().union(*each) for each in epochs] == [set(range(len(ROWS)))] * 2
    assert same == split == across(1, resumed, ALONE) == {step: whole[step] for step in (7, 8)}


def _resumed_at_other_sizes(folder):
    whole, checkpoint = run(folder, SPREAD, 2, 1), folder / "checkpoint-1"
    dropping, by_batch = {"dataloader_drop_last": True}, "steps=1 and a per_device_train_batch_size that makes 4 "
    for sizes, batch, passes, options, message in [
        (SPLIT, 2, 1, {}, "took 4 sequences a step, and this one takes 2.*give gradient_accumulation_steps=2,"),
        (SPREAD, 2, 2, {}, "this one takes 8.*give gradient_accumulation_steps=1,"),
        (SPLIT, 3, 1, {}, f"this one takes 3.*{by_batch}"),
        (SPLIT, 5, 1, {}, f"this one takes 5.*{by_batch}"),
        (SPREAD, 2, 1, {"accelerator_config": {"split_batches": True}}, "this one takes 2"),
        (SPLIT, 4, 1, {"auto_find_batch_size": True}, "this one takes 2"),  # It takes the checkpoint's size.
        (SPLIT, 1, 4, dropping, f"another number of steps in an epoch.*{by_batch}"),
        (SPLIT, 1, 1, dropping, f"this one takes 1.*{by_batch}"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(folder / "refused", sizes, batch, passes, checkpoint, **options)
    assert run(folder / "cured", SPLIT, 2, 2, checkpoint, **dropping) == {2: whole[2]}
    assert run(folder / "anew", SPLIT, 2, 1, checkpoint, ignore_data_skip=True)[2] < whole[1]


@pytest.mark.newest_only
def test_sizes_that_would_lose_the_place_are_refused_with_ones_that_keep_it(tmp_path):
    import_for_the_ranks("Trainer")
    across(2, _resumed_at_other_sizes, tmp_path)


def _resumed_from_shards(folder):
    def sharded(name, ep, model, resume=None):
        options = {"model": model, "fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"}}
        return run(folder / name, {"dp_shard_size": 2, "ep_size": ep}, 1, 1, resume, **options)

    sharded("adapted", 2, adapt(base(**SHALLOW)))
    with pytest.raises(ValueError, match=r"had ep_size=2, and under SHARDED_STATE_DICT.*give an ep_size over 1"):
        sharded("refused", 1, adapt(base(**SHALLOW)), folder / "adapted" / "checkpoint-1")
    whole = sharded("plain", 2, base(**SHALLOW))
    assert sharded("resumed", 1, base(**SHALLOW), folder / "plain" / "checkpoint-1") == {2: whole[2]}


@pytest.mark.newest_only
def test_sharded_factors_are_refused_on_whole_experts_and_sharded_weights_are_not(tmp_path):
    import_for_the_ranks("SFTTrainer")
    across(2, _resumed_from_shards, tmp_path)
