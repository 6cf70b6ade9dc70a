"""One call of the op, as every path takes it. The last dimension of each tensor is contiguous."""

from typing import NamedTuple

from torch import Tensor

WIDEST_HEAD, LARGEST_BLOCK = 256, 1024


class Grouped(NamedTuple):
    """A call of `grouped_sparse_attention`."""

    q: Tensor
    """`[batch, t_q, heads, dim]`."""
    k: Tensor
    """`[batch, tokens, kv_heads, dim]`, as is v."""
    v: Tensor
    lists: Tensor
    """`[batch, t_q, 1 or kv_heads, n]`, contiguous, in int32, with no repeats. Any -1 may stand among the others."""
    bounds: Tensor | None
    """`[batch, t_q, 3]`, contiguous, in int64: each query's origin, start and end."""
    block: int
    scale: float

    def part(self, sequences: slice, queries: slice) -> "Grouped":
        """The same for one of `chunks`, so that what was contiguous stays so."""
        q, k, v, lists, bounds, *rest = self
        own = sequences, queries
        return Grouped._make(
            [q[own], k[sequences], v[sequences], lists[own], bounds if bounds is None else bounds[own], *rest]
        )


class GroupedGradients(NamedTuple):
    """What backward reads beside the call, and what it fills. All are contiguous."""

    out: Tensor
    lse: Tensor
    grad_out: Tensor
    grad_lse: Tensor
    grad_q: Tensor
    grad_kv: Tensor | None
    """`[2, batch, tokens, kv_heads, dim]` in float32 or wider: k's, then v's."""
