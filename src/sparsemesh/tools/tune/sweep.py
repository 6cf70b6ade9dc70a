"""What the user asks of every op that is tuned."""

import re
from typing import NamedTuple

import torch

_NUMBER = r"\s*([1-9][0-9]{0,9})\s*"


class Sweep(NamedTuple):
    """The token counts and the passes."""

    tokens: tuple[int, ...]
    backward: tuple[bool, ...]
    """For each pass to tune, whether it is the backward one."""
    interpreted: bool
    """Triton's interpreter is slow and its bfloat16 is wrong, so jobs for it check small problems in float16."""

    @property
    def dtype(self) -> torch.dtype:
        """The one to check and time in."""
        return torch.float16 if self.interpreted else torch.bfloat16


def parse_sizes(text: str, count: int) -> list[int] | None:
    """That many positive integers with commas between, or None."""
    match = re.fullmatch(",".join([_NUMBER] * count), text)
    return list(map(int, match.groups())) if match else None


def parse_counts(text: str, option: str) -> tuple[int, ...]:
    """Counts and ranges with commas between. "A..B" doubles from A, and ends at B."""
    counts: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(rf"{_NUMBER}(?:\.\.{_NUMBER})?", part)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ValueError(f"{option} must be positive counts or rising ranges, such as 1..64,8192; got {text!r}")
        first, last = int(match[1]), int(match[2] or match[1])
        counts |= {min(first << doublings, last) for doublings in range(last.bit_length() + 1)}
    return tuple(sorted(counts))
