"""`bench model --format`: the memory and the time of a whole LoRA step on quantized experts."""

from math import isfinite
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from sparsemesh.tools.bench.report import OURS, Record, verdict
from sparsemesh.tools.bench.timing import summarize, time_host, with_peak
from sparsemesh.tools.moe.model.entering import Note
from sparsemesh.tools.moe.model.subject import Subject
from sparsemesh.trial.packed import packed_bytes

_LOSS_TOKENS = 256
_CHECKED_STEPS = 3
"""From the second on, the optimizer's state is there."""
_TIMED_STEPS = 5
_LEARNING_RATE = 1e-4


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


def run_quantized(subject: Subject, note: Note) -> Record:
    """Train a model of this one's shape for a few steps. Only its config is read."""
    settings, device = subject.settings, subject.device
    note("drawing the weights")
    learner, building_peak = with_peak(lambda: subject.learner, device)
    model, tokens = learner.get_base_model(), subject.tokens(settings.batch_size, settings.seq_len)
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
        "expert_bytes": packed_bytes(model),
        "adapter_bytes": sum(each.nbytes for each in factors),
    }
    if record["status"] == "ok":
        note("timing")
        # Without `measure`'s buffer for flushing L2, which a model that just fits has no room for.
        record["time"] = summarize(time_host(step, _TIMED_STEPS, device)[1])
    shape = {name: getattr(settings, name) for name in ("format", "rank", "batch_size", "seq_len", "factors")}
    shape |= {"layers": subject.config.num_hidden_layers, "attention": subject.config._attn_implementation}
    return {"shape": shape, "implementations": {OURS: record}}
