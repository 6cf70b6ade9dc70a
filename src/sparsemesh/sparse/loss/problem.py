"""One call of `indexer_loss`, as both backends take it. All tensors are contiguous."""

from typing import NamedTuple

from torch import Tensor


class Student(NamedTuple):
    """The indexer's side."""

    q: Tensor
    """`[batch, t_q, index_heads, index_dim]`."""
    keys: Tensor
    """`[batch, tokens, index_dim]`."""
    weights: Tensor
    """`[batch, t_q, index_heads]`."""
    indices: Tensor
    """`[batch, t_q, k]`."""
    scale: float

    def part(self, sequences: slice, queries: slice) -> "Student":
        """The same for one of `chunks`."""
        own = sequences, queries
        return Student(self.q[own], self.keys[sequences], self.weights[own], self.indices[own], self.scale)


class Teacher(NamedTuple):
    """The attention's side."""

    q: Tensor
    """`[batch, t_q, heads, dim]`."""
    kv: Tensor
    """`[batch, tokens, dim]`."""
    lse: Tensor
    """`[batch, t_q, heads]`."""
    scale: float

    def part(self, sequences: slice, queries: slice) -> "Teacher":
        """The same for one of `chunks`."""
        return Teacher(self.q[sequences, queries], self.kv[sequences], self.lse[sequences, queries], self.scale)


class Flow(NamedTuple):
    """What backward reads beside the student, and what it fills."""

    grad_loss: Tensor
    """`[batch, t_q]`."""
    slopes: Tensor
    """`[batch, t_q, k]`: the derivatives of a query's loss by its scores, from -1 to 1."""
    grad_q: Tensor
    grad_weights: Tensor
    grad_keys: Tensor
    """In float32 or wider. It is added to."""

    def part(self, sequences: slice, queries: slice) -> "Flow":
        """The same for one of `chunks`."""
        return Flow._make([*(each[sequences, queries] for each in self[:-1]), self.grad_keys[sequences]])
