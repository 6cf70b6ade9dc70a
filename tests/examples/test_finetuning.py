"""The examples of transformers' Trainer, against the same files on stock experts."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
from example_runs import LAYERS, STEPS, assert_same, load, train, train_sharded
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoConfig, AutoModelForCausalLM

from sparsemesh import hf, simulate
from sparsemesh.core.launch import plan_job, run_ranks
from sparsemesh.core.notices import warn_once
from sparsemesh.sim import RankError

pytest.importorskip("accelerate", reason="needs the dev extra")


@pytest.fixture(scope="module")
def tiny():
    return load("common")["tiny_model"]("qwen3_moe", num_experts=8, head_dim=16)


@pytest.fixture
def liger(monkeypatch):
    """Liger patches transformers' own module, which other tests share."""
    from transformers.models.qwen3_moe import modeling_qwen3_moe

    monkeypatch.setattr(modeling_qwen3_moe, "Qwen3MoeExperts", modeling_qwen3_moe.Qwen3MoeExperts)
    warn_once.cache_clear()
    return pytest.importorskip("liger_kernel.transformers", reason="needs the dev extra")


@pytest.mark.usefixtures("plain_cpu")
def test_fsdp2_with_checkpointing_clipping_and_the_router_loss_and_then_with_spread_experts(tmp_path):
    with run_ranks(plan_job(ranks=2, timeout=300), partial(train_sharded, tmp_path)) as outcome:
        assert outcome.fault is None, outcome.fault.message
    for (sharded, stock_calls, our_calls, router_losses, norm, clipped), saved in outcome.told:
        assert (sharded, stock_calls, our_calls, router_losses) == (True, 0, 2 * LAYERS * STEPS, STEPS)
        assert (norm > 2, clipped, saved) == (True, pytest.approx(1, rel=1e-4), (True, True))


@pytest.mark.usefixtures("plain_cpu")
def test_lora_on_the_attention_and_the_experts_gets_stocks_gradients(tmp_path):
    pytest.importorskip("peft", reason="needs the dev extra")
    main = load("finetune_lora")["main"]
    stock, ours = train(main, "--experts", "eager"), train(main, "--save", tmp_path / "adapter")
    assert_same(ours, stock)
    assert (stock.fused_calls, ours.fused_calls) == (0, 2 * LAYERS * STEPS)
    adapted = [sum(part in name for name in ours.gradients) for part in (".experts.", ".self_attn.", ".lora_")]
    assert adapted == [4 * LAYERS, 8 * LAYERS, 12 * LAYERS]
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()


def test_ligers_loss_beside_our_experts_follows_stock(liger):
    from liger_kernel.transformers import functional

    main, loss = load("finetune_liger")["main"], functional.liger_fused_linear_cross_entropy
    with patch.object(functional, loss.__name__, autospec=True, side_effect=loss) as fused_loss:
        ours = train(main, "--seq-len", 6)
        settings = main.__globals__["TrainingArguments"]
        main.__globals__["TrainingArguments"] = lambda **given: settings(**given | {"use_liger_kernel": False})
        assert_same(ours, train(main, "--seq-len", 6, "--experts", "eager"))
    assert (ours.fused_calls, fused_loss.call_count) == (LAYERS * STEPS, STEPS)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["finetune_fsdp2", "finetune_lora", "finetune_liger"])
def test_in_bfloat16(name, liger):
    main = load(name)["main"]
    stock, ours = (train(main, "--seq-len", 512, "--experts", each, bf16=True) for each in ("eager", "sparsemesh"))
    # Rounding sends a few tokens to other experts. A gradient that was lost or misplaced would be off by 1 or more.
    assert_same(ours, stock, tolerance=0.4)
    assert ours.losses == pytest.approx(stock.losses, rel=0.005)
    assert (stock.fused_calls, ours.fused_calls > 0) == (0, True)


@pytest.mark.parametrize("experts", ["sparsemesh", "eager"])
@pytest.mark.parametrize("before_loading", [True, False])
def test_it_warns_once_when_liger_takes_the_place_of_our_experts(before_loading, experts, liger, tiny, recwarn):
    apply = partial(liger.apply_liger_kernel_to_qwen3_moe, rope=False, rms_norm=False, fused_linear_cross_entropy=False)
    if before_loading:
        apply()
    model = AutoModelForCausalLM.from_pretrained(tiny, experts_implementation=experts)
    apply(model=model)
    with patch("liger_kernel.transformers.swiglu.LigerFusedMoEFunction.apply", lambda x, *_: x):
        model(torch.ones(1, 2, dtype=torch.long))
    assert sum('"swiglu": False' in str(each.message) for each in recwarn) == (experts == "sparsemesh")


def test_ligers_experts_cannot_take_the_place_of_spread_ones(liger, tiny):
    model = AutoModelForCausalLM.from_pretrained(tiny, experts_implementation="eager")

    def program():
        hf.parallelize(model, init_device_mesh("cuda", (1,), mesh_dim_names=("ep",)))
        liger.apply_liger_kernel_to_qwen3_moe(model=model, rope=False, rms_norm=False)
        model(torch.ones(1, 2, dtype=torch.long))

    with pytest.raises(RankError, match="spread over ranks, and Liger's"):
        simulate(program, "h100-8", ranks=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model {folder}", "--model: cannot load"),
        ("--model no/such/model", "--model: cannot load"),
        ("--model {folder}/dense", "has no experts"),
        ("--save {folder}", "is in use; give a new"),
        ("--text {folder}/none", "--text: cannot read"),
        ("--text {folder}/wide", "--text: cannot read"),
        ("--text {folder}/unmarked", "give a text file in UTF-8"),
        ("--model {tiny} --text {folder}/short --seq-len 99", "--seq-len must be from 2 to the text's"),
        ("--steps 0", "--steps: must be at least 1"),
    ],
)
def test_a_mistake_is_named(arguments, message, tiny, tmp_path, capsys):
    AutoConfig.for_model("qwen3", num_hidden_layers=1).save_pretrained(tmp_path / "dense")
    (tmp_path / "short").write_text("A few words.")
    (tmp_path / "wide").write_text("A few words.", encoding="utf-16")
    (tmp_path / "unmarked").write_text("A few words.", encoding="utf-16-le")
    with pytest.raises(SystemExit, match="2"):
        load("common")["training_options"]("", arguments.format(folder=tmp_path, tiny=tiny).split())
    assert message in capsys.readouterr().err
