"""Contracts that any `torch.distributed` backend can be held to."""

from sparsemesh.checks.collectives.checker import check_collectives
from sparsemesh.checks.collectives.rows import Report, Row, Status

__all__ = ["Report", "Row", "Status", "check_collectives"]
