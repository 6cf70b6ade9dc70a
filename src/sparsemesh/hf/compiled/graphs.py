"""The compiled graphs that layers of one kind share. Dynamo's private names stay here.

A checkpoint's recomputation must run the graph that its forward ran. Dynamo tries a function's newest graph first, and
that may have been compiled in between. So each graph gets a function of its own, and we try the oldest first.
"""

from collections.abc import Callable
from functools import partial
from itertools import count
from types import FunctionType
from typing import Any, NamedTuple, Self

import torch
from torch import fx
from torch._dynamo import exc
from torch._dynamo.eval_frame import _debug_get_cache_entry_list
from torch.fx.experimental import _config as shapes_config

from sparsemesh.core.notices import warn_once
from sparsemesh.hf.compiled import backend
from sparsemesh.hf.compiled.lengths import TiedToLengthError, check_any_length, mark_sizes
from sparsemesh.hf.compiled.obstacles import clear_obstacles, find_obstacle
from sparsemesh.hf.compiled.outputs import Recorded, record_in_graph, recording_across_graphs
from sparsemesh.hf.experts.bypass import check_before_compiling

MOST_GRAPHS = 32
"""For one kind of layer. Training and evaluation, with and without padding and adapters, take about a dozen."""

_SETTINGS = {
    "skip_nnmodule_hook_guards": False,  # Or a hook that is added later would never run.
    "specialize_float": True,  # Or a float that differs among layers becomes an input, and they are traced twice.
}
_IN_PIECES = _SETTINGS | {"recompile_limit": MOST_GRAPHS, "suppress_errors": True}
_numbers = count()
_shapes: Any = shapes_config

Result = tuple[Any, Recorded]
Forward = Callable[..., Any]


class Call(NamedTuple):
    """`forward(*args, **kwargs)`, where `args` start with the layer and its hidden states."""

    forward: Forward
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    recomputes: bool = False
    """Whether backward is to compute the layer again, as under a checkpoint."""


class _Graph(NamedTuple):
    outline: object
    function: Forward
    """A copy of `_whole`."""
    run: Callable[..., Result | None]
    """Runs the function's graph, and never compiles."""


def _outline(call: Call) -> object:
    """The usual differences between calls. A graph's guards would find them too, but only after checking much else."""
    layer, hidden, *rest = call.args
    absent = [each is None for each in (*rest, *call.kwargs.values())]
    return call.recomputes, layer.training, hidden.requires_grad, hidden.shape[0] == 1, absent


def _whole(names: tuple[str, ...], forward: Forward, args: Any, kwargs: Any) -> Result | None:
    if not torch.compiler.is_dynamo_compiling():  # The graph's guards have refused the call.
        return None
    return record_in_graph(names, forward, args, kwargs)


def _pieces(forward: Forward, args: Any, kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _copy(function: Any, name: str) -> Forward:
    """Dynamo keeps graphs with the code object, and what it has learnt about sizes under the code's name."""
    return FunctionType(function.__code__.replace(co_name=name), function.__globals__, name)


def _has_graph(function: Forward) -> bool:
    return bool(_debug_get_cache_entry_list(function))


def _first_line(error: BaseException) -> str:
    inner = getattr(error, "inner_exception", error)
    line, *_ = str(inner).strip().split("\n")
    return line if isinstance(inner, TiedToLengthError) else f"{type(inner).__name__}: {line}"


class Graphs:
    """Runs a layer as one graph, or as several where Dynamo has to break that."""

    def __init__(self, name: str, recorded: tuple[str, ...]) -> None:
        self._name, self._recorded = name, recorded
        self._code_name = f"{name}_{next(_numbers)}"
        self._graphs: list[_Graph] = []
        self._pieces: Forward | None = None
        self._failure: str | None = None
        self._can_recompute = True
        self._tokens: tuple[int, ...] = ()
        """The batch size and length of the last call that may have compiled."""
        self._tied_to: tuple[int, ...] | None = None
        """Those of a call whose pieces hold for no others. It keeps them, as its recomputation must match it."""

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """A copy of the model, such as a reference model, runs the same graphs."""
        return self

    def __reduce__(self) -> tuple[type, tuple[str, tuple[str, ...]]]:
        """Another process compiles for itself."""
        return type(self), (self._name, self._recorded)

    def run(self, call: Call) -> Result | None:
        """The layer's result, and what was recorded in it. None if nothing has run, and the layer must run as it is."""
        outline = _outline(call)
        for graph in self._graphs:
            if graph.outline == outline and (result := graph.run(self._recorded, *call[:3])) is not None:
                return result
        if self._failure or self._tied_to not in (None, call.args[1].shape[:2]):
            return None
        if call.recomputes and not (self._can_recompute and self._pieces is None):
            return None
        if clear_obstacles(call.args[0]):
            return self.run(call)
        if obstacle := find_obstacle(call.args[0]):
            self.warn(obstacle)
            return None
        check_before_compiling(call.args[0])
        self._tokens = call.args[1].shape[:2]
        return self._compile(call) if self._pieces is None else self._run_pieces(self._pieces, call)

    def warn(self, cause: str) -> None:
        """Say why these layers are slower than the user expects."""
        warn_once(f"{self._name} runs without torch.compile: {cause}")

    def _compile(self, call: Call) -> Result | None:
        """With `fullgraph`, nothing has run when compiling fails, so the call can be made again in another way."""
        # `torch.compiler.reset` empties them.
        self._graphs = [graph for graph in self._graphs if _has_graph(graph.function)]
        if len(self._graphs) >= MOST_GRAPHS:
            cause = f"it has been compiled {MOST_GRAPHS} times, for calls that keep changing"
            return None if call.recomputes else self._give_up(call, cause)
        function = _copy(_whole, self._code_name)
        mark_sizes((call.args, call.kwargs))
        try:
            with torch._dynamo.config.patch(_SETTINGS):
                compiled = torch.compile(
                    function, backend=partial(self._lower, recomputes=call.recomputes), fullgraph=True
                )
                result: Result | None = compiled(self._recorded, *call[:3])
            return result
        except Exception as error:
            if _has_graph(function):  # It failed as it ran, perhaps for want of memory.
                raise
            is_break, cause = isinstance(error, exc.Unsupported | exc.UserError), _first_line(error)
        finally:
            if _has_graph(function):
                self._graphs.append(_Graph(_outline(call), function, torch._dynamo.run(function)))
        if call.recomputes:  # The caller tries again inside a checkpoint.
            return None
        if not is_break:
            return self._give_up(call, cause)
        pieces = torch.compile(_copy(_pieces, self._code_name), backend=self._lower_piece, dynamic=True)
        result = self._run_pieces(pieces, call)
        self._pieces = pieces  # Not before, since the cause may have been a mistake in this one call.
        return result

    def _run_pieces(self, pieces: Forward, call: Call) -> Result:
        with (
            torch._dynamo.config.patch(_IN_PIECES),
            _shapes.patch(use_duck_shape=False),  # Or a first length that equals a width would be tied to it.
            recording_across_graphs(self._recorded) as recorded,
        ):
            return pieces(*call[:3]), recorded

    def _lower(self, graph: fx.GraphModule, inputs: list[Any], recomputes: bool = False) -> Forward:
        check_any_length(graph, inputs, self._tokens, "its code loops over the tokens")
        try:
            lowered = backend.lower(graph, inputs, recomputes)
            check_any_length(graph, inputs, self._tokens, "the compiler fixes its length")
            return lowered
        except Exception as error:
            self._can_recompute &= not recomputes or isinstance(error, exc.RestartAnalysis)
            raise

    def _lower_piece(self, graph: fx.GraphModule, inputs: list[Any]) -> Forward:
        try:
            return self._lower(graph, inputs)
        except exc.RestartAnalysis:
            raise
        except Exception as error:
            if isinstance(error, TiedToLengthError):
                self._tied_to = self._tokens
            self.warn(_first_line(error))
            return graph.forward

    def _give_up(self, call: Call, cause: str) -> Result:
        out = _pieces(*call[:3])  # If the call itself is at fault, this says so, and the next one is compiled.
        self._failure = cause
        self.warn(cause)
        return out, {}
