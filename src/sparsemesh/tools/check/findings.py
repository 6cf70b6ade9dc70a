"""What a probe can find wrong with a result, and the dirty memory that lets it show."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sparsemesh.tools.check.accuracy import inaccuracy

Tensors = dict[str, Tensor]

NOT_FINITE, INACCURATE, NOT_REPEATED = "not finite", "inaccurate", "not repeatable"
_ALLOCATORS = {torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty, Tensor.new_empty_strided}


class _Soiling(TorchFunctionMode):
    """It sees only the calls that Python makes outside an operator."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        made = func(*args, **(kwargs or {}))
        if func in _ALLOCATORS and made.dtype != torch.bool:
            made.fill_(torch.nan if made.is_floating_point() else torch.iinfo(made.dtype).max)
        return made


@contextmanager
def dirty_memory(deterministic: bool = True) -> Iterator[None]:
    """Fresh buffers come full of NaN, so that what a kernel leaves unwritten cannot be right by luck.

    torch fills them itself, but only under deterministic algorithms, which also turn atomics off.
    """
    # The public switch also imports the compiler, which takes seconds.
    torch._C._set_deterministic_algorithms(deterministic, warn_only=True)
    try:
        with nullcontext() if deterministic else _Soiling():
            yield
    finally:
        torch._C._set_deterministic_algorithms(False)


def flaw(name: str, result: Tensor, plain: Tensor, exact: Tensor, ulps: float = 0, row_slack: float = 0) -> str | None:
    """Whether a result is finite, and meets the accuracy rule."""
    if not result.isfinite().all():
        return f"{NOT_FINITE}: {name}"
    off = inaccuracy(name, result, plain, exact, ulps, row_slack)
    return off and f"{INACCURATE}: {off}"


def change(results: Tensors, first: Tensors, repeat: int) -> str | None:
    """Whether the results have the bits of the first run's."""
    for name, result in results.items():
        if not torch.equal(*(each.contiguous().view(torch.uint8) for each in (result, first[name]))):
            return f"{NOT_REPEATED}: {name} differs in run {repeat + 1}"
    return None
