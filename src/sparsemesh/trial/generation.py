"""Plain `generate`, for a count of tokens that no end of text cuts short."""

import statistics
import time
from typing import Any

from torch import Tensor

PROMPT_TOKENS, NEW_TOKENS = 64, 16
_TIMED_CALLS = 3


def generate(model: Any, prompts: Tensor, **options: Any) -> Any:
    """Greedily continue `prompts [batch, tokens]`, on a model in evaluation mode."""
    return model.generate(
        input_ids=prompts, attention_mask=prompts.new_ones(prompts.shape), do_sample=False, num_beams=1, use_cache=True,
        min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, pad_token_id=0, **options,
    )  # fmt: skip


def generation_speed(model: Any, tokens: Tensor) -> float:
    """New tokens a second for one prompt, which is the start of `tokens`. The first call compiles kernels."""
    prompts, seconds = tokens[None, :PROMPT_TOKENS].to(model.device), []
    model.eval()
    for _ in range(1 + _TIMED_CALLS):
        began = time.perf_counter()
        generate(model, prompts).cpu()
        seconds.append(time.perf_counter() - began)
    return NEW_TOKENS / statistics.median(seconds[1:])
