"""`Trainer` and TRL's `SFTTrainer` on dp, ep and cp at once, against one device with all the ranks' batches."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from adapted import base, lora
from example_runs import act_as_torchrun
from forked import needs_fork, torchrun
from safetensors.torch import load_file

from sparsemesh import hf

pytestmark = [needs_fork, pytest.mark.usefixtures("plain_cpu"), pytest.mark.filterwarnings("ignore")]
pytest.importorskip("accelerate", reason="needs the dev extra")
BATCH, STEPS = 2, 3
"""Sequences on all ranks together."""


def rows(count):
    draw = torch.Generator().manual_seed(count)
    return [torch.randint(3, 30, (9 + 5 * at % 8,), generator=draw).tolist() for at in range(count)]


def make_trainer(kind, folder, sizes=None, family="qwen3_moe", **changes):
    readers = sizes["dp_shard_size"] if sizes else 1
    settings = {
        "per_device_train_batch_size": BATCH // readers, "per_device_eval_batch_size": BATCH // readers,
        "gradient_accumulation_steps": 2, "max_steps": STEPS, "learning_rate": 1e-2, "max_grad_norm": 0.1,
        "logging_steps": 1, "eval_strategy": "steps", "eval_steps": STEPS, "save_steps": STEPS - 1, "bf16": False,
        "use_cpu": True, "report_to": "none", "disable_tqdm": True,
    }  # fmt: skip
    settings |= {"fsdp": True, "parallelism_config": hf.ParallelismConfig(**sizes)} if sizes else {}
    model = base(family, "sparsemesh" if sizes else "eager", router_aux_loss_coef=0.1, output_router_logits=True)
    tokenizer = transformers.ByT5Tokenizer()
    if kind == "Trainer":
        data = [[{"input_ids": each, "labels": each} for each in rows(count)] for count in (16, 4)]
        arguments = transformers.TrainingArguments(folder, **settings | changes)
        return transformers.Trainer(model, arguments, transformers.DataCollatorForSeq2Seq(tokenizer), *data)
    import datasets
    import trl

    data = [datasets.Dataset.from_dict({"input_ids": rows(count)}) for count in (16, 4)]
    arguments, adapter = trl.SFTConfig(folder, **settings | changes), lora(target_modules=["q_proj"])
    torch.manual_seed(0)
    return trl.SFTTrainer(model, arguments, None, *data, processing_class=tokenizer, peft_config=adapter)


def train(*arguments, resume=None, **options):
    with mock.patch.dict(os.environ, CI="1"):  # Trainer leaves its settings there, and TRL reports to the hub.
        (trainer := make_trainer(*arguments, **options)).train(resume)
        trainer.save_model()
    keys = ("loss", "grad_norm", "eval_loss", "aux_loss", "mean_token_accuracy", "num_tokens")
    return [{key: float(entry[key]) for key in keys if key in entry} for entry in trainer.state.log_history]


def on_a_rank(*arguments, **options):
    dist.init_process_group("gloo")
    act_as_torchrun(torch.device("cpu"))
    found = train(*arguments, **options)
    dist.destroy_process_group()
    return found


def across(kind, folder, sizes, **options):
    ranks = sizes["dp_shard_size"] * sizes.get("cp_size", 1)
    return torchrun(ranks, lambda: on_a_rank(kind, str(folder), sizes, **options))[0]


def assert_same(found, expected, folder, stock):
    assert found == [pytest.approx(each, rel=1e-4) for each in expected]
    (name,) = (each.name for each in stock.glob("*.safetensors"))
    torch.testing.assert_close(load_file(folder / name), load_file(stock / name), rtol=0, atol=2e-4)


@pytest.mark.parametrize("kind", ["Trainer", pytest.param("SFTTrainer", marks=pytest.mark.newest_only)])
def test_it_logs_and_saves_what_one_device_does_and_resumes_on_another_mesh(kind, tmp_path):
    options = {} if kind == "Trainer" else {"padding_free": True, "max_length": None}
    stock, ours, resumed = (tmp_path / name for name in ("stock", "ours", "resumed"))
    expected = torchrun(1, lambda: train(kind, str(stock), **options))[0]
    sizes = {"dp_shard_size": 2, "ep_size": 2, "cp_size": 2}
    assert_same(across(kind, ours, sizes, **options), expected, ours, stock)
    found = across(kind, resumed, sizes | {"cp_size": 1}, resume=str(ours / f"checkpoint-{STEPS - 1}"), **options)
    for entry in (*found, *expected):
        entry.pop("num_tokens", None)  # TRL counts from zero again.
    assert_same(found, expected, resumed, stock)


def _uneven_evaluation_and_a_loss_of_ones_own(folder, sizes):
    if sizes:
        dist.init_process_group("gloo")
        act_as_torchrun(torch.device("cpu"))
    trainer = make_trainer("Trainer", folder, sizes)
    loss = trainer.evaluate(trainer.eval_dataset[:3])["eval_loss"]
    batch = trainer._prepare_context_parallel_inputs(trainer.model, trainer.data_collator(trainer.eval_dataset[:2]))[1]
    return loss, trainer.accelerator.reduce(trainer.model(**batch).loss.detach(), "mean").item()


@pytest.mark.newest_only
def test_a_short_last_batch_and_a_call_outside_trainers_loss_have_one_devices_weights(tmp_path):
    run = _uneven_evaluation_and_a_loss_of_ones_own
    found = torchrun(2, run, str(tmp_path), {"dp_shard_size": 1, "cp_size": 2})[0]
    assert found == pytest.approx(torchrun(1, run, str(tmp_path), None)[0], rel=1e-5)


def _refusals(folder):
    dist.init_process_group("gloo")
    act_as_torchrun(torch.device("cpu"))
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
    torchrun(2, _refusals, str(tmp_path))
