"""DeepSeek-V4's compression of consecutive tokens into one row, within each packed document."""

import torch
from torch import Tensor

from sparsemesh.hf.sparse.documents import Documents
from sparsemesh.hf.sparse.indexer import take


def compress_documents(
    kv: Tensor, gate: Tensor, bias: Tensor, documents: Documents, overlaps: bool
) -> tuple[Tensor, Tensor]:
    """A row for each of `documents.pools`, and its position. Each channel is weighted by a softmax of gate + bias.

    Where pools overlap, a token has two halves: the second goes into its own pool, and the first into the next.
    """
    members, positions = documents.pools(len(bias))
    kv, gate = (
        take(documents.gathered(each), members.flatten(1)).unflatten(1, members.shape[1:]) for each in (kv, gate)
    )
    gate = gate + bias
    if overlaps:
        (early, own), (early_gate, own_gate) = kv.chunk(2, 3), gate.chunk(2, 3)
        early_gate = early_gate.roll(1, 1).masked_fill((positions == 0)[:, :, None, None], -torch.inf)
        kv, gate = torch.cat((early.roll(1, 1), own), 2), torch.cat((early_gate, own_gate), 2)
    return (gate.float().softmax(2).to(kv.dtype) * kv).sum(2), positions
