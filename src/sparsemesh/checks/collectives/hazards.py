"""What backends are known to get silently wrong. Each is tried on the backend at hand; none is assumed."""

import torch
import torch.distributed as dist

from sparsemesh.checks.collectives.compare import differs, first_of
from sparsemesh.checks.collectives.reductions import reduce_op
from sparsemesh.checks.collectives.rows import Finding, Status
from sparsemesh.checks.collectives.stage import Stage
from sparsemesh.checks.collectives.values import Op, pattern


def _in_a_column(stage: Stage, values: torch.Tensor, due: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A matrix on the device with `values` in the first of its two columns, and that matrix with `due` there.

    A backend that takes the column for contiguous memory stays within the matrix.
    """
    neighbours = stage.reduced(Op.sum, destination=stage.rank).term(stage.rank)[: len(values)]
    before, after = (torch.stack([column, neighbours], dim=1) for column in (values, due))
    return stage.buffers.put(before.flatten()).view(-1, 2), after


def _judge_column(stage: Stage, actual: torch.Tensor, expected: torch.Tensor) -> Finding:
    wrong = differs(actual, expected)
    if not wrong.any():
        return Finding(Status.passed, "", actual, expected)
    inside, outside = wrong.view(-1, 2).sum(0).tolist()
    note = (
        f"rank {stage.rank} has {inside} of {len(actual)} values wrong in the view, and {outside} of its neighbours "
        "overwritten; pass a contiguous tensor"
    )
    return Finding(Status.hazard, note, actual, expected, first_of(wrong))


def strided_all_reduce(stage: Stage) -> Finding:
    """A column of a matrix is summed, and the next column is left alone."""
    promise = stage.reduced(Op.sum)
    matrix, expected = _in_a_column(stage, promise.term(stage.rank), promise.expected())
    stage.call(dist.all_reduce, matrix[:, 0])
    return _judge_column(stage, matrix.cpu(), expected)


def strided_broadcast(stage: Stage) -> Finding:
    """A column of a matrix is replaced by the root's, and the next column is left alone."""
    root = stage.member("first")
    mine, due = (pattern(stage.chunk(source), stage.dtype) for source in (stage.rank, root))
    matrix, expected = _in_a_column(stage, mine, due)
    stage.call(dist.broadcast, matrix[:, 0], src=stage.everyone[root])
    return _judge_column(stage, matrix.cpu(), expected)


def nan_in(stage: Stage, op: Op) -> Finding:
    """A NaN survives a max or a min, as it does in `torch.maximum`, whichever rank holds it."""
    holders = list(dict.fromkeys(map(stage.member, ("first", "middle", "last"))))
    promise, results = stage.reduced(op), []
    for holder in holders:
        term = promise.term(stage.rank)
        if stage.rank == holder:
            term[0] = torch.nan
        buffer = stage.buffers.put(term)
        stage.call(dist.all_reduce, buffer, op=reduce_op(op))
        results.append(buffer.cpu())
    actual, expected = torch.stack(results), promise.expected().repeat(len(holders), 1)
    expected[:, 0] = torch.nan
    wrong = differs(actual, expected).view(actual.shape) & ~(actual.isnan() & expected.isnan())
    if not wrong.any():
        return Finding(Status.passed, "", actual, expected)
    first = first_of(wrong.flatten())
    if wrong[:, 1:].any():
        return Finding(Status.failed, f"rank {stage.rank} got wrong values beside the NaN", actual, expected, first)
    fates = (
        f"{'dropped' if lost else 'kept'} when rank {holder} holds it"
        for holder, lost in zip(holders, wrong[:, 0].tolist(), strict=True)
    )
    note = f"on rank {stage.rank}, a NaN is {', '.join(fates)}; look for NaN before reducing"
    return Finding(Status.hazard, note, actual, expected, first)
