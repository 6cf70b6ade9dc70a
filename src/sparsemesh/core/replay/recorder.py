"""Making a tape from a call as it runs.

Torch's ops are seen from a dispatch mode, and our launchers report their kernels. A call gets no tape if it does
anything but allocate, take views, copy an input and launch, or if it launches on memory that is not its own.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from sparsemesh.core.operators import kernel_of
from sparsemesh.core.replay.tape import Make, New, Place, Step, Tape

_EMPTY = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_ZEROS = ("zeros", "new_zeros")
_COPIES = ("_to_copy", "to", "clone", "contiguous")
_ALIGNMENT = 512
"""That of torch's allocator."""
_guards: Any = torch._C._dynamo.guards

recording: ContextVar["Recorder | None"] = ContextVar("recording", default=None)


@dataclass
class _Buffer:
    """Time is counted in launches. An input has no `make`."""

    start: int
    size: int
    storage: Callable[[], object]
    """None once it is freed."""
    make: Make | None = None
    layout: object = None
    is_empty: bool = False
    """Whether it starts without values."""
    born: int = 0
    last_used: int = -1


def _span(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.storage_offset()


def _empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device) -> Make:
    """On a GPU it is Inductor's way, past the dispatcher."""
    sizes = tuple(shape), tuple(strides)
    if device.type == "cuda":
        return lambda _: _guards._empty_strided_cuda(*sizes, dtype)
    return lambda _: torch.empty_strided(*sizes, dtype=dtype, device=device)


class Recorder(TorchDispatchMode):
    """Good for one call."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.addresses = [each.data_ptr() for each in inputs]
        """Those of the buffers in the call that is running, be it this one or a replay."""
        self.is_spoiled = len(set(map(id, inputs))) < len(inputs)  # A copy could be of either.
        self._inputs, self._starts = inputs, list[Callable[[], object]]()
        self._buffers = [_Buffer(each.data_ptr(), _span(each), ref(each.untyped_storage())) for each in inputs]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or torch imports its compiler, which takes seconds."""
        return False

    def run(self, function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        """Call it, and record what it does."""
        token = recording.set(self)
        _push_mode(self)  # `with` would also set flags that all threads share.
        try:
            return function(*arguments, **named)
        finally:
            _pop_mode()
            recording.reset(token)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kernel := kernel_of(op):
            return self.run(kernel, *args)
        result, name = op(*args, **(options := kwargs or {})), op._schema.name.removeprefix("aten::")
        source = next((number for number, each in enumerate(self._inputs) if args and each is args[0]), None)
        results = result if isinstance(result, (list, tuple)) else [result]
        if op.is_view and all(each.untyped_storage() is args[0].untyped_storage() for each in results):
            return result
        if name in _EMPTY and result.device == self._inputs[0].device:
            self._add(result, _empty(result.shape, result.stride(), result.dtype, result.device), True)
        elif name in _ZEROS and result.device == self._inputs[0].device:
            make = _empty(result.shape, result.stride(), result.dtype, result.device)
            self._add(result, lambda inputs: make(inputs).zero_(), False)
        elif name in _COPIES and source is not None and not any(isinstance(each, Tensor) for each in args[1:]):
            rest = args[1:]
            self._add(result, lambda inputs: op(inputs[source], *rest, **options), False)
        else:
            self.is_spoiled = True
        return result

    def _add(self, tensor: Tensor, make: Make, is_empty: bool) -> None:
        start, storage, now = tensor.data_ptr(), ref(tensor.untyped_storage()), len(self._starts)
        self._buffers.append(_Buffer(start, _span(tensor), storage, make, _layout(tensor), is_empty, now, now))
        self.addresses.append(start)

    def place(self, address: int) -> Place:
        """Where it lies. If two inputs overlap there, the tape could not tell which of a later call's is meant."""
        found = [
            Place(number, address - each.start)
            for number, each in enumerate(self._buffers)
            if 0 <= address - each.start < each.size and each.storage() is not None
        ]
        self.is_spoiled |= len(found) != 1
        return found[0] if found else Place(0, address - self.addresses[0])

    def add_launch(self, start: Callable[[], object]) -> None:
        """After a launch: a function that repeats it on `addresses`."""
        for each in self._buffers:
            if each.storage() is not None:
                each.last_used = len(self._starts)
        self._starts.append(start)

    def tape(self, results: Sequence[Tensor]) -> Tape | None:
        """Of the call that gave these results, if it can be replayed."""
        made = {number: each for number, each in enumerate(self._buffers) if each.make}
        known = {(id(each.storage()), each.layout): number for number, each in made.items()}
        kept = [known.get((id(each.untyped_storage()), _layout(each)), -1) for each in results]
        if self.is_spoiled or -1 in kept or not self._starts:
            return None
        # Temporaries that come and go together share an allocation.
        groups = defaultdict[tuple[int, int, int], list[int]](list)
        for number, each in made.items():
            groups[each.born, each.last_used, -1 if each.is_empty and number not in kept else number].append(number)
        news, frees = defaultdict[int, list[New]](list), defaultdict[int, list[int]](list)
        for (born, last_used, _), numbers in groups.items():
            news[born].append(self._new(numbers))
            frees[last_used] += [] if numbers[0] in kept else numbers[:1]
        starts = [*self._starts, *[lambda: None] * (len(self._starts) in news)]
        steps = [Step(tuple(news[now]), start, tuple(frees[now])) for now, start in enumerate(starts)]
        return Tape(self.addresses, steps, kept)

    def _new(self, numbers: list[int]) -> New:
        if len(numbers) == 1 and (make := self._buffers[numbers[0]].make):
            return New(make, (Place(numbers[0], 0),))
        parts, size = [], 0
        for number in numbers:
            parts.append(Place(number, size))
            size += -(-self._buffers[number].size // _ALIGNMENT) * _ALIGNMENT
        return New(_empty((size,), (1,), torch.uint8, self._inputs[0].device), tuple(parts))
