"""Documents that are packed into the rows of a batch, and perhaps spread over ranks. None sees another."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsemesh.ring.plan import SequencePlan


class Documents(NamedTuple):
    """What the layers get in place of a mask. Padding counts as a document of its own."""

    origins: Tensor
    """`[batch, tokens]`: where each token's document starts."""
    rows: Tensor
    """`[t]`: the queries' places among the tokens. They are all of them, unless there is a `plan`."""
    segments: Tensor
    """On the host, five numbers for each run of queries in one document: see `Segment`."""
    plan: SequencePlan | None = None
    """Under context parallelism, which rank has which tokens."""

    def bool(self) -> Tensor:
        """Qwen4 asks its mask which tokens are real. All count as that, since no other document sees padding."""
        return self.rows.new_ones((), dtype=torch.bool)

    def own_origins(self) -> Tensor:
        """`[batch, t]`: where each query's document starts."""
        return self.origins if self.plan is None else self.origins[:, self.rows]

    def gathered(self, own: Tensor) -> Tensor:
        """`[batch, tokens, ...]`, from this rank's `[batch, t, ...]`. Backward adds up the ranks' gradients."""
        return own if self.plan is None else self.plan.unshard(own, 1)

    def pools(self, size: int) -> tuple[Tensor, Tensor]:
        """Each pool's tokens, as `[batch, tokens // size, size]`, and the first one's position in its document.

        A document's pools count from its first token, and lie from `origin // size` on. So no two whole ones collide,
        and pool p belongs to the document of token `(p + 1) * size - 1`. No query sees one that is not whole.
        """
        tokens, device = self.origins.shape[1], self.origins.device
        aligned = torch.arange(tokens // size, device=device) * size
        origins = self.origins[:, aligned + size - 1]
        firsts = aligned + origins % size
        return (firsts[:, :, None] + torch.arange(size, device=device)).clamp(max=tokens - 1), firsts - origins


class Segment(NamedTuple):
    """Consecutive queries of one document."""

    sequence: int
    """The row of the batch."""
    first: int
    size: int
    origin: int
    """Where the document starts among the keys."""
    position: int
    """The first query's, in its document."""


def segments_in(table: Tensor) -> list[Segment]:
    """The entries of `Documents.segments`."""
    return [Segment(*each) for each in table.view(-1, len(Segment._fields)).tolist()]


def documents_from(starts: Tensor) -> Documents:
    """From `[batch, tokens]`, which is true at each document's first token, and so in column 0. It is read here."""
    tokens = starts.shape[1]
    firsts = starts.cpu().flatten().nonzero()[:, 0]
    sizes = firsts.diff(append=firsts.new_tensor([starts.numel()]))
    segments = torch.stack((firsts // tokens, firsts % tokens, sizes, firsts % tokens, torch.zeros_like(sizes)), 1)
    rows = torch.arange(tokens, device=starts.device)
    return Documents((starts * rows).cummax(1).values, rows, segments.flatten())
