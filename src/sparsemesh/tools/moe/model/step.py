"""Forward and backward on one batch of random tokens. No optimizer runs."""

import time
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsemesh.tools.bench.report import Record
from sparsemesh.tools.bench.timing import measure, with_peak
from sparsemesh.tools.moe.model.entering import Note, enter_each, hold_to_stock
from sparsemesh.tools.moe.model.settings import Variant
from sparsemesh.tools.moe.model.subject import Subject


def _step(model: Any, tokens: Tensor, checked: bool = False) -> Record:
    try:
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        if not checked:
            return {}
        # A random model's loss hardly depends on its adapter.
        grads = [each.grad for name, each in model.named_parameters() if "lora_" in name and "experts." in name]
        return {"loss": loss.item()} | ({"gradient_norm": torch.nn.utils.get_total_norm(grads).item()} if grads else {})
    finally:
        model.zero_grad()


def run_step(subject: Subject, note: Note) -> Record:
    """Time the variants that agree with stock."""
    settings, steps = subject.settings, {}
    tokens = subject.tokens(settings.batch_size, settings.seq_len)

    def enter(variant: Variant) -> Record:
        step = steps[str(variant)] = partial(_step, subject.variant(variant, learning=True), tokens)
        began = time.perf_counter()
        step(checked=True)
        first = time.perf_counter() - began
        found, peak = with_peak(partial(step, checked=True), subject.device)  # The compiler has its own peak.
        return found | {"peak_bytes": peak, "first_seconds": first}

    hold_to_stock(records := enter_each(settings.variants, enter, note))
    note("timing")
    right = {name: step for name, step in steps.items() if records[name]["status"] == "ok"}
    for name, timing in measure(right, subject.device).items():
        records[name]["forward_backward"] = timing
    return {
        "shape": subject.shape(batch_size=settings.batch_size, seq_len=settings.seq_len),
        "implementations": records,
    }
