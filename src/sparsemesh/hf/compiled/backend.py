"""Inductor, with our partitioners."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from sparsemesh.hf.compiled.partitioners import KeepChoices, KeepOnlyChoices

_SETTINGS = {
    "force_non_lazy_backward_lowering": True,  # A failure in the middle of backward would leave no way out.
    "activation_memory_budget": 1.0,  # On a budget of 0, the partitioner saves nothing, whatever it is told.
}


def lower(graph: fx.GraphModule, inputs: list[Any], recomputes: bool = False) -> Callable[..., Any]:
    """A backend for `torch.compile`. A graph that `recomputes` takes the place of a checkpoint."""
    from torch._inductor.compile_fx import compile_fx

    partitioner = KeepOnlyChoices() if recomputes else KeepChoices()
    with torch._functorch.config.patch(_SETTINGS):
        compiled: Any = compile_fx(graph, inputs, config_patches={"custom_partitioner_fn": partitioner})
    return compiled  # type: ignore[no-any-return]
