"""A whole transformers model, forward and backward, on its default experts and on ours."""

from functools import partial

import torch

from sparsemesh.tools.bench.report import OURS, Record
from sparsemesh.tools.bench.timing import measure, with_peak
from sparsemesh.trial.models import SAME_LOSS, load_model, outline


def run_model(name: str, batch_size: int, seq_len: int, device: torch.device) -> Record:
    """Time one model in bfloat16 on random tokens, switching its experts back and forth."""
    vocabulary = outline(name).config.get_text_config().vocab_size
    model = load_model(name, device, torch.bfloat16, None)
    stock = model.config.get_text_config()._experts_implementation
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(vocabulary, (batch_size, seq_len), generator=generator).to(device)

    def step(implementation: str) -> torch.Tensor:
        model.set_experts_implementation(implementation)
        loss: torch.Tensor = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        model.zero_grad()
        return loss.detach()

    records: dict[str, Record] = {}
    for implementation in (stock, OURS):
        loss, peak = with_peak(partial(step, implementation), device)
        records[implementation] = {"status": "ok", "loss": loss.item(), "peak_bytes": peak}
    if abs(records[OURS]["loss"] / records[stock]["loss"] - 1) <= SAME_LOSS:
        for implementation, timing in measure({each: partial(step, each) for each in records}, device).items():
            records[implementation]["forward_backward"] = timing
    else:
        records[OURS]["status"] = "wrong"
    return {"shape": {"batch_size": batch_size, "seq_len": seq_len}, "implementations": records}
