"""What a simulation can find wrong with a program."""

import torch


class SimulationError(RuntimeError):
    """The program cannot run to its end. The message names the ranks, and their lines."""


class DeadlockError(SimulationError):
    """Ranks wait for each other, or for one that has finished."""


class MismatchError(SimulationError):
    """Ranks meet in calls that do not agree."""


class OutOfMemoryError(SimulationError, torch.OutOfMemoryError):
    """A device's memory or an element's scratch is full. A program that catches torch's error catches this too."""


class UnreachableError(SimulationError):
    """The topology has no route between two ranks that talk."""


class NoValueError(SimulationError):
    """A run on shapes alone needs what a tensor holds."""


class RankError(SimulationError):
    """One rank raised an exception, which is this one's `__cause__`."""
