"""What passes between a share's operators and the three paths that do the arithmetic."""

from typing import NamedTuple

from torch import Tensor

from sparsemesh.moe.problem import Experts, Routing, Wave


class Seats(NamedTuple):
    """The SMs of a rank's products. By default all, of a GPU that runs nothing else."""

    beside_transfers: int = 0
    """For the waves, and for the first matrix's gradient, which covers backward's last return."""
    afterwards: int = 0


class Stint(NamedTuple):
    """One rank's experts, and the rows of theirs that are to be computed now."""

    experts: Experts
    routing: Routing
    """Over the C tokens that the rank has room for. It has R rows, which need not be C*K."""
    wave: Wave
    seats: Seats


class RowGradients(NamedTuple):
    """What backward's waves fill, by sorted row. None stands for one that nobody needs."""

    pre: Tensor | None
    """`[R, 2I]`."""
    hidden: Tensor | None
    """`[R, I]`: the activation, times the routing weight unless `weights_upstream`."""
    x: Tensor | None
    """`[R, H]`."""
