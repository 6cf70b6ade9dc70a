"""What transformers records through hooks inside a layer, such as `router_logits`. Its private names stay here.

The hooks append to lists in a context variable, which Dynamo cannot read. So a compiled layer gives them lists of its
own, and returns those. It does so whether or not they are asked for, because a checkpoint's recomputation is never
asked, and has to run the same graph.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils.output_capturing import _active_collector, maybe_install_capturing_hooks

Recorded = dict[str, list[Tensor]]


def recordable(decoder: nn.Module) -> tuple[str, ...]:
    """What a compiled layer returns. Hidden states are recorded outside it, and attention weights are too large."""
    names = getattr(decoder, "can_record_outputs", ())
    return tuple(name for name in names if name != "hidden_states" and "attentions" not in name)


def install_hooks(decoder: nn.Module) -> None:
    """Transformers would install them when they are first needed, which may be between a forward and its backward."""
    if isinstance(decoder, PreTrainedModel):
        maybe_install_capturing_hooks(decoder)


def wants_attentions() -> bool:
    """Whether the running forward records the attention weights."""
    return any("attentions" in name for name in _active_collector.get() or ())


def record_in_graph(
    names: tuple[str, ...], forward: Callable[..., Any], args: Any, kwargs: Any
) -> tuple[Any, Recorded]:
    """For Dynamo to trace whole. No other thread sees the lists, since they exist only while it does."""
    recorded: Recorded = {name: [] for name in names}
    token = _active_collector.set(recorded)
    out = forward(*args, **kwargs)
    _active_collector.reset(token)
    return out, recorded


@contextmanager
def recording_across_graphs(names: tuple[str, ...]) -> Iterator[Recorded]:
    """Keep the lists where transformers does under `torch.compile`, for hooks inside and between the graphs."""
    recorded: Recorded = {name: [] for name in names}
    _active_collector.global_var, _active_collector.compiling = recorded, True
    try:
        yield recorded
    finally:
        _active_collector.reset(None)


def hand_over(recorded: Recorded) -> None:
    """Give the running forward those of a layer's outputs that it asked for."""
    wanted = _active_collector.get() or {}
    for name in recorded.keys() & wanted.keys():
        wanted[name].extend(recorded[name])
