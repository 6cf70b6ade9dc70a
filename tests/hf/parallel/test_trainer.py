"""`Trainer` and TRL's `SFTTrainer` on dp, ep and cp at once, against one device with all the ranks' batches."""

import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from adapted import adapt, base
from families import skeleton
from forked import needs_fork, torchrun
from trainer_runs import (
    ROUTER_LOSS,
    SHALLOW,
    across,
    assert_same,
    import_for_the_ranks,
    make_trainer,
    train,
    train_and_resume,
)
from transformers import AutoModelForCausalLM, GenerationConfig

from sparsemesh import hf
from sparsemesh.hf.parallel.router_loss import has_router_loss

pytestmark = [needs_fork, pytest.mark.usefixtures("plain_cpu"), pytest.mark.filterwarnings("ignore")]
pytest.importorskip("accelerate", reason="needs the dev extra")


@pytest.mark.parametrize("kind", ["Trainer", pytest.param("SFTTrainer", marks=pytest.mark.newest_only)])
def test_it_logs_and_saves_what_one_device_does_and_resumes_on_another_mesh(kind, tmp_path):
    import_for_the_ranks(kind)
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


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def _unmasked(module, args, kwargs):
    assert kwargs["attention_mask"].any(), "flash attention would fail"


def _a_stream_and_predictions(folder, sizes):
    """With no router's loss, and with the rows of a step split among the ranks."""
    model = base("granitemoe", "sparsemesh" if sizes else "eager", **SHALLOW)
    model.model.register_forward_pre_hook(_unmasked, with_kwargs=True)
    log = train("Trainer", folder, sizes, model, Stream)
    whole = {"per_device_eval_batch_size": 4, "accelerator_config": {"split_batches": True}}
    trainers = [make_trainer("Trainer", folder, sizes, base("granitemoe", **SHALLOW), **each) for each in ({}, whole)]
    return log, [each.predict(each.eval_dataset[:count]) for each in trainers for count in (5, 7)]


@pytest.mark.newest_only
def test_each_row_of_a_stream_and_of_a_prediction_counts_once(tmp_path):
    log, predictions = across(2, _a_stream_and_predictions, str(tmp_path / "ours"), {"dp_shard_size": 2})
    expected, stocks = torchrun(1, _a_stream_and_predictions, str(tmp_path / "stock"), None)[0]
    assert_same(log, expected, tmp_path / "ours", tmp_path / "stock")
    for ours, stock in zip(predictions, stocks, strict=True):
        assert ours.metrics["test_loss"] == pytest.approx(stock.metrics["test_loss"], rel=1e-5)
        assert (ours.label_ids == stock.label_ids).all()
        is_real = stock.label_ids != -100
        torch.testing.assert_close(ours.predictions[is_real], stock.predictions[is_real], rtol=1e-4, atol=1e-4)


def _packed(data):
    import trl

    return trl.pack_dataset(data, 32)


def _from_a_folder(folder, sizes):
    """On a mesh the model comes empty. Its adapter is another draw, which only the first loss does not show."""
    options = {"device_map": "meta", "use_kernels": False, "experts_implementation": "sparsemesh"} if sizes else {}

    def load(**more):
        return AutoModelForCausalLM.from_pretrained(folder / "before", **options, **more)

    whole = train("Trainer", str(folder / ("ours" if sizes else "stock")), sizes, load())
    brief = {"max_steps": 1, "eval_strategy": "no", "save_strategy": "no"}
    split = sizes and {"dp_shard_size": 1, "cp_size": 2}
    adapted = train("SFTTrainer", str(folder / "adapter"), split, load(), _packed, {"init_lora_weights": True}, **brief)
    rounded = train("Trainer", str(folder / "rounded"), sizes, load(dtype=torch.bfloat16), bf16=True, **brief)
    return whole, adapted[0], rounded[0]


@pytest.mark.newest_only
def test_a_model_on_the_meta_device_is_loaded_in_shards_and_packed_rows_are_split(tmp_path):
    import_for_the_ranks("SFTTrainer")
    base(**ROUTER_LOSS | SHALLOW).save_pretrained(tmp_path / "before")
    whole, adapted, rounded = across(2, _from_a_folder, tmp_path, {"dp_shard_size": 2, "ep_size": 2})
    expected = torchrun(1, _from_a_folder, tmp_path, None)[0]
    assert_same(whole, expected[0], tmp_path / "ours", tmp_path / "stock")
    assert GenerationConfig.from_pretrained(tmp_path / "ours") == GenerationConfig.from_pretrained(tmp_path / "stock")
    assert adapted["grad_norm"] > 0
    assert adapted | {"grad_norm": expected[1]["grad_norm"]} == pytest.approx(expected[1], rel=1e-4)
    assert rounded == pytest.approx(expected[2], rel=0.05)


def _vision_language(folder, sizes):
    """Its head takes each batch's mean, and has no settings for the router. Its tower gets no gradient."""

    def run(kind, name, sizes, **options):
        return train(kind, str(folder / name), sizes, base("qwen3_vl_moe", **ROUTER_LOSS | SHALLOW), **options)

    counted = {"include_num_input_tokens_seen": "non_padding", "padding_free": False}
    brief = {"max_steps": 1, "eval_strategy": "no", "save_strategy": "no", "gradient_checkpointing": False}
    split = run("SFTTrainer", "split", sizes and {"dp_shard_size": 1, "cp_size": 2}, **counted | brief)
    whole = run("Trainer", "trained", sizes)
    if not sizes:
        return split, whole
    return split, whole, run("Trainer", "resumed", sizes, resume=str(folder / "trained" / "checkpoint-2"))


@pytest.mark.newest_only
def test_a_vision_language_model_on_text_has_one_devices_loss_and_resumes(tmp_path):
    import_for_the_ranks("SFTTrainer")
    base("qwen3_vl_moe", **ROUTER_LOSS | SHALLOW)
    split, whole = torchrun(1, _vision_language, stock := tmp_path / "stock", None)[0]
    logs = across(2, _vision_language, tmp_path, {"dp_shard_size": 2, "ep_size": 2})
    assert_same(logs[0], split, tmp_path / "split", stock / "split")
    for name, log in zip(("trained", "resumed"), logs[1:], strict=True):
        assert_same(log, whole, tmp_path / name, stock / "trained")


def _an_adapter_on_whole_experts_after_spread_ones(folder):
    def run(name, ep, resume=None, **adapter):
        options = {"device_map": "meta", "use_kernels": False, "experts_implementation": "sparsemesh"}
        model = AutoModelForCausalLM.from_pretrained(folder / "before", **options)
        model = adapt(model, **{"modules_to_save": ["lm_head"], "init_lora_weights": True} | adapter)
        brief = {"max_steps": 2, "save_steps": 1, "eval_strategy": "no"}
        return train("Trainer", str(folder / name), {"dp_shard_size": 2, "ep_size": ep}, model, resume=resume, **brief)

    with pytest.raises(ValueError, match=r"lora_embedding_A.*not on the meta device"):
        run("refused", 2, target_modules=["embed_tokens"])
    with pytest.raises(ValueError, match=r"init_lora_weights='orthogonal'.*not on the meta device"):
        run("refused", 2, r=4, target_modules=["q_proj"], target_parameters=[], init_lora_weights="orthogonal")
    spread = run("spread", 2)
    return spread, run("whole", 1, str(folder / "spread" / "checkpoint-1"))


@pytest.mark.newest_only
def test_an_adapter_with_a_head_to_save_starts_on_the_meta_device_and_resumes_at_another_ep_size(tmp_path):
    import_for_the_ranks("SFTTrainer")
    base(**SHALLOW).save_pretrained(tmp_path / "before")
    spread, whole = across(2, _an_adapter_on_whole_experts_after_spread_ones, tmp_path)
    assert_same(whole, spread, tmp_path / "whole", tmp_path / "spread")
    stock = torchrun(1, lambda: train("Trainer", str(tmp_path / "stock"), max_steps=1, model=base(**SHALLOW)))[0]
    assert spread[0]["loss"] == pytest.approx(stock[0]["loss"], rel=1e-5)


def _a_slow_save_and_other_adapters(folder):
    def trainer_with(**adapter):
        model = adapt(base(**SHALLOW), **adapter) if adapter else base(**SHALLOW)
        brief = {"max_steps": 1, "save_steps": 1, "eval_strategy": "no"}
        return make_trainer("Trainer", str(folder), {"dp_shard_size": 2, "ep_size": 2}, model, **brief)

    (trainer := trainer_with(r=4, target_modules=["q_proj"])).train()
    save, set_timeout = trainer._save, dist.distributed_c10d._set_pg_timeout
    trainer._save = lambda *arguments, **named: time.sleep(4 * (dist.get_rank() == 0)) or save(*arguments, **named)
    dist.barrier()
    set_timeout(timedelta(seconds=3))
    trainer.save_model()
    set_timeout(dist.default_pg_timeout)
    assert (folder / "training_args.bin").exists()
    for adapter, difference in [
        ({"r": 2, "target_modules": ["q_proj"]}, r"has .*lora_A.* of shape \(4, \d+\), and the model's is \(2, "),
        ({"r": 4, "target_modules": ["q_proj"], "rank_pattern": {"down_proj": 2}}, r"has .*experts.*lora_A.* of shape"),
        ({"r": 4, "target_modules": ["q_proj", "v_proj"]}, "lacks .*v_proj"),
        ({}, "has .*, which the model lacks"),
    ]:
        with pytest.raises(ValueError, match=f"resume_from_checkpoint: the checkpoint {difference}"):
            trainer_with(**adapter).train(True)


@pytest.mark.newest_only
def test_every_rank_waits_for_a_save_and_is_told_what_a_checkpoint_does_not_fit(tmp_path):
    import_for_the_ranks("SFTTrainer")
    across(2, _a_slow_save_and_other_adapters, tmp_path)


def test_jetmoes_router_loss_is_found_under_its_own_name():
    assert has_router_loss(skeleton("jetmoe"))


def _refusals(folder):
    split = {"dp_shard_size": 1, "cp_size": 2}
    with pytest.raises(ValueError, match="label_smoothing_factor does not work"):
        train("Trainer", folder, split, label_smoothing_factor=0.1)
    with pytest.raises(ValueError, match='optim="adafactor" does not work'):
        train("Trainer", folder, split, optim="adafactor")
    (translator := base()).config.is_encoder_decoder = True
    with pytest.raises(ValueError, match="model is an encoder-decoder"):
        train("Trainer", folder, split, translator)
    trainer = make_trainer("Trainer", folder, split)
    trainer.__class__ = type("Own", (type(trainer),), {"compute_loss": lambda *_, **__: 0})
    with pytest.raises(ValueError, match="give cp_size=1 for"):
        trainer.train()
    with pytest.raises(ValueError, match="only its own tokens' logits"):
        trainer.predict(trainer.eval_dataset)
    with pytest.raises(ValueError, match="name_or_path '' is no folder"):
        train("Trainer", folder, split, base().to("meta"))
    with pytest.raises(ValueError, match=r'cpu_ram_efficient_loading does not work.*device_map="meta"'):
        train("Trainer", folder, split, fsdp_config={"cpu_ram_efficient_loading": True})
    with pytest.raises(ValueError, match="has no whole checkpoint"):
        train("Trainer", folder, split, resume=True)
    (alone := Path(folder, f"alone-{dist.get_rank()}")).mkdir()
    (alone / "optimizer.pt").touch()
    with pytest.raises(ValueError, match="saved without fsdp=True"):
        train("Trainer", folder, split, resume=str(alone))
    with pytest.raises(ValueError, match="there are 2 ranks"):
        make_trainer("Trainer", folder, {"dp_shard_size": 2, "cp_size": 2})


@pytest.mark.newest_only
def test_what_would_be_wrong_is_refused(tmp_path):
    for sizes, message in (({"dp_shard_size": 2, "ep_size": 4}, "must divide"), ({"tp_size": 2}, "tp_size must be 1")):
        with pytest.raises(ValueError, match=message):
            hf.ParallelismConfig(**sizes)
    across(2, _refusals, str(tmp_path))
