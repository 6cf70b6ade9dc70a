"""Finding the line of the user's program that a call came from."""

import linecache
import os
import sys
import sysconfig
from functools import cache
from types import FrameType
from typing import NamedTuple

import torch

_SIMULATOR = os.path.dirname(__file__) + os.sep
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INTEGRATION = f"{_PACKAGE}hf{os.sep}"
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")


class Line(NamedTuple):
    """A place in a program."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"

    @property
    def quoted(self) -> str:
        """The place, and the code there if it can be read."""
        code = linecache.getline(self.file, self.number).strip()
        return f"{self}: `{code}`" if code else str(self)


def is_ours(file: str) -> bool:
    """Whether a file is sparsemesh's."""
    return file.startswith(_PACKAGE)


def is_users(file: str) -> bool:
    """Whether a file is the program's own."""
    return remoteness(file) == 0


def is_program(file: str) -> bool:
    """Whether a file is either."""
    return is_users(file) or is_ours(file)


@cache
def remoteness(file: str) -> int:
    """0 for the user's own files, 1 for an installed library, and 2 for what lies under every program."""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
    if file.startswith((_SIMULATOR, _TORCH)) or (file.startswith(_STANDARD) and not is_installed):
        return 2
    return int(is_installed or is_ours(file))


def nearest(lines: list[Line]) -> Line:
    """Of a stack's lines, innermost first, the one that says most to the user."""
    return min(lines, key=lambda line: remoteness(line.file))


def is_called_by_integration() -> bool:
    """Whether the running op was called by our own code for transformers, and not by the program or its model."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and remoteness(frame.f_code.co_filename) == 2:
        frame = frame.f_back
    return frame is not None and frame.f_code.co_filename.startswith(_INTEGRATION)


def calling_line() -> Line:
    """The nearest line of the running thread."""
    found, least = sys._getframe(1), 3
    frame: FrameType | None = found
    # This runs for every op, and a frame's line number is slow to find, so only one frame is asked for it.
    while frame is not None and least:
        if (own := remoteness(frame.f_code.co_filename)) < least:
            found, least = frame, own
        frame = frame.f_back
    return Line(found.f_code.co_filename, found.f_lineno)
