"""Fine-tune with transformers' Trainer, on our experts and Liger's fused cross-entropy, which never forms all logits.

    python examples/finetune_liger.py [--model NAME_OR_DIR]

Liger has no CPU path. Without a GPU, put TRITON_INTERPRET=1 in front, and its kernels and ours run in the interpreter.
"""

from packages import require

require("transformers", "accelerate", "liger_kernel")

import os
import sys

import torch
from common import training_options
from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

import sparsemesh.hf  # noqa: F401 (it offers experts_implementation="sparsemesh")


def main(arguments: list[str] | None = None) -> Trainer:
    """Train, and return the trainer."""
    options = training_options(__doc__, arguments)
    if not torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1":
        sys.exit("Liger's kernels need a GPU. To try them on the CPU, set TRITON_INTERPRET=1")
    if (kind := AutoConfig.from_pretrained(options.model).model_type) not in MODEL_TYPE_TO_APPLY_LIGER_FN:
        sys.exit(f"--model: Liger has nothing for {kind}, and Trainer would run without it; give another model")
    model = AutoModelForCausalLM.from_pretrained(options.model, experts_implementation=options.experts, use_cache=False)
    settings = TrainingArguments(
        **options.settings,
        use_liger_kernel=True,
        # `swiglu` would put Liger's experts in the place of ours. On a GPU, the last two may be on.
        liger_kernel_config={"fused_linear_cross_entropy": True, "swiglu": False, "rms_norm": False, "rope": False},
    )
    trainer = Trainer(model, settings, train_dataset=options.dataset)
    trainer.train()
    if options.save:
        trainer.save_model()
    return trainer


if __name__ == "__main__":
    main().accelerator.end_training()
