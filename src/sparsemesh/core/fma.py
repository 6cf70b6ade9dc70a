"""Launching Triton kernels, with a multiplication and an addition fused into one instruction under every version.

It is Triton's default up to 3.9, which warns that 3.10 will turn it off. We check and time with it on.
"""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsemesh.core.replay.recorder import Recorder, recording


class _Pointer:
    """What Triton's launcher needs of a tensor, in each replay."""

    def __init__(self, tensor: Tensor, recorder: Recorder) -> None:
        self._addresses, self.place = recorder.addresses, recorder.place(tensor.data_ptr())

    def data_ptr(self) -> int:
        return self._addresses[self.place.buffer] + self.place.offset


def _movable(argument: Any, recorder: Recorder) -> Any:
    """With a `_Pointer` for each tensor."""
    if isinstance(argument, Tensor):
        return _Pointer(argument, recorder)
    if isinstance(argument, tuple):
        return tuple.__new__(type(argument), [_movable(each, recorder) for each in argument])
    if isinstance(getattr(argument, "base", None), Tensor):  # A TMA descriptor.
        argument = copy(argument)
        argument.base = _Pointer(argument.base, recorder)
    return argument


def _starter(compiled: Any, device: int) -> Callable[[Any, Any], None]:
    """From a grid of three and the arguments. Like Inductor, it skips Triton's driver layer and its hooks."""
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
    stream = torch._C._cuda_getCurrentRawStream
    return lambda grid, arguments: run(*grid, stream(device), function, metadata, None, None, None, *arguments)


class with_fma:  # noqa: N801 (a decorator)
    """Put this above the `triton.jit` of a kernel that the host launches."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._starters: dict[object, Any] = {}

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., object]:
        return partial(self._run, grid)

    def _run(self, grid: tuple[int, ...], *arguments: Any, **named: Any) -> Any:
        compiled = self._kernel[grid](*arguments, **named, enable_fp_fusion=True)
        if recorder := recording.get():
            self._record(recorder, compiled, grid, arguments, named)
        return compiled

    def _record(self, recorder: Recorder, compiled: Any, grid: tuple[int, ...], arguments: Any, named: Any) -> None:
        if compiled is None:  # In the interpreter.
            recorder.is_spoiled = True
            return
        signature = self._kernel.signature
        bound = signature.bind(*arguments, **{name: named[name] for name in named.keys() & signature.parameters.keys()})
        bound.apply_defaults()
        run, sizes = _starter(compiled, torch.cuda.current_device()), (*grid, 1, 1)[:3]
        movable, addresses = [*_movable(bound.args, recorder)], recorder.addresses
        # Triton asks the driver about each pointer that is not a number.
        plain = [(at, *each.place) for at, each in enumerate(movable) if isinstance(each, _Pointer)]

        def start() -> None:
            for at, buffer, offset in plain:
                movable[at] = addresses[buffer] + offset
            run(sizes, movable)

        recorder.add_launch(start)

    def launch(self, blocks: int | tuple[int, int], tensors: Any, scalars: Any, constants: Any, warps: int = 4) -> None:
        """The same at half the host's time, for a kernel whose parameters are those three tuples, in that order.

        Any tensor but the first may be None. A scalar is a float, or an int of 32 bits that is not specialized on.
        """
        addresses, device = [None if each is None else each.data_ptr() for each in tensors], tensors[0].get_device()
        dtypes = [None if each is None else each.dtype for each in tensors]
        key = device, constants, warps, *dtypes, *[not each or not each % 16 for each in addresses]
        grid = (blocks, 1, 1) if isinstance(blocks, int) else (*blocks, 1)
        if (start := self._starters.get(key)) and not recording.get():
            start(grid, (*addresses, *scalars, *constants))
        else:
            # Without a limit, ptxas spills a little to fit one more block on an SM.
            compiled = self[grid](*tensors, *scalars, *constants, num_warps=warps, maxnreg=255)
            self._starters[key] = device >= 0 and compiled and _starter(compiled, device)
