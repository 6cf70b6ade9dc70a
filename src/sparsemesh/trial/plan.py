"""What a trial will do: everything that its two runs have in common."""

from dataclasses import dataclass
from pathlib import Path

import torch

from sparsemesh.card import host_memory
from sparsemesh.trial.models import GRANITE, TINY, is_built_in, outline, tokenize
from sparsemesh.trial.text import default_text, read_text

_GIB = 2**30


@dataclass(frozen=True)
class Plan:
    """The settings of a trial."""

    model: str
    parameters: int
    device: str
    dtype: str
    optimizer: str
    learning_rate: float
    steps: int
    batch_size: int
    seq_len: int
    text_length: int
    text_unit: str


def _memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return host_memory()


def _default_batch(model: str, device: torch.device) -> tuple[int, int]:
    if model == TINY:
        return 8, 128
    if device.type != "cuda":
        return 1, 256
    if model != GRANITE:
        return 1, 2048
    # Stock needs about 11 GiB for the weights and the optimizer, and as much again for each 4096 tokens.
    sequences = min(_memory_of(device) // (12 * _GIB) - 1, 4)
    return (sequences, 4096) if sequences > 0 else (1, 512)


def make_plan(
    model: str | None,
    text: Path | None,
    device: torch.device,
    *,
    steps: int | None = None,
    batch_size: int | None = None,
    seq_len: int | None = None,
) -> tuple[Plan, list[int]]:
    """Fill in the defaults, and tokenize the text. Raises ValueError for a model or a text that will not do."""
    on_gpu = device.type == "cuda"
    model = model or (GRANITE if on_gpu else TINY)
    content = default_text() if text is None else read_text(text)
    shell = outline(model)
    tokens, unit = tokenize(model, content, shell.get_input_embeddings().num_embeddings)
    # Not autocast: under it transformers' default would run its experts in float32, which is no fair race.
    dtype = torch.bfloat16 if on_gpu and torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    # AdamW holds two more copies of the weights, beside them and their gradients. Adafactor holds next to nothing.
    adam = 4 * shell.num_parameters() * dtype.itemsize < _memory_of(device) / 2
    adam_rate = {TINY: 3e-3, GRANITE: 5e-4}.get(model, 2e-5)
    default_size, default_length = _default_batch(model, device)
    positions = getattr(shell.config.get_text_config(), "max_position_embeddings", default_length)
    plan = Plan(
        model=model,
        parameters=shell.num_parameters(),
        device=str(device),
        dtype=str(dtype).removeprefix("torch."),
        optimizer="AdamW" if adam else "Adafactor",
        learning_rate=adam_rate if adam else 50 * adam_rate,  # Adafactor's is relative to the weights, about 0.02.
        steps=steps or (40 if is_built_in(model) and (on_gpu or model == TINY) else 10),
        batch_size=batch_size or default_size,
        seq_len=min(seq_len or min(default_length, positions), len(tokens)),
        text_length=len(tokens),
        text_unit=unit,
    )
    return plan, tokens
