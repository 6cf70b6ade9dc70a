"""Which calls share a tape. The dispatcher's private names stay here."""

import os
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from sparsemesh.core.replay.recorder import Recorder
from sparsemesh.core.replay.tape import Tape

Function = Callable[..., Sequence[Tensor]]

_MOST_SIGNATURES = 2048
_PLAIN = {Tensor, torch.nn.Parameter}
_C: Any = torch._C
_UNUSUAL_KEYS = ~(_C.DispatchKeySet(_C.DispatchKey.BackendSelect).add(_C.DispatchKey.ADInplaceOrView)).raw_repr()
_SEEN, _NO_TAPE = object(), object()
_tapes: dict[object, Any] = {}


def forget_tapes() -> None:
    """Call this when anything changes that a call depends on, and that its signature does not have."""
    _tapes.clear()


def _is_on_gpu(x: Any) -> bool:
    return type(x) in _PLAIN and x.is_cuda


def _is_observed(arguments: tuple[Any, ...]) -> bool:
    """Whether something has to see the ops of this call: autograd, a mode, a transform, a tracer or a recorder."""
    return bool(
        (torch.is_grad_enabled() and _C._any_requires_grad(*arguments))
        or _C._dispatch_tls_local_include_set().raw_repr() & _UNUSUAL_KEYS
        or forward_ad._current_level >= 0
    )


def replayed(*variables: str) -> Callable[[Function], Function]:
    """For a function of flat arguments, the first a tensor, that gives new tensors.

    What it does may depend on its tensors' layouts and 16-byte alignment, on its other positional arguments, on
    autocast, and on these environment variables. Those make its signature, and keyword arguments must add nothing to
    them. The first call of a signature compiles and warns, and the second is recorded.
    """

    def decorate(function: Function) -> Function:
        @wraps(function)
        def call(*arguments: Any, **named: Any) -> Sequence[Tensor]:
            if torch.compiler.is_compiling() or not _is_on_gpu(x := arguments[0]) or _is_observed(arguments):
                return function(*arguments, **named)
            if (index := x.get_device()) >= 0 and index != _C._cuda_getDevice():
                with torch.cuda.device(index):
                    return call(*arguments, **named)
            autocast = torch.is_autocast_enabled(kind := "cuda" if index >= 0 else "cpu")
            parts: list[Any] = [function, autocast and torch.get_autocast_dtype(kind), *map(os.environ.get, variables)]
            inputs, pointers = [], []
            try:
                for each in arguments:
                    if type(each) in _PLAIN:
                        inputs.append(each)
                        pointers.append(pointer := each.data_ptr())
                        parts += each.shape, each.stride(), each.dtype, each.get_device(), pointer % 16, each.is_neg()
                    else:
                        parts.append(tuple(each) if type(each) is list else each)
                tape = _tapes.get(signature := tuple(parts))
            except (RuntimeError, TypeError):  # A tensor has no strides or no memory, or an argument no hash.
                return function(*arguments, **named)
            if type(tape) is Tape:
                return tape.play(inputs, pointers)
            return _first_calls(partial(function, **named), arguments, inputs, signature)

        return call

    return decorate


def _first_calls(
    function: Function, arguments: tuple[Any, ...], inputs: list[Tensor], signature: object
) -> Sequence[Tensor]:
    if _tapes.get(signature) is _SEEN:
        results: Sequence[Tensor] = (recorder := Recorder(inputs)).run(function, *arguments)
        _tapes[signature] = recorder.tape(results) or _NO_TAPE
        return results
    results = function(*arguments)
    if sum(isinstance(each, Tensor) for each in arguments) == len(inputs):  # A subclass would stay in the signature.
        if len(_tapes) >= _MOST_SIGNATURES:
            _tapes.clear()
        _tapes.setdefault(signature, _SEEN)
    return results
