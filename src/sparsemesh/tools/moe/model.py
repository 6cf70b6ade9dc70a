"""A whole transformers model, forward and backward, on its default experts and on ours."""

from functools import partial
from typing import Any

import torch

from sparsemesh.tools.bench.report import OURS, Record
from sparsemesh.tools.bench.timing import measure, with_peak
from sparsemesh.tools.moe.lora.model import with_adapter
from sparsemesh.trial.models import SAME_LOSS, config_of, is_built_in, load_model, outline

_SAME_GRADIENT = 0.1
"""Of the gradients' norms. Rounding sends a few tokens to other experts, so the gradients themselves differ more."""


def fewer_layers(name: str, layers: int | None) -> dict[str, Any]:
    """The change to a built-in model's config that `--layers` asks for."""
    most = config_of(name).get_text_config().num_hidden_layers
    if layers and not is_built_in(name):
        raise ValueError(f"--layers is for the built-in models, and {name!r} is not one; leave it out")
    if layers and layers > most:
        raise ValueError(f"--layers must be at most {most} for {name}, got {layers}")
    return {"num_hidden_layers": layers} if layers else {}


def run_model(
    name: str, batch_size: int, seq_len: int, device: torch.device, layers: int | None = None, rank: int | None = None
) -> Record:
    """Time one model in bfloat16 on random tokens, switching its experts back and forth. No optimizer runs.

    With a `rank`, only a LoRA adapter learns.
    """
    outline(name)
    model = load_model(name, device, torch.bfloat16, None, **fewer_layers(name, layers))
    config = model.config.get_text_config()
    stock, generator = config._experts_implementation, torch.Generator().manual_seed(0)
    tokens = torch.randint(config.vocab_size, (batch_size, seq_len), generator=generator).to(device)
    if rank and is_built_in(name):  # Beside small embeddings, attention makes all tokens alike, and so their experts.
        torch.nn.init.normal_(model.get_input_embeddings().weight)
    learner = with_adapter(model, rank) if rank else model
    factors = [each for own, each in learner.named_parameters() if rank and each.requires_grad and "experts." in own]

    def step(checked: bool = False) -> Record:
        loss = learner(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        found = {"loss": loss.item()} if checked else {}
        if checked and factors:  # A random model's loss hardly depends on its adapter.
            found["gradient_norm"] = torch.nn.utils.get_total_norm([each.grad for each in factors]).item()
        learner.zero_grad()
        return found

    records: dict[str, Record] = {}
    for implementation in (stock, OURS):
        model.set_experts_implementation(implementation)
        found, peak = with_peak(partial(step, checked=True), device)
        records[implementation] = {"status": "ok", **found, "peak_bytes": peak}
    bounds = {key: bound for key, bound in (("loss", SAME_LOSS), ("gradient_norm", _SAME_GRADIENT)) if key in found}
    if all(
        abs(records[OURS][key] - records[stock][key]) <= bound * records[stock][key] for key, bound in bounds.items()
    ):
        timings = measure(dict.fromkeys(records, step), device, model.set_experts_implementation)
        for implementation, timing in timings.items():
            records[implementation]["forward_backward"] = timing
    else:
        records[OURS]["status"] = "wrong"
    shape = {"batch_size": batch_size, "seq_len": seq_len, "layers": config.num_hidden_layers, "rank": rank}
    return {"shape": shape, "implementations": records}
