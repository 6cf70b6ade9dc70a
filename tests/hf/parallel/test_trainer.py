"""`Trainer` and TRL's `SFTTrainer` on dp, ep and cp at once, against one device with all the ranks' batches."""

import pytest
import torch
import torch.distributed as dist
from example_runs import act_as_torchrun
from forked import needs_fork, torchrun
from trainer_runs import assert_same, make_trainer, train, train_and_resume

from sparsemesh import hf

pytestmark = [needs_fork, pytest.mark.usefixtures("plain_cpu"), pytest.mark.filterwarnings("ignore")]
pytest.importorskip("accelerate", reason="needs the dev extra")


def _on_a_rank(function, *arguments):
    dist.init_process_group("gloo")
    act_as_torchrun(torch.device("cpu"))
    found = function(*arguments)
    dist.destroy_process_group()
    return found


def across(ranks, function, *arguments):
    return torchrun(ranks, _on_a_rank, function, *arguments)[0]


@pytest.mark.parametrize("kind", ["Trainer", pytest.param("SFTTrainer", marks=pytest.mark.newest_only)])
def test_it_logs_and_saves_what_one_device_does_and_resumes_on_another_mesh(kind, tmp_path):
    expected = torchrun(1, train, kind, str(tmp_path / "stock"))[0]
    logs = across(4, lambda: dict(train_and_resume(kind, tmp_path)))
    for name in ("trained", "resumed"):
        assert_same(logs[name], expected, tmp_path / name, tmp_path / "stock")


def _uneven_evaluation_and_a_loss_of_ones_own(folder, sizes):
    trainer = make_trainer("Trainer", folder, sizes)
    loss = trainer.evaluate(trainer.eval_dataset[:3])["eval_loss"]
    batch = trainer._prepare_context_parallel_inputs(trainer.model, trainer.data_collator(trainer.eval_dataset[:2]))[1]
    return loss, trainer.accelerator.reduce(trainer.model(**batch).loss.detach(), "mean").item()


@pytest.mark.newest_only
def test_a_short_last_batch_and_a_call_outside_trainers_loss_have_one_devices_weights(tmp_path):
    run = _uneven_evaluation_and_a_loss_of_ones_own
    found = across(2, run, str(tmp_path), {"dp_shard_size": 1, "cp_size": 2})
    assert found == pytest.approx(torchrun(1, run, str(tmp_path), None)[0], rel=1e-5)


def _refusals(folder):
    split = {"dp_shard_size": 1, "cp_size": 2}
    with pytest.raises(ValueError, match="label_smoothing_factor does not work"):
        train("Trainer", folder, split, label_smoothing_factor=0.1)
    trainer = make_trainer("Trainer", folder, split)
    trainer.__class__ = type("Own", (type(trainer),), {"compute_loss": lambda *_, **__: 0})
    with pytest.raises(ValueError, match="give cp_size=1 for"):
        trainer.train()
    with pytest.raises(ValueError, match="only its own tokens' logits"):
        trainer.predict(trainer.eval_dataset)
    with pytest.raises(ValueError, match="there are 2 ranks"):
        make_trainer("Trainer", folder, {"dp_shard_size": 2, "cp_size": 2})


@pytest.mark.newest_only
def test_what_would_be_wrong_is_refused(tmp_path):
    for sizes, message in (({"dp_shard_size": 2, "ep_size": 4}, "must divide"), ({"tp_size": 2}, "tp_size must be 1")):
        with pytest.raises(ValueError, match=message):
            hf.ParallelismConfig(**sizes)
    across(2, _refusals, str(tmp_path))
