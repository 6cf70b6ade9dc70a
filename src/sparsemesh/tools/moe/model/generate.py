"""Plain `generate`: no adapter, nothing compiled, and transformers' default KV cache."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsemesh.tools.bench.report import Record, verdict
from sparsemesh.tools.bench.timing import measure
from sparsemesh.tools.moe.model.entering import Note, enter_each
from sparsemesh.tools.moe.model.settings import PLAIN, STOCK, Variant
from sparsemesh.tools.moe.model.subject import Subject
from sparsemesh.trial.generation import NEW_TOKENS, PROMPT_TOKENS, generate

BATCHES = (1, 32)
_LEAST_BOUND, _TIMES_STOCKS = 0.05, 3


@torch.no_grad()
def _logit_error(model: Any, stock: Any, prompts: Tensor) -> float:
    """The median distance of a step's logits from those of stock's one forward over the same tokens, as a fraction.

    The tokens themselves cannot be compared, since one near tie changes all that follow.
    """
    made = generate(model, prompts, output_logits=True, return_dict_in_generate=True)
    expected = stock(input_ids=made.sequences[:, :-1], use_cache=False).logits[:, -NEW_TOKENS:].float()
    return float(((torch.stack(made.logits, 1) - expected).norm(dim=2) / expected.norm(dim=2)).median())


def run_generate(batch_size: int, subject: Subject, note: Note) -> Record:
    """A call has the prefill and all its tokens. Stock's own error shows what rounding does to this model."""
    prompts = subject.tokens(batch_size, PROMPT_TOKENS)
    models = {str(variant): subject.variant(variant, learning=False) for variant in PLAIN}
    errors: dict[str, float] = {}

    def enter(variant: Variant) -> Record:
        error = errors[str(variant)] = _logit_error(models[str(variant)], models[STOCK], prompts)
        bound = max(_LEAST_BOUND, _TIMES_STOCKS * errors.get(STOCK, 0))
        finding = None if error <= bound else f"its logits are off by {error:.3g}, and {bound:.3g} is allowed"
        return verdict(finding) | {"logit_error": error}

    records = enter_each(PLAIN, enter, note)
    note("timing")
    right = {name: partial(generate, each, prompts) for name, each in models.items() if records[name]["status"] == "ok"}
    for name, timing in measure(right, subject.device, longer=4).items():  # The host's pace drifts.
        records[name]["time"] = timing
    shape = subject.shape(batch_size=batch_size, prompt_tokens=PROMPT_TOKENS, new_tokens=NEW_TOKENS)
    return {"shape": shape, "implementations": records}
