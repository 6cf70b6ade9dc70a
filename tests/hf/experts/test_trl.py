"""TRL's trainers with LoRA on our experts, against the same on transformers' `eager`."""

import os
from unittest import mock

import pytest
import torch
from adapted import assert_match, base, fused_only, lora
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import TokenizersBackend, set_seed

pytestmark = [pytest.mark.usefixtures("plain_cpu"), pytest.mark.newest_only, pytest.mark.filterwarnings("ignore")]

PROMPTS = ["w3 w4 w5", "w6 w7", "w8 w9 w10 w11", "w12 w13"]
GOOD, BAD = [" w20 w21", " w22", " w23 w24 w25", " w26 w27"], [" w30", " w31 w32", " w33", " w34 w35 w36"]
TRAINERS = {
    "SFT": ({"prompt": PROMPTS, "completion": GOOD}, {}, {}),
    "DPO": ({"prompt": PROMPTS, "chosen": GOOD, "rejected": BAD}, {}, {}),
    # With a beta, it runs the model without its adapter as the reference.
    "GRPO": (
        {"prompt": PROMPTS},
        {"num_generations": 2, "max_completion_length": 4, "beta": 0.1},
        {"reward_funcs": lambda completion_ids, **_: [float(sum(each)) for each in completion_ids]},
    ),
}


def _train(kind, experts, folder):
    """The losses of two steps, and what they added to each factor."""
    trl, datasets = (pytest.importorskip(name, reason="needs the dev extra") for name in ("trl", "datasets"))
    columns, settings, arguments = TRAINERS[kind]
    base().save_pretrained(folder)
    model = type(base()).from_pretrained(folder, experts_implementation=experts)
    words = Tokenizer(models.WordLevel({f"w{each}": each for each in range(model.config.vocab_size)}, "w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    # Not Adam, which would hide a gradient of the wrong scale.
    config = getattr(trl, f"{kind}Config")(
        folder, max_steps=2, per_device_train_batch_size=2, optim="sgd", learning_rate=0.1, max_grad_norm=0, bf16=False,
        use_cpu=True, logging_steps=1, save_strategy="no", report_to="none", disable_tqdm=True, **settings,
    )  # fmt: skip
    set_seed(0)
    trainer = getattr(trl, f"{kind}Trainer")(
        model, args=config, train_dataset=datasets.Dataset.from_dict(columns), peft_config=lora(task_type="CAUSAL_LM"),
        processing_class=TokenizersBackend(tokenizer_object=words, pad_token="w0", eos_token="w2"), **arguments,
    )  # fmt: skip
    before = {name: each.detach().clone() for name, each in trainer.model.named_parameters() if each.requires_grad}
    trainer.train()
    losses = torch.tensor([float(entry["loss"]) for entry in trainer.state.log_history if "loss" in entry])
    return {"losses": losses} | {name: trainer.model.get_parameter(name).detach() - old for name, old in before.items()}


@pytest.mark.parametrize("kind", TRAINERS)
@mock.patch.dict(os.environ)  # Trainer leaves its settings there.
def test_a_trainer_takes_stocks_steps(kind, tmp_path):
    stock = _train(kind, "eager", tmp_path)
    with fused_only() as op:
        ours = _train(kind, "sparsemesh", tmp_path)
    assert all(each.any() for each in stock.values())
    assert_match(ours, stock, tolerance=1e-3)
    assert any(call.kwargs["lora"] is None for call in op.call_args_list) == (kind != "SFT")
