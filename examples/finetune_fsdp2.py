"""Fine-tune with transformers' Trainer under FSDP2, with gradient checkpointing, clipping and the router's loss.

    torchrun --nproc-per-node 2 examples/finetune_fsdp2.py [--model NAME_OR_DIR]

accelerate shards only on GPUs, and under torchrun. Anywhere else this trains the same model unsharded, and says so.
"""

from packages import require

require("transformers", "accelerate")

import os

from common import training_options
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import sparsemesh.hf  # noqa: F401 (it offers experts_implementation="sparsemesh")


def main(arguments: list[str] | None = None) -> Trainer:
    """Train, and return the trainer."""
    options = training_options(__doc__, arguments)
    settings = TrainingArguments(
        **options.settings,
        fsdp="RANK" in os.environ,
        fsdp_config={"version": 2},
        gradient_checkpointing=True,
        max_grad_norm=1.0,
        # Left on, this multiplies the router's loss by the number of ranks. All our rows are equally long.
        average_tokens_across_devices=False,
    )
    model = AutoModelForCausalLM.from_pretrained(
        options.model, experts_implementation=options.experts, output_router_logits=True, use_cache=False
    )
    trainer = Trainer(model, settings, train_dataset=options.dataset)
    trainer.accelerator.print(f"Ranks: {settings.world_size}. FSDP2 is {'on' if trainer.is_fsdp_enabled else 'off'}.")
    trainer.train()
    if options.save:
        model.config.update({"output_router_logits": False, "use_cache": True})  # As `generate` wants them.
        trainer.save_model()
    return trainer


if __name__ == "__main__":
    main().accelerator.end_training()
