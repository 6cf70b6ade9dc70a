"""Whether two views of one storage share any of its bytes."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray
from torch import Tensor

_ORIGIN = np.empty(1, np.uint8)


class Extent(NamedTuple):
    """The bytes of its storage that a tensor covers."""

    start: int
    end: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Extent":
        """An empty tensor covers none."""
        width = tensor.element_size()
        shape, strides = (*tensor.shape, width), (*(stride * width for stride in tensor.stride()), 1)
        start = int(tensor.storage_offset()) * width
        length = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        return cls(start, start + length if tensor.numel() else 0, shape, strides)

    def overlaps(self, other: "Extent") -> bool:
        """Exactly, since ranks may each fill a column of one matrix."""
        return self.start < other.end and other.start < self.end and np.shares_memory(self._array(), other._array())

    def _array(self) -> NDArray[np.uint8]:
        """It has addresses, but no memory behind them."""
        return as_strided(as_strided(_ORIGIN, (self.start + 1,), (1,))[-1:], self.shape, self.strides)
