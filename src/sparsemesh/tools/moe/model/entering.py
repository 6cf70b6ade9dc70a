"""Checking a row's variants, so that one that fails costs only its own cells."""

import gc
import traceback
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch._dynamo.utils import counters

from sparsemesh.tools.bench.report import OURS, Record, failure, verdict
from sparsemesh.tools.moe.model.settings import COMPILED
from sparsemesh.trial.models import SAME_LOSS
from sparsemesh.trial.train import is_out_of_memory

Entrant = TypeVar("Entrant")
Note = Callable[[str], None]

# Rounding sends a few tokens to other experts, so the gradients themselves differ by more than their norms.
_BOUNDS = {"loss": SAME_LOSS, "gradient_norm": 0.1}


def count_graphs() -> int:
    """Those that Dynamo has compiled in this process."""
    return int(counters["stats"]["unique_graphs"])


def enter_each(entrants: Iterable[Entrant], enter: Callable[[Entrant], Record], note: Note) -> dict[str, Record]:
    """The record that `enter` gives for each, or that of its error."""
    records = {}
    for entrant in entrants:
        note(f"checking {(name := str(entrant))}")
        try:
            before, records[name] = count_graphs(), enter(entrant)
            if name.endswith(COMPILED) and count_graphs() == before:
                records[name] = {"status": "failed", "reason": "no layer was compiled; the warning above says why"}
        except Exception as error:
            if is_out_of_memory(error):
                records[name] = {
                    "status": "failed",
                    "reason": "out of memory; lower --layers, --batch-size or --seq-len",
                }
            else:
                records[name] = failure(error)
                if name.startswith(OURS):
                    traceback.print_exc()
        gc.collect()  # Models and trainers have cycles, and the next variant needs their memory.
        torch.cuda.empty_cache()
    return records


def _as_list(value: Any) -> list[float]:
    return value if isinstance(value, list) else [value]


def _difference(found: Record, stock: Record) -> str | None:
    for key in (key for key in _BOUNDS if key in found):
        for own, theirs in zip(_as_list(found[key]), _as_list(stock[key]), strict=True):
            if not abs(own - theirs) <= _BOUNDS[key] * theirs:
                return f"its {key.replace('_', ' ')} is {own:.4g}, and stock's {theirs:.4g}"
    return None


def hold_to_stock(records: dict[str, Record]) -> None:
    """Give a status to each that has run, from its losses and gradient norms against the first record's."""
    stock = next(iter(records.values()))
    for record in (each for each in records.values() if "status" not in each):
        if "loss" in stock:
            record |= verdict(_difference(record, stock))
        else:
            record |= {"status": "failed", "reason": "stock did not run, so there is nothing to check it against"}
