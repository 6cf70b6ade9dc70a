"""Running launches that are planned from tensors' addresses and layouts.

torch's allocator hands out the same addresses at every step of a loop, so most calls find their plan ready.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsemesh.core.replay.recorder import Recorder, recording
from sparsemesh.core.replay.tape import Place
from sparsemesh.hopper.descriptors import Launch


class View(NamedTuple):
    """All that a launch knows of a tensor. It does not keep the tensor alive."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def view(tensor: Tensor) -> View:
    """Describe a tensor."""
    return View(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)


def views(*tensors: Tensor | None) -> list[View | None]:
    """Describe those that are there. A pass has dozens, and `view` would take twice as long."""
    new = tuple.__new__
    return [None if t is None else new(View, (t.data_ptr(), t.shape, t.stride(), t.dtype)) for t in tensors]


Plan = Callable[..., Sequence[Launch]]
_MARK = 80


@lru_cache(maxsize=2048)
def _prepared(plan: Plan, device: int, *arguments: Hashable) -> Callable[[], None]:
    from sparsemesh.hopper import driver  # Only here, because it imports cuda-bindings.

    return driver.prepare(plan(*arguments), device)


def run(plan: Plan, device: torch.device, *arguments: Hashable) -> None:
    """Start the launches of `plan(*arguments)`, a pure function, on the current stream of the current `device`."""
    if recorder := recording.get():
        _record(recorder, plan, device, arguments)
    else:
        _prepared(plan, device.index, *arguments)()


def _marked(argument: Any, recorder: Recorder) -> Any:
    """Each address gets the number of its buffer, plus one, above its own bits. A plan's sums keep that."""
    if isinstance(argument, View) and argument.address:
        return argument._replace(address=argument.address + (recorder.place(argument.address).buffer + 1 << _MARK))
    if isinstance(argument, tuple) and not isinstance(argument, View):
        return tuple.__new__(type(argument), [_marked(each, recorder) for each in argument])
    return argument


def _record(recorder: Recorder, plan: Plan, device: torch.device, arguments: tuple[Hashable, ...]) -> None:
    from sparsemesh.hopper import driver

    def place(word: int) -> Place | None:
        buffer, address = divmod(word, 1 << _MARK)
        return Place(buffer - 1, address - recorder.addresses[buffer - 1]) if buffer > 0 else None

    start = driver.prepare_movable(plan(*_marked(arguments, recorder)), device.index, place, recorder.addresses)
    start()
    recorder.add_launch(start)
