"""Selection as one torch operator. It is opaque to `torch.compile`, so the choice of a config guards on nothing."""

import math
from functools import partial

import torch
from torch import Tensor

from sparsemesh.core.backends import kernels_run, launching
from sparsemesh.core.devices import gpu_of
from sparsemesh.core.operators import define_operator
from sparsemesh.selection import reference
from sparsemesh.selection.configs import SelectShape, bucket_of
from sparsemesh.selection.menu import SELECT
from sparsemesh.selection.problem import MAX_ROWS, MAX_TOKENS, Request


def _new_out(scores: Tensor, k: int, pool: int, width: int, *_: object) -> Tensor:
    """This is also the operator's fake."""
    return scores.new_empty(*scores.shape[:-1], width, dtype=torch.int32)


def _check_limits(scores: Tensor, pool: int) -> None:
    """Outside the operator these would be guards, which sizes that depend on data cannot pass."""
    if (tokens := scores.shape[-1] * pool) > MAX_TOKENS:
        raise ValueError(f"a row of scores stands for {tokens} tokens, and the limit is 2**30: select from its parts")
    if (rows := math.prod(scores.shape[:-1])) > MAX_ROWS:
        raise ValueError(f"scores has {rows} rows, and the limit is 2**26: split the batch")


def _request(scores: Tensor, k: int, pool: int, lengths: Tensor | None, first_pos: int | Tensor | None) -> Request:
    """Two leading dimensions keep their own strides, so neither a slice of rows nor a broadcast is copied."""
    *leading, count = scores.shape
    rows = math.prod(leading[:-1]), math.prod(leading[-1:])
    if lengths is not None:
        lengths = lengths.expand(leading).reshape(rows)
    if isinstance(first_pos, Tensor):
        first_pos = first_pos.expand(leading[:-1]).reshape(rows[0])
    scores = scores.reshape(*rows, count)
    return Request(scores if scores.stride(2) == 1 else scores.contiguous(), k, pool, lengths, first_pos)


def _select(
    scores: Tensor, k: int, pool: int, width: int,
    lengths: Tensor | None, positions: Tensor | None, first_pos: int | None,
) -> Tensor:  # fmt: skip
    """`positions` is `first_pos` as a tensor. With neither, there is no tail."""
    _check_limits(scores, pool)
    first = first_pos if positions is None else positions
    if not kernels_run("selection", scores.device) or not (scores.numel() and k):
        SELECT.from_environment()  # A malformed setting should show on the laptop, not first on the cluster.
        return reference.expand(reference.select_topk(scores, k, lengths=lengths), pool, first, width).contiguous()

    from sparsemesh.selection import dispatch

    request, gpu = _request(scores, k, pool, lengths, first), gpu_of(scores.device)
    out = _new_out(scores, k, pool, width)
    with launching(scores.device):
        launch = partial(dispatch.select, request, out, gpu=gpu)
        SELECT.run(launch, SelectShape(request.rows, bucket_of(scores.shape[-1]), k), gpu)
    return out


select = define_operator(
    "select(Tensor scores, SymInt k, int pool, SymInt width, Tensor? lengths, Tensor? positions, SymInt? first_pos)"
    " -> Tensor",
    _select,
    _new_out,
)
