"""Fusing a multiplication and an addition into one instruction, under every version of Triton.

It is Triton's default up to 3.9, which warns that 3.10 will turn it off. The kernels are checked and timed with it on.
"""

from collections.abc import Callable
from functools import partial
from typing import Any


class with_fma:  # noqa: N801 (a decorator)
    """Put this above the `triton.jit` of a kernel that the host launches."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., object]:
        return partial(self._kernel[grid], enable_fp_fusion=True)
