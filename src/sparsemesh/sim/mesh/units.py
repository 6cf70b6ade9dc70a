"""Quantities as people type them, such as `450 GB/s` and `2 us`, and back."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

_DECIMAL = {"": 1.0, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15}
_BINARY = {"": 1.0, "Ki": 2.0**10, "Mi": 2.0**20, "Gi": 2.0**30, "Ti": 2.0**40}
_PREFIXES = _DECIMAL | _BINARY | {"K": 1e3}
_QUANTITY = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)(.*)")


def _spelled(units: Mapping[str, float], endings: tuple[str, ...] = ("",)) -> dict[str, float]:
    return {
        prefix + unit + ending: scale * size
        for prefix, scale in _PREFIXES.items()
        for unit, size in units.items()
        for ending in endings
    }


class Kind(NamedTuple):
    """One sort of quantity. Its values are floats in the base unit: bytes, seconds, or so many a second."""

    example: str
    read: Mapping[str, float]
    written: Mapping[str, float]
    """From the smallest up."""
    any_case: bool = False
    """Not where the case tells bytes from bits."""

    def parse(self, typed: object) -> float:
        """Raise ValueError for what has no unit, or could mean two things."""
        text = "".join(str(typed).split())
        match = _QUANTITY.fullmatch(text)
        if match and match[2].startswith(","):
            raise ValueError(f"the comma in {typed!r} could mean two things; write it like {self.example}")
        if match:
            number, unit = float(match[1]), match[2].casefold() if self.any_case else match[2]
            if (unit in self.read or (number == 0 and not unit)) and math.isfinite(number * self.read.get(unit, 1)):
                return number * self.read.get(unit, 1)
        case = "" if self.any_case else " (B is a byte, and b a bit)"
        raise ValueError(f"cannot read {typed!r}; give a number with its unit, like {self.example}{case}")

    def show(self, value: float, digits: int = 3) -> str:
        """In the largest unit that leaves a number of one or more."""
        fitting = [unit for unit, size in self.written.items() if size <= value] or list(self.written)[:1]
        return f"{float(f'{value / self.written[fitting[-1]]:.{digits}g}'):.12g} {fitting[-1]}"


_BYTES = {"B": 1.0, "Byte": 1.0, "byte": 1.0, "Bytes": 1.0, "bytes": 1.0}
_SECONDS = {"n": 1e-9, "u": 1e-6, "\N{GREEK SMALL LETTER MU}": 1e-6, "m": 1e-3, "": 1.0}

SIZE = Kind("80 GiB", _spelled(_BYTES), {f"{prefix}B": size for prefix, size in _BINARY.items()})
BANDWIDTH = Kind(
    "450 GB/s or 400 Gb/s",
    _spelled(_BYTES | {"b": 1 / 8, "bit": 1 / 8, "bits": 1 / 8}, ("/s", "/sec", "ps")),
    {f"{prefix}B/s": size for prefix, size in _DECIMAL.items()},
)
TIME = Kind(
    "2 us",
    {prefix + unit: size for prefix, size in _SECONDS.items() for unit in ("s", "sec")},
    {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0},
    any_case=True,
)
FLOPS = Kind(
    "690 TFLOP/s",
    {unit.casefold(): size for unit, size in _spelled({"FLOP": 1.0}, ("/s", "s", "s/s")).items()},
    {f"{prefix}FLOP/s": size for prefix, size in _DECIMAL.items()},
    any_case=True,
)
