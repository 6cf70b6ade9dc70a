"""What a trial will do: everything that its two runs have in common."""

from dataclasses import dataclass
from pathlib import Path

import torch

from sparsemesh.core.devices import host_memory
from sparsemesh.trial.models import GRANITE, TINY, TINY_QWEN, is_built_in, outline, tokenize
from sparsemesh.trial.split import Split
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

    def describe(self, where: str) -> str:
        """In two lines."""
        return (
            f"{self.model}: {self.parameters / 1e6:,.1f}M parameters in {self.dtype}, on {where}\n"
            f"{self.steps} steps of {self.batch_size} x {self.seq_len} with {self.optimizer}, "
            f"on {self.text_length:,} {self.text_unit} of text"
        )


def _memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return host_memory()


def _default_batch(model: str, device: torch.device) -> tuple[int, int]:
    if model == TINY:
        return 8, 128
    if model == TINY_QWEN:
        return 4, 2048 if device.type == "cuda" else 128
    if device.type != "cuda":
        return 1, 256
    if model != GRANITE:
        return 1, 2048
    # Stock needs about 11 GiB for the weights and the optimizer, and as much again for each 4096 tokens.
    sequences = min(_memory_of(device) // (12 * _GIB) - 1, 4)
    return (sequences, 4096) if sequences > 0 else (1, 512)


def _dtype(name: str | None, device: torch.device) -> torch.dtype:
    """Not autocast: under it transformers' default would run its experts in float32, which is no fair race."""
    if name not in (None, "bfloat16", "float32"):
        raise ValueError(f"--dtype must be bfloat16 or float32; got {name!r}")
    is_native = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if name == "bfloat16" or (name is None and is_native) else torch.float32


def make_plan(
    model: str | None,
    text: Path | None,
    device: torch.device,
    *,
    steps: int | None = None,
    batch_size: int | None = None,
    seq_len: int | None = None,
    dtype: str | None = None,
    split: Split | None = None,
) -> tuple[Plan, list[int]]:
    """Fill in the defaults, and tokenize the text. Raises ValueError for a model, text or split that will not do."""
    on_gpu, weights = device.type == "cuda", _dtype(dtype, device)
    model = model or (TINY_QWEN if split else GRANITE if on_gpu else TINY)
    content = default_text() if text is None else read_text(text)
    shell = outline(model)
    tokens, unit = tokenize(model, content, shell.get_input_embeddings().num_embeddings)
    size = shell.num_parameters() * weights.itemsize
    # AdamW holds two more copies of the weights, beside them and their gradients. Adafactor holds next to nothing,
    # but its statistics would be those of a shard.
    adam = split is not None or 4 * size < _memory_of(device) / 2
    if (needed := (4 if adam else 2) * size) > _memory_of(device):
        raise ValueError(
            f"--model: training {model!r} on one device takes over {needed / _GIB:,.0f} GiB, and this one has "
            f"{_memory_of(device) / _GIB:,.0f}; give a smaller model, or see `sparsemesh simulate plan`"
        )
    adam_rate = {TINY: 3e-3, TINY_QWEN: 1e-3, GRANITE: 5e-4}.get(model, 2e-5)
    default_size, default_length = _default_batch(model, device)
    readers = split.readers if split else 1
    positions = getattr(shell.config.get_text_config(), "max_position_embeddings", default_length)
    plan = Plan(
        model=model,
        parameters=shell.num_parameters(),
        device=str(device),
        dtype=str(weights).removeprefix("torch."),
        optimizer="AdamW" if adam else "Adafactor",
        learning_rate=adam_rate if adam else 50 * adam_rate,  # Adafactor's is relative to the weights, about 0.02.
        steps=steps or (20 if split else 40 if is_built_in(model) and (on_gpu or model == TINY) else 10),
        batch_size=batch_size or -(-default_size // readers) * readers,
        seq_len=min(seq_len or min(default_length, positions), len(tokens)),
        text_length=len(tokens),
        text_unit=unit,
    )
    if split:
        split.check(shell, plan.batch_size, plan.seq_len)
    return plan, tokens
