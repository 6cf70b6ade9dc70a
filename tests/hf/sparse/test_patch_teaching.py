"""`patch(model, indexer_loss=...)`, against the loss that stock's dense tensors give for each document alone."""

import copy
import os
from functools import cache
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from forked import needs_fork, torchrun
from sparse_models import COMMON, GROUPED_MODELS, MODELS, batch, build
from taught import assert_alike, by_stock, gradients, learner, taught
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.utils.rnn import pad_sequence

from sparsemesh import hf
from sparsemesh.hf.sparse import attention

pytestmark = pytest.mark.usefixtures("plain_cpu")
UNFIT = [kind for kind in GROUPED_MODELS if kind == "kolibri1_1"]
FIT = [*MODELS, *(kind for kind in GROUPED_MODELS if kind in ("qwen4_exp", "minimax_m3_vl"))]
SHARING = "glm_moe_dsa"
"""Its second layer takes the choice of the first."""
LONG, SHORT = batch(length=23)[0]
DOCUMENTS, PROMPT = (LONG, SHORT[:14]), 3


def padded(rows=DOCUMENTS, side="right"):
    ids = pad_sequence(rows, batch_first=True, padding_side=side)
    labels = ids.masked_fill((ids == 0) | ((ids != 0).cumsum(1) <= PROMPT), -100)
    positions = ((ids != 0).cumsum(1) - 1).clamp(min=0) if side == "left" else None
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels, "position_ids": positions}


def packed():
    ids, positions = torch.cat(DOCUMENTS)[None], torch.cat([torch.arange(len(each)) for each in DOCUMENTS])[None]
    return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions < PROMPT, -100)}


ITEMS = (padded()["labels"] != -100).sum()


@cache
def expected(kind):
    return by_stock(build(kind), DOCUMENTS, PROMPT)


@pytest.mark.parametrize("kind", FIT)
def test_the_indexers_learn_from_padded_and_packed_batches_and_nothing_else_changes(kind, monkeypatch):
    monkeypatch.setattr(attention, "QUERIES_AT_ONCE", 30)
    model, frozen = learner(kind), hf.patch(build(kind)).train()
    # MiniMax-M3's blocks count from the first column, so padding on the left changes what it selects.
    side = "right" if kind == "minimax_m3_vl" else "left"
    for given in (padded(side=side), packed(), padded() | {"use_cache": False}):
        assert_alike(taught(model, **given), expected(kind))
    (loss := frozen(**given).loss).backward()
    assert torch.equal(model(**given).loss, loss)
    torch.testing.assert_close(
        gradients(model, of_indexers=False), gradients(frozen, of_indexers=False), rtol=0, atol=0
    )


@pytest.mark.gpu
@pytest.mark.parametrize("kind", FIT)
def test_on_a_gpu_they_learn_the_same(kind):
    found = taught(learner(kind).cuda(), **{name: each.cuda() for name, each in packed().items()})
    assert_alike({name: each.cpu() for name, each in found.items()}, expected(kind))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_and_scaled_micro_batches_whose_forwards_all_come_first(reentrant):
    model = learner(SHARING, weight=0.25)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    losses, values = [], []
    for row in DOCUMENTS:
        losses.append(model(**padded([row]), num_items_in_batch=ITEMS, use_cache=False).loss)
        values.append(hf.indexer_loss(model).detach())
    for loss in losses:
        (1024 * loss).backward()
    assert torch.equal(hf.indexer_loss(model), values[1])  # The recomputations added nothing.
    found = {name: each / 256 for name, each in gradients(model).items()}
    assert_alike(found | {"indexer_loss": sum(values)}, expected(SHARING))


def test_a_loss_of_ones_own_must_add_it_and_may_be_nothing_else():
    model = learner(SHARING)
    with pytest.raises(RuntimeError, match=r"add sparsemesh\.hf\.indexer_loss\(model\)"):
        model(LONG[None]).logits.sum().backward()
    model.zero_grad()
    logits = model(**padded(), return_dict=False)[1]
    (logits.sum() + hf.indexer_loss(model)).backward()
    assert_alike(gradients(model) | {"indexer_loss": hf.indexer_loss(model).detach()}, expected(SHARING))
    model.zero_grad()
    model.model(LONG[None, :-1])  # Without labels every token counts.
    hf.indexer_loss(model).backward()
    assert_alike(gradients(model) | {"indexer_loss": hf.indexer_loss(model).detach()}, by_stock(build(SHARING), [LONG]))
    assert not any(each.any() for each in gradients(model, of_indexers=False).values())


def test_it_is_off_until_asked_for_survives_a_copy_and_can_be_turned_off():
    model = hf.patch(build(SHARING))
    with pytest.raises(ValueError, match=r"indexer_loss=1\.0"):
        hf.indexer_loss(model)
    assert_alike(taught(hf.patch(hf.patch(model, indexer_loss=1)), **padded()), expected(SHARING))  # In eval mode.
    twin = copy.deepcopy(model)
    twin.generate(LONG[None], max_new_tokens=2)
    with pytest.raises(ValueError, match="no indexer loss yet"):
        hf.indexer_loss(twin)
    assert_alike(taught(twin, **packed()), expected(SHARING))
    hf.patch(model, indexer_loss=0).train().zero_grad()
    model(LONG[None]).logits.sum().backward()
    assert not any(each.requires_grad for name, each in model.named_parameters() if ".indexer." in name)


@pytest.mark.newest_only
@pytest.mark.parametrize("patches_first", [False, True])
def test_an_adapter_on_the_indexer_learns_in_its_place(patches_first):
    def adapted(**settings):
        model = peft.get_peft_model(
            learner(SHARING) if patches_first else build(SHARING), peft.LoraConfig(r=2, **settings)
        )
        return model if patches_first else hf.patch(model, indexer_loss=1.0)

    found = taught(model := adapted(target_modules="all-linear"), **padded())
    assert all("lora_" in name for name in gradients(model))
    for name, layer in model.base_model.model.named_modules():
        if name.endswith(("wq_b", "indexer.wk", "weights_proj")):
            through_a = expected(SHARING)[f"{name}.weight"] @ layer.lora_A.default.weight.T * layer.scaling["default"]
            assert_alike({name: layer.lora_B.default.weight.grad}, {name: through_a.detach()})
    assert len(found) == 1 + 2 * 3 * 2
    whole = taught(adapted(target_modules=["o_proj"], modules_to_save=["indexer"]), **padded())
    plain = {
        name.removeprefix("base_model.model.").replace("modules_to_save.default.", ""): whole[name] for name in whole
    }
    assert_alike(plain, expected(SHARING))
    with pytest.raises(ValueError, match=r"no parameter to train.*target_modules"):
        adapted(target_modules=["o_proj"])(**padded())


@pytest.mark.parametrize("kind", [*UNFIT, "qwen3_moe"])
def test_other_families_are_refused_by_name_and_left_as_they_were(kind):
    config = transformers.Qwen3MoeConfig(**COMMON, num_hidden_layers=1, num_experts=2)
    model = build(kind) if kind in UNFIT else transformers.Qwen3MoeForCausalLM(config)
    before = [type(each) for each in model.modules()], model.config._experts_implementation
    with pytest.raises(ValueError, match=f"{kind}.* has none.*leave indexer_loss out"):
        hf.patch(model, indexer_loss=1.0)
    assert ([type(each) for each in model.modules()], model.config._experts_implementation) == before


def test_a_wrong_weight_and_a_filled_cache_are_refused():
    model = learner("deepseek_v32")
    for weight, error in ((True, TypeError), ("1", TypeError), (-1.0, ValueError), (float("nan"), ValueError)):
        with pytest.raises(error, match="indexer_loss must be"):
            hf.patch(model, indexer_loss=weight)
    model(LONG[None], past_key_values=(held := transformers.DynamicCache(config=model.config)))
    with pytest.raises(ValueError, match="KV cache holds already"):
        model(SHORT[None], past_key_values=held)


def _one_step(kind, folder, **options):
    """What SGD with a rate of 1 takes from the indexers, over two micro-batches."""
    import datasets
    import trl

    model, rows = learner(SHARING), [padded([row]) for row in DOCUMENTS]
    names = "input_ids", "attention_mask", "labels"
    data = datasets.Dataset.from_list([{key: row[key][0].tolist() for key in names} for row in rows])
    before = {name: each.detach().clone() for name, each in model.named_parameters() if ".indexer." in name}
    options |= {
        "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "max_steps": 1, "optim": "sgd",
        "learning_rate": 1.0, "max_grad_norm": 0.0, "gradient_checkpointing": True, "use_cpu": True, "bf16": False,
        "report_to": "none", "save_strategy": "no", "disable_tqdm": True,
    }  # fmt: skip
    trainer = getattr(trl if kind == "SFTTrainer" else transformers, kind)
    arguments = trl.SFTConfig if kind == "SFTTrainer" else transformers.TrainingArguments
    with mock.patch.dict(os.environ, CI="1"):  # Trainer leaves its settings there, and TRL reports to the hub.
        tokenizer = transformers.ByT5Tokenizer()
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
        trainer(model, arguments(folder, **options), collator, data, processing_class=tokenizer).train()
    return {name: each - model.get_parameter(name).detach() for name, each in before.items()}


@pytest.mark.newest_only
@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
def test_trainers_accumulate_it_as_one_batch(kind, tmp_path):
    wanted = {name: each for name, each in expected(SHARING).items() if name != "indexer_loss"}
    assert_alike(_one_step(kind, tmp_path), wanted)


@pytest.mark.newest_only
def test_a_trainer_that_weighs_the_tokens_unequally_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match="does not start from the model's own loss"):
        _one_step("SFTTrainer", tmp_path, loss_type="dft")


def _on_two_ranks(wanted, folder):
    dist.init_process_group("gloo")

    def mean_of_ranks(model, given):
        found = taught(model, **given)
        dist.all_reduce(found["indexer_loss"].div_(2))
        return found

    model = hf.fully_shard(learner(SHARING), init_device_mesh("cpu", (2,), mesh_dim_names=("dp",)))
    model.gradient_checkpointing_enable({"use_reentrant": True})
    own = padded([DOCUMENTS[dist.get_rank()]]) | {"num_items_in_batch": ITEMS / 2, "use_cache": False}
    assert_alike(mean_of_ranks(model, own), wanted)

    hf.parallelize(model := learner(SHARING), mesh := init_device_mesh("cpu", (2,), mesh_dim_names=("cp",)))
    hf.fully_shard(model, mesh).gradient_checkpointing_enable({"use_reentrant": False})
    for given in (packed(), padded()):
        assert_alike(mean_of_ranks(model, hf.shard_batch(given, mesh)), wanted)
    with pytest.raises(ValueError, match="give shard_batch labels"):
        model(**hf.shard_batch({"input_ids": LONG[None]}, mesh))

    split = transformers.distributed.DistributedConfig(tp_size=2)
    model = transformers.DeepseekV32ForCausalLM.from_pretrained(folder, distributed_config=split)
    with pytest.raises(ValueError, match="tensor parallelism has split them"):
        hf.patch(model, indexer_loss=1.0)(**padded())
    dist.destroy_process_group()


@needs_fork
@pytest.mark.newest_only
def test_fsdp2_and_cp_give_one_devices_gradients_and_tensor_parallelism_is_refused(tmp_path):
    build("deepseek_v32", num_attention_heads=4, num_key_value_heads=4).save_pretrained(tmp_path)
    torchrun(2, _on_two_ranks, expected(SHARING), tmp_path)
