"""What `patch` knows of a family of models."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn


def _nothing(*_: Any) -> dict[str, Any]:
    return {}


def _no_obstacle(config: Any) -> str:
    return ""


def _always(config: Any) -> bool:
    return True


class Family(NamedTuple):
    """A file in `families` has one, as `FAMILY`."""

    decoder: type[nn.Module]
    """The stack of layers."""
    layers: tuple[type[nn.Module], ...]
    """Our classes. Each takes the place of its last base: a module keeps its state, and changes its class."""
    miniature: Callable[[Any], dict[str, Any]] = _nothing
    """From a config, the further settings that make the model of a rehearsal small."""
    more_masks: Callable[[Any, Tensor, Tensor | None, Any], dict[str, Any]] = _nothing
    """From the config, the new tokens, the padding mask and the KV cache, what else the decoder wants as masks."""
    keeps_every_token: bool = True
    """Whether the KV cache has a row for each token, and so can tell where it was padded."""
    obstacle: Callable[[Any], str] = _no_obstacle
    """Why a model of this config must keep its own attention, if so."""
    check_call: Callable[[Any], object] = _nothing
    """Is given the decoder before each forward, and raises ValueError if that would be wrong."""
    is_sparse: Callable[[Any], bool] = _always
    """Whether a model of this config has any sparse attention. If not, it is like any other model."""

    def positional(self) -> tuple[str, ...]:
        """The decoder's arguments, in order. The fourth is the KV cache, whose name differs among releases."""
        _, *names, _ = inspect.signature(self.decoder.forward).parameters
        return tuple(names)
