"""Which calls share a tape.

Between two calls, the rest of a model empties the CPU's caches, and each function that a call enters then costs
microseconds. So one of Dynamo's guards compares all the tensors, and the dispatcher's state with them.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce, wraps
from operator import or_
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from sparsemesh.core.arguments import is_autocasting
from sparsemesh.core.replay.recorder import Recorder
from sparsemesh.core.replay.tape import Tape

Function = Callable[..., Sequence[Tensor]]

_MOST_KEYS, _MOST_ALIKE = 8192, 8
_PLAIN = {Tensor, torch.nn.Parameter}
_C: Any = torch._C
_UNUSUAL_KEYS = ~(_C.DispatchKeySet(_C.DispatchKey.BackendSelect).add(_C.DispatchKey.ADInplaceOrView)).raw_repr()
_environment: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]  # `os.environ.get` enters four.


@dataclass(slots=True)
class _Signature:
    """Of a call that has succeeded."""

    accepts: Callable[..., bool]
    """Takes the tensors."""
    autocast: torch.dtype | None
    is_recorded: bool = False
    tape: Tape | None = None


_signatures: dict[object, list[_Signature]] = {}


def forget_tapes() -> None:
    """Call this when anything changes that a call depends on, and that its signature does not have."""
    _signatures.clear()


def _is_on_gpu(x: Tensor) -> bool:
    return x.is_cuda


def replayed(*variables: str) -> Callable[[Function], Function]:
    """For a function of flat arguments, the first a tensor, that gives new tensors.

    What it does may depend on its tensors' layouts and 16-byte alignment, on its other positional arguments, on
    autocast, and on these environment variables. Those make its signature, and keyword arguments must add nothing to
    them. The first call of a signature compiles and warns, and the second is recorded.
    """
    names = [*map(os.fsencode, variables)]

    def decorate(function: Function) -> Function:
        @wraps(function)
        def call(*arguments: Any, **named: Any) -> Sequence[Tensor]:
            if torch.compiler.is_compiling() or type(x := arguments[0]) not in _PLAIN or not _is_on_gpu(x):
                return function(*arguments, **named)
            needs_gradient = torch.is_grad_enabled() and _C._any_requires_grad(*arguments)
            # The guards overlook some modes, such as a recorder.
            if needs_gradient or forward_ad._current_level >= 0 or _C._len_torch_dispatch_stack():
                return function(*arguments, **named)
            inputs = [each for each in arguments if type(each) in _PLAIN]
            others = [... if type(each) in _PLAIN else (*each,) if type(each) is list else each for each in arguments]
            try:
                pointers = [each.data_ptr() for each in inputs]
                alignments = reduce(or_, pointers) % 16 and tuple([each % 16 for each in pointers])
                alike = _signatures.get(
                    key := (call, x.numel(), alignments, *others, *map(_environment.get, names)), ()
                )
            except (RuntimeError, TypeError):  # A tensor has no memory, or an argument no hash.
                return function(*arguments, **named)
            for found in alike:
                if found.accepts(*inputs) and (not found.autocast or found.autocast == _autocast_dtype(x)):
                    break
            else:
                results = function(*arguments, **named)
                _note(key, arguments, inputs)
                return results
            if (index := x.get_device()) >= 0 and index != _C._cuda_getDevice():
                with torch.cuda.device(index):
                    return call(*arguments, **named)
            if found.tape:
                return found.tape.play(inputs, pointers)
            return _record_once(found, partial(function, *arguments, **named), inputs)

        return call

    return decorate


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    return torch.get_autocast_dtype(x.device.type) if is_autocasting(x.device) else None


def _note(key: object, arguments: tuple[Any, ...], inputs: list[Tensor]) -> None:
    """Not under a transform or a tracer, which have to see the ops. So no guard accepts a call under those."""
    has_subclass = sum(isinstance(each, Tensor) for each in arguments) > len(inputs)
    if has_subclass or _C._dispatch_tls_local_include_set().raw_repr() & _UNUSUAL_KEYS:
        return
    if len(_signatures) >= _MOST_KEYS:
        _signatures.clear()
    guards = _C._dynamo.guards.TensorGuards(*inputs, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    _signatures[key] = [_Signature(guards.check, _autocast_dtype(inputs[0])), *_signatures.get(key, ())][:_MOST_ALIKE]


def _record_once(signature: _Signature, work: Callable[[], Sequence[Tensor]], inputs: list[Tensor]) -> Sequence[Tensor]:
    if signature.is_recorded:
        return work()
    results: Sequence[Tensor] = (recorder := Recorder(inputs)).run(work)
    signature.tape, signature.is_recorded = recorder.tape(results), True
    return results
