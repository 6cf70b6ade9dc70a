"""What the checker finds."""

import hashlib
from enum import StrEnum
from typing import NamedTuple

import torch

from sparsemesh.checks.collectives.values import as_bytes

_MOST_VALUES_SHOWN = 64


class Status(StrEnum):
    """How one contract went on one rank."""

    passed = "passed"
    failed = "failed"
    hazard = "hazard"
    """Silently wrong, in a way that backends are known for and that a program can avoid."""
    unsupported = "unsupported"
    """Refused outright."""
    undefined = "undefined"
    """Nothing is promised to this rank, so nothing was compared."""


class Finding(NamedTuple):
    """What a contract returns. The tensors are on the CPU."""

    status: Status
    note: str = ""
    actual: torch.Tensor | None = None
    expected: torch.Tensor | None = None
    first_wrong: int | None = None
    """An index into the flattened tensors."""


class Row(NamedTuple):
    """One contract on one rank. Ranks are numbered within the group that was checked."""

    rank: int
    operation: str
    variant: str
    shape: str
    dtype: str
    actual: str
    expected: str
    status: Status
    note: str

    @property
    def contract(self) -> str:
        """The contract's name, which is the same on every rank."""
        return contract_name(self.operation, self.variant, self.dtype)


class Report(NamedTuple):
    """One rank's rows."""

    rank: int
    rows: tuple[Row, ...]
    complete: bool
    """False if an error or a crash left contracts untried."""

    @property
    def passed(self) -> bool:
        """Whether every contract was tried, none failed on this rank, and the backend did not refuse them all."""
        statuses = {row.status for row in self.rows}
        return self.complete and Status.passed in statuses and Status.failed not in statuses


def contract_name(operation: str, variant: str, dtype: str) -> str:
    """Such as `all_reduce (sum, int64)`."""
    return f"{operation} ({', '.join(filter(None, (variant, dtype)))})"


def digest(values: torch.Tensor) -> str:
    """A short hash of a tensor's bytes."""
    return hashlib.sha256(as_bytes(values)).hexdigest()[:16]


def show(values: torch.Tensor | None, first_wrong: int | None = None) -> str:
    """The values joined with `;`, or for a large tensor its digest and the value at the first mismatch."""
    if values is None:
        return ""
    flat = values.flatten()
    if len(flat) <= _MOST_VALUES_SHOWN:
        return ";".join(map(show_value, flat.tolist()))
    mismatch = "" if first_wrong is None else f";[{first_wrong}]={show_value(flat[first_wrong].item())}"
    return f"sha256:{digest(flat)}{mismatch}"


def show_value(value: float) -> str:
    """Nine digits tell any two float32 values apart."""
    return f"{value:.9g}" if isinstance(value, float) else str(value)
