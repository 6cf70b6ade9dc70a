"""What each format costs a pretrained model in perplexity, and that QLoRA steps on its experts lower its loss.

The text is the start of the language reference that Python ships for `help`. The arithmetic is float32, so only the
experts' rounding differs between rows. On a CPU it takes some minutes for each.
"""

import argparse
import math
import platform
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from sparsemesh.hf import ExpertsQuantConfig, patch
from sparsemesh.moe.quantized.activations import WEIGHT_FORMATS
from sparsemesh.moe.quantized.formats import FORMATS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MATRICES = ["experts.gate_up_proj", "experts.down_proj"]


def measure(name: str, format: str, fp8: bool, text: Tensor, batch: Tensor, steps: int) -> str:
    """One row of the table."""
    config = None if format == "bfloat16" else ExpertsQuantConfig(format)
    model = AutoModelForCausalLM.from_pretrained(
        name, experts_implementation="sparsemesh", quantization_config=config, dtype=torch.float32, device_map=DEVICE
    )
    patch(model, fp8=fp8)
    held = [each for key, each in model.named_parameters() if ".experts." in key]
    size = sum(2 * each.numel() if config is None else each.nbytes for each in held)
    with torch.no_grad():
        perplexity = math.exp(model(text, labels=text, use_cache=False).loss)
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules=[], target_parameters=MATRICES))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=5e-4)
    losses = []
    for step in range(steps + 1):
        with torch.set_grad_enabled(step < steps):
            loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        losses.append(f"{loss.item():.2f}")
        if step < steps:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return f"| {format}{', FP8 activations' * fp8} | {size / 2**20:,.0f} | {perplexity:.2f} | {', '.join(losses)} |"


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--formats", nargs="+")
    parser.add_argument("--fp8", action="store_true", help="round the activations too, beside fp8 or mxfp4")
    parser.add_argument("--steps", type=int, default=3)
    given = parser.parse_args()
    words = " ".join((topics["execmodel"] + topics["objects"] + topics["exceptions"] + topics["import"]).split())
    tokens = AutoTokenizer.from_pretrained(given.model)(words, return_tensors="pt").input_ids[0].to(DEVICE)
    text, batch = tokens[:2048].view(4, 512), tokens[2048:2304].view(1, 256)
    print(f"Python {platform.python_version()}, torch {torch.__version__}, {DEVICE}")
    print("| Experts | MiB | Perplexity | Loss, step by step |\n| --- | --- | --- | --- |")
    for format in given.formats or (WEIGHT_FORMATS if given.fp8 else ["bfloat16", *FORMATS]):
        print(measure(given.model, format, given.fp8, text, batch, given.steps), flush=True)


if __name__ == "__main__":
    main()
