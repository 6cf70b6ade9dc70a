"""Telling the user, without stopping their run, that it is slower than it could be."""

import warnings
from functools import cache


@cache
def warn_once(message: str) -> None:
    """Warn once a process for each cause."""
    warnings.warn(f"sparsemesh: {message}", RuntimeWarning, stacklevel=2)
