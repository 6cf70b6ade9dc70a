"""`bench model --format`: the memory and the time of a whole LoRA step on quantized experts."""

from collections.abc import Callable
from math import isfinite
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from sparsemesh.hf.experts.forward import experts_of
from sparsemesh.hf.experts.packed import SCALES, packings
from sparsemesh.tools.bench.report import OURS, Record, verdict
from sparsemesh.tools.bench.timing import measure, with_peak
from sparsemesh.tools.moe.lora.model import with_adapter
from sparsemesh.tools.moe.model import fewer_layers
from sparsemesh.tools.moe.quantized.random_model import random_model
from sparsemesh.trial.models import causal_skeleton, config_of

_LOSS_TOKENS = 256
_CHECKED_STEPS = 3
"""From the second on, the optimizer's state is there."""
_LEARNING_RATE = 1e-4


class Recipe(NamedTuple):
    """What is trained, and on how many tokens."""

    format: str
    rank: int
    batch_size: int
    seq_len: int
    layers: int | None
    attention: str | None
    """transformers' `attn_implementation`."""
    factors: str
    """Their dtype, and so that of their gradients and of AdamW's state."""


def chunked_loss(model: Any, tokens: Tensor) -> Tensor:
    """The next token's cross entropy. As with a fused loss, only a few tokens' logits ever exist."""
    head, hidden = model.get_output_embeddings(), model.get_decoder()(input_ids=tokens, use_cache=False)[0]

    def summed(rows: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(head(rows).float(), labels, reduction="sum")

    rows, labels = hidden[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()
    chunks = zip(rows.split(_LOSS_TOKENS), labels.split(_LOSS_TOKENS), strict=True)
    return torch.stack([checkpoint(summed, *chunk, use_reentrant=False) for chunk in chunks]).sum() / len(labels)


def _finding(losses: list[float], learner: Any, optimizer: torch.optim.Optimizer) -> str | None:
    """No stock model fits beside this one, so the step is held to what it must do."""
    for name, factor in learner.named_parameters():
        if factor.requires_grad and not (factor in optimizer.state and optimizer.state[factor]["exp_avg"].any()):
            return f"{name} gets no gradient"
    if not all(map(isfinite, losses)) or losses[-1] >= losses[0]:
        return f"the loss does not fall on one batch: {', '.join(f'{loss:.4f}' for loss in losses)}"
    return None


def run_step(name: str, recipe: Recipe, device: torch.device, note: Callable[[str], None]) -> Record:
    """Train a model of this one's shape for a few steps. Only its config is read."""
    causal_skeleton(name)
    config = config_of(name, **fewer_layers(name, recipe.layers))
    text, generator = config.get_text_config(), torch.Generator().manual_seed(0)
    tokens = torch.randint(text.vocab_size, (recipe.batch_size, recipe.seq_len), generator=generator).to(device)

    def build() -> tuple[Any, int, Any]:
        made = random_model(config, recipe.format, device, recipe.attention)
        packed = [
            getattr(each, own + end) for each in experts_of(made) for own in packings(each) for end in ("", SCALES)
        ]
        return made, sum(each.nbytes for each in packed), with_adapter(made, recipe.rank, recipe.factors == "float32")

    note("drawing the weights")
    (model, expert_bytes, learner), building_peak = with_peak(build, device)
    factors = [each for each in learner.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(factors, lr=_LEARNING_RATE, fused=True)

    def step() -> Tensor:
        loss = chunked_loss(model, tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    note("training")
    losses, peak = with_peak(lambda: [step().item() for _ in range(_CHECKED_STEPS)], device)
    record = verdict(_finding(losses, learner, optimizer)) | {
        "losses": losses,
        "peak_bytes": peak and max(peak, building_peak or 0),
        "reserved_bytes": peak and torch.cuda.max_memory_reserved(device),
        "expert_bytes": expert_bytes,
        "adapter_bytes": sum(each.nbytes for each in factors),
    }
    if record["status"] == "ok":
        note("timing")
        record["time"] = measure({OURS: step}, device)[OURS]
    shape = recipe._asdict() | {"layers": text.num_hidden_layers, "attention": text._attn_implementation}
    return {"shape": shape, "implementations": {OURS: record}}
