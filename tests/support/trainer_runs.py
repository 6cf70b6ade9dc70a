"""Short runs of `Trainer` and `SFTTrainer`, on one device and on a mesh, for ranks on gloo and on a GPU."""

import importlib
import os
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from adapted import adapt, base, lora
from forked import torchrun
from safetensors.torch import load_file

from sparsemesh import hf

BATCH, STEPS = 4, 3
"""Sequences on all ranks together."""
FIRST, SECOND = {"dp_shard_size": 2, "ep_size": 2, "cp_size": 2}, {"dp_shard_size": 4, "ep_size": 2}
"""Four ranks as cp x ep, and as dp x ep."""
ROUTER_LOSS = {"router_aux_loss_coef": 0.1, "output_router_logits": True}
OPTIONS = {"Trainer": {}, "SFTTrainer": {"padding_free": True, "max_length": None}}
SHALLOW = {"num_hidden_layers": 1}
"""For the tests in which depth plays no part. Most of their time is spent tensor by tensor."""


def import_for_the_ranks(kind):
    """Before they are forked, or each would spend seconds on it. PEFT's first adapter imports the compiler."""
    importlib.import_module("sparsemesh.hf.parallel.trainer.config")
    if kind == "SFTTrainer":
        importlib.import_module("trl.trainer.sft_trainer")
        adapt(base())


def _on_a_rank(function, *arguments):
    dist.init_process_group("gloo")
    found = function(*arguments)
    dist.destroy_process_group()
    return found


def across(ranks, function, *arguments):
    return torchrun(ranks, _on_a_rank, function, *arguments)[0]


def rows(count):
    draw = torch.Generator().manual_seed(count)
    return [torch.randint(3, 30, (9 + 5 * at % 8,), generator=draw).tolist() for at in range(count)]


def make_trainer(kind, folder, sizes=None, model=None, feed=lambda data: data, adapter=(), **changes):
    """The third step ends with one row, and the evaluation with three. `feed` may give the datasets another form."""
    readers = sizes["dp_shard_size"] if sizes else 1
    settings = {
        "per_device_train_batch_size": BATCH // readers, "per_device_eval_batch_size": BATCH // readers,
        "gradient_accumulation_steps": 2, "max_steps": STEPS, "learning_rate": 1e-2, "max_grad_norm": 0.1,
        "logging_steps": 1, "eval_strategy": "steps", "eval_steps": STEPS, "save_steps": STEPS - 1, "bf16": False,
        "use_cpu": True, "report_to": "none", "disable_tqdm": True,
    }  # fmt: skip
    settings |= {"fsdp": True, "parallelism_config": hf.ParallelismConfig(**sizes)} if sizes else {}
    settings |= OPTIONS[kind] | changes
    model = model or base("qwen3_moe", "sparsemesh" if sizes else "eager", **ROUTER_LOSS)
    tokenizer = transformers.ByT5Tokenizer()
    if kind == "Trainer":
        data = [feed([{"input_ids": each, "labels": each} for each in rows(count)]) for count in (21, 7)]
        arguments = transformers.TrainingArguments(folder, **settings)
        return transformers.Trainer(model, arguments, transformers.DataCollatorForSeq2Seq(tokenizer), *data)
    import datasets
    import trl

    data = [feed(datasets.Dataset.from_dict({"input_ids": rows(count)})) for count in (21, 7)]
    arguments, adapter = trl.SFTConfig(folder, **settings), lora(target_modules=["q_proj"], **dict(adapter))
    torch.manual_seed(0)
    return trl.SFTTrainer(model, arguments, None, *data, processing_class=tokenizer, peft_config=adapter)


def train(*arguments, resume=None, **options):
    with mock.patch.dict(os.environ, CI="1"):  # Trainer leaves its settings there, and TRL reports to the hub.
        (trainer := make_trainer(*arguments, **options)).train(resume)
        trainer.save_model()
    keys = ("loss", "grad_norm", "eval_loss", "aux_loss", "mean_token_accuracy", "num_tokens", "num_input_tokens_seen")
    return [{key: float(entry[key]) for key in keys if key in entry} for entry in trainer.state.log_history]


def train_and_resume(kind, folder, **options):
    """On four ranks. Yields each run's name and log, as it ends."""
    yield "trained", train(kind, str(folder / "trained"), FIRST, **options)
    dist.barrier()
    if dist.get_rank() == 0:  # As two kills would leave it: before the trainer's state is written, and within it.
        for step in (STEPS - 1, STEPS, 10):
            source = folder / "trained" / f"checkpoint-{min(step, STEPS)}"
            shutil.copytree(source, folder / "resumed" / f"checkpoint-{step}")
        (folder / "resumed" / f"checkpoint-{STEPS}" / "trainer_state.json").unlink()
        (folder / "resumed" / "checkpoint-10" / "trainer_state.json").write_text('{"best_global_step": ')
    dist.barrier()
    yield "resumed", train(kind, str(folder / "resumed"), SECOND, resume=True, **options)


def assert_same(found, expected, folder, stock):
    """The logs and the saved weights."""
    if folder.name == "resumed":  # TRL counts from zero again.
        found, expected = ([entry | {"num_tokens": 0} for entry in log] for log in (found, expected))
    assert found == [pytest.approx(each, rel=1e-4) for each in expected], f"{found}, and on one device {expected}"
    (name,) = (each.name for each in stock.glob("*.safetensors"))
    torch.testing.assert_close(load_file(folder / name), load_file(stock / name), rtol=0, atol=2e-4)
