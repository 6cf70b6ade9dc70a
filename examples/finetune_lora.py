"""Fine-tune with transformers' Trainer and PEFT's LoRA, on the attention and on the experts.

python examples/finetune_lora.py [--model NAME_OR_DIR]
"""

from packages import require

require("transformers", "accelerate", "peft")

from common import training_options
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments, set_seed

import sparsemesh.hf  # noqa: F401 (it offers experts_implementation="sparsemesh")


def main(arguments: list[str] | None = None) -> Trainer:
    """Train, and return the trainer."""
    options = training_options(__doc__, arguments)
    model = AutoModelForCausalLM.from_pretrained(options.model, experts_implementation=options.experts, use_cache=False)
    lora = LoraConfig(
        task_type="CAUSAL_LM",
        r=4,
        lora_alpha=8,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        # A layer's experts are stacked in two 3-D parameters, and each expert gets factors of its own.
        # They run inside the fused experts, so no merged copy of those is made.
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    set_seed(0)
    model = get_peft_model(model, lora)
    model.print_trainable_parameters()
    settings = TrainingArguments(**options.settings, gradient_checkpointing=True)
    trainer = Trainer(model, settings, train_dataset=options.dataset)
    trainer.train()
    if options.save:
        trainer.save_model()
    return trainer


if __name__ == "__main__":
    main().accelerator.end_training()
