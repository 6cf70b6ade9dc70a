"""Launching Triton kernels, with a multiplication and an addition fused into one instruction under every version.

It is Triton's default up to 3.9, which warns that 3.10 will turn it off. We check and time with it on.
"""

from collections.abc import Callable
from functools import partial
from typing import Any


class with_fma:  # noqa: N801 (a decorator)
    """Put this above the `triton.jit` of a kernel that the host launches."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._compiled: dict[object, Any] = {}

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., object]:
        return partial(self._kernel[grid], enable_fp_fusion=True)

    def launch(self, blocks: int, tensors: Any, scalars: Any, constants: Any, warps: int = 4) -> None:
        """The same at half the host's time, for a kernel whose parameters are those three tuples, in that order.

        A scalar is a float, or an int of 32 bits that the kernel does not specialize on.
        """
        addresses, device = [each.data_ptr() for each in tensors], tensors[0].get_device()
        key = device, constants, warps, *[each.dtype for each in tensors], *[each % 16 for each in addresses]
        if compiled := self._compiled.get(key):
            compiled[blocks, 1, 1](*addresses, *scalars, *constants)
        else:
            # Without a limit, ptxas spills a little to fit one more block on an SM.
            compiled = self[blocks,](*tensors, *scalars, *constants, num_warps=warps, maxnreg=255)
            self._compiled[key] = device >= 0 and compiled
