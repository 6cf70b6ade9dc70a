"""The compiled graphs that layers of one kind share. Dynamo's private names stay here.

A checkpoint's recomputation must run the graph that its forward ran. Dynamo tries a function's newest graph first, and
that may have been compiled in between. So each graph gets a function of its own, and we try the oldest first.
"""

from collections.abc import Callable
from itertools import count
from types import FunctionType
from typing import Any, Self

import torch
from torch import Tensor, fx, nn
from torch._dynamo import exc
from torch.utils._pytree import tree_leaves

from sparsemesh.core.notices import warn_once
from sparsemesh.hf.compiled import backend
from sparsemesh.hf.compiled.outputs import Recorded, abandon_recording, recording

MOST_GRAPHS = 32
"""For one kind of layer. Training and evaluation, with and without padding and adapters, take about a dozen."""

_SETTINGS = {
    "skip_nnmodule_hook_guards": False,  # Or a hook that is added later would never run.
    "specialize_float": True,  # Or a norm's epsilon becomes an input, and the layer is traced twice.
}
_IN_PIECES = _SETTINGS | {"recompile_limit": MOST_GRAPHS, "suppress_errors": True}
_numbers = count()

Result = tuple[Any, Recorded]
Forward = Callable[..., Any]


def _whole(names: tuple[str, ...], forward: Forward, layer: nn.Module, args: Any, kwargs: Any) -> Result | None:
    if not torch.compiler.is_dynamo_compiling():  # The graph's guards have refused the call.
        return None
    return recording(names, forward, layer, *args, **kwargs)


def _pieces(names: tuple[str, ...], forward: Forward, layer: nn.Module, args: Any, kwargs: Any) -> Result:
    return recording(names, forward, layer, *args, **kwargs)


def _copy(function: Any, name: str) -> Forward:
    """Dynamo keeps graphs with the code object, and what it has learnt about sizes under the code's name."""
    return FunctionType(function.__code__.replace(co_name=name), function.__globals__, name)


def _mark_sizes(arguments: object, width: int) -> None:
    """Left to itself, Dynamo compiles for the first length alone, and again at the second."""
    for each in tree_leaves(arguments):
        if isinstance(each, Tensor) and not isinstance(each, nn.Parameter):
            has_features = each.is_floating_point() and (each.dim() == 3 or each.shape[-1:] == (width,))
            has_features &= each.dim() != 4 or each.shape[-1] != each.shape[-2]
            torch._dynamo.maybe_mark_dynamic(each, list(range(each.dim() - has_features)))


def _first_line(error: BaseException) -> str:
    inner = getattr(error, "inner_exception", error)
    return f"{type(inner).__name__}: {str(inner).strip().partition(chr(10))[0]}"


class Graphs:
    """Runs a layer as one graph; or where Dynamo has to break that, as several; or else as it is."""

    def __init__(self, name: str, names: tuple[str, ...]) -> None:
        self.name, self.names = name, names
        self._own_name = f"{name}_{next(_numbers)}"
        self._graphs: list[Callable[..., Result | None]] = []
        self._pieces: Forward | None = None
        self._has_given_up = False

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """A copy of the model, such as a reference model, runs the same graphs."""
        return self

    def __reduce__(self) -> tuple[type, tuple[str, tuple[str, ...]]]:
        """Another process compiles for itself."""
        return type(self), (self.name, self.names)

    def run(self, forward: Forward, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Result:
        """The result of `forward(layer, *args, **kwargs)`, whose first argument is the hidden states."""
        call = self.names, forward, layer, args, kwargs
        result: Result | None
        try:
            for graph in self._graphs:
                result = graph(*call)
                if result is not None:
                    return result
            if self._pieces is not None:
                return self._run_pieces(self._pieces, call)
            return _pieces(*call) if self._has_given_up else self._compile(call)
        except BaseException:
            abandon_recording()
            raise

    def _compile(self, call: tuple[Any, ...]) -> Result:
        """With `fullgraph`, nothing has run when compiling fails, so the call can be made again in another way."""
        if len(self._graphs) == MOST_GRAPHS:
            return self._give_up(call, f"it has been compiled {MOST_GRAPHS} times")
        function, (*_, args, kwargs) = _copy(_whole, self._own_name), call
        _mark_sizes((args, kwargs), args[0].shape[-1])
        try:
            with torch._dynamo.config.patch(_SETTINGS):
                result: Result | None = torch.compile(function, backend=backend.lower, fullgraph=True)(*call)
        except (exc.Unsupported, exc.UserError):
            pass
        except exc.TorchDynamoException as error:
            return self._give_up(call, _first_line(error))
        else:
            if result is None:  # The user has turned the compiler off.
                return _pieces(*call)
            self._graphs.append(torch._dynamo.run(function))
            return result
        pieces = torch.compile(_copy(_pieces, self._own_name), backend=self._lower_piece, dynamic=True)
        result = self._run_pieces(pieces, call)
        self._pieces = pieces  # Not before, since the cause may have been a mistake in this one call.
        return result

    def _run_pieces(self, pieces: Forward, call: tuple[Any, ...]) -> Result:
        with torch._dynamo.config.patch(_IN_PIECES):
            result: Result = pieces(*call)
        return result

    def _lower_piece(self, graph: fx.GraphModule, inputs: list[Any]) -> Forward:
        try:
            return backend.lower(graph, inputs)
        except exc.RestartAnalysis:
            raise
        except Exception as error:
            self.warn(_first_line(error))
            return graph.forward

    def _give_up(self, call: tuple[Any, ...], cause: str) -> Result:
        result = _pieces(*call)  # If the call itself is at fault, this says so, and the next one is compiled.
        self._has_given_up = True
        self.warn(cause)
        return result

    def warn(self, cause: str) -> None:
        """Say why these layers are slower than the user expects."""
        warn_once(f"{self.name} runs without torch.compile: {cause}")
