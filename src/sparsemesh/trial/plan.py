"""What a trial will do: everything that its two runs have in common."""

from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

import torch

from sparsemesh.core.devices import host_memory
from sparsemesh.hf.parallel.sharding import check_packed_shards
from sparsemesh.moe.quantized.rounding import quantize
from sparsemesh.trial.adapter import require_peft
from sparsemesh.trial.models import GRANITE, TINY, TINY_QWEN, is_built_in, outline, with_our_attention
from sparsemesh.trial.packed import check_format, shapes_of, stored_format
from sparsemesh.trial.recipe import Recipe
from sparsemesh.trial.split import Split
from sparsemesh.trial.text import default_text, read_text
from sparsemesh.trial.tokens import tokenize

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
    records: int | None
    """How many the text has, unless it is plain."""
    recipe: Recipe
    stock_misfit: str | None
    """Why stock's run is not started, if only packed experts fit the device."""

    def describe(self, where: str) -> str:
        """In a few lines."""
        source = "text" if self.records is None else f"{self.records:,} record{'s' * (self.records > 1)}"
        lines = [
            f"{self.model}: {self.parameters / 1e6:,.1f}M parameters in {self.dtype}, on {where}",
            f"{self.steps} steps of {self.batch_size} x {self.seq_len} with {self.optimizer}, "
            f"on {self.text_length:,} {self.text_unit} of {source}",
        ]
        return "\n".join([*lines, *self.recipe.describe(self.dtype)])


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


def _settle(recipe: Recipe, name: str, shell: Any, split: Split | None) -> Recipe:
    """With a checkpoint's own format. Refuses what this model or a mesh cannot do."""
    stored = stored_format(shell.config)
    if stored and recipe.format not in (None, stored):
        raise ValueError(f"--quantize {recipe.format}: {name!r} is in {stored} already; leave --quantize out")
    if recipe.checkpointing and not shell.supports_gradient_checkpointing:
        raise ValueError(f"--checkpointing: transformers has none for {name!r}; leave it out")
    if split and (stored or recipe.format):
        check_packed_shards()
    return replace(recipe, format=stored or recipe.format)


def _bytes(shell: Any, recipe: Recipe, dtype: torch.dtype) -> tuple[int, int, int]:
    """Of the weights on stock's side and on ours, and of those that learn."""
    shapes = shapes_of(shell).values()
    whole, experts = shell.num_parameters() * dtype.itemsize, sum(map(prod, shapes)) * dtype.itemsize
    adapter = 4 * (recipe.lora or 0) * sum(count * (rows + columns) for count, rows, columns in shapes)
    if recipe.format is None:
        return whole + adapter, whole + adapter, adapter or whole
    packed = [quantize(torch.empty(shape, device="meta"), recipe.format) for shape in shapes]
    ours = whole - experts + sum(each.data.nbytes + each.scales.nbytes for each in packed)
    return whole + adapter, ours + adapter, adapter or whole - experts


def _misfit(needed: int, device: torch.device) -> str | None:
    if needed <= _memory_of(device):
        return None
    return f"takes over {needed / _GIB:,.0f} GiB, and this device has {_memory_of(device) / _GIB:,.0f}"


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
    recipe: Recipe | None = None,
) -> tuple[Plan, list[int]]:
    """Fill in the defaults, and tokenize the text. Raises ValueError for a model, text or split that will not do."""
    on_gpu, weights, recipe = device.type == "cuda", _dtype(dtype, device), recipe or Recipe()
    check_format(recipe.format)
    if recipe.lora:
        require_peft()
    model = model or (TINY_QWEN if split else GRANITE if on_gpu else TINY)
    content = default_text() if text is None else read_text(text)
    shell = with_our_attention(outline(model))
    recipe = _settle(recipe, model, shell, split)
    tokens, unit = tokenize(model, content, shell.get_input_embeddings().num_embeddings)
    stock, ours, learning = _bytes(shell, recipe, weights)
    # AdamW holds two more copies of what learns, beside its gradients. Adafactor holds next to nothing, but its
    # statistics would be those of a shard, and its steps are relative to weights that in LoRA start at zero.
    adam = split is not None or recipe.lora is not None or 4 * learning < (_memory_of(device) - stock + learning) / 2
    state = (3 if adam else 1) * learning
    if misfit := _misfit(ours + state, device):
        cures = ["a smaller model", *["--lora RANK"] * (not recipe.lora)]
        cures += ["--quantize FORMAT"] * (not recipe.format)
        raise ValueError(
            f"--model: training {model!r} {misfit}; give {' or '.join(cures)}, or see `sparsemesh simulate plan`"
        )
    adam_rate = {TINY: 3e-3, TINY_QWEN: 1e-3, GRANITE: 5e-4}.get(model, 2e-4 if recipe.lora else 2e-5)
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
        records=None if isinstance(content, str) else len(content),
        recipe=recipe,
        stock_misfit=_misfit(stock + state, device),
    )
    if split:
        split.check(shell, plan.batch_size, plan.seq_len)
    return plan, tokens
