"""Contracts of the collectives that combine values."""

import torch
import torch.distributed as dist

from sparsemesh.checks.collectives.rows import Finding, Status
from sparsemesh.checks.collectives.stage import Stage
from sparsemesh.checks.collectives.values import Op
from sparsemesh.core.groups import reduce_scatter_single


def reduce_op(op: Op) -> dist.ReduceOp:
    """The reduction as torch names it."""
    named: dist.ReduceOp = getattr(dist.ReduceOp, op.upper())
    return named


def all_reduce(stage: Stage, op: Op = Op.sum) -> Finding:
    """Every rank's buffer is replaced by the reduction of them all."""
    promise = stage.reduced(op)
    buffer = stage.buffers.put(promise.term(stage.rank))
    stage.call(dist.all_reduce, buffer, op=reduce_op(op))
    return promise.judge(buffer.cpu())


def empty_all_reduce(stage: Stage) -> Finding:
    """A reduction of no elements returns, writes nothing around them, and leaves the ranks in step."""
    buffer = stage.blank(0)
    stage.call(dist.all_reduce, buffer)
    if (after := all_reduce(stage)).status != Status.passed:
        return after._replace(note=f"in the next all_reduce, {after.note}")
    return Finding(Status.passed, actual=buffer.cpu(), expected=buffer.new_empty(0, device="cpu"))


def overlapping_all_reduces(stage: Stage) -> Finding:
    """Several are in flight at once. Each is done when its own handle is, though the last is waited for first."""
    whole = stage.reduced(Op.sum).chunk
    chunks = [whole._replace(start=number * whole.length) for number in range(3)]
    promise = stage.reduced(Op.sum)._replace(chunk=whole._replace(length=len(chunks) * whole.length))
    buffers = [stage.buffers.put(promise._replace(chunk=chunk).term(stage.rank)) for chunk in chunks]
    handles = [dist.all_reduce(buffer, group=stage.group, async_op=True) for buffer in buffers]
    results: list[torch.Tensor] = []
    while handles:
        stage.wait([handles.pop()])
        results.insert(0, buffers.pop().to("cpu", copy=True))
    return promise.judge(torch.cat(results))


def reduce(stage: Stage, root: str = "last", op: Op = Op.sum) -> Finding:
    """The root's buffer is replaced by the reduction. A backend may use the others' as scratch."""
    destination = stage.member(root)
    promise = stage.reduced(op, destination)
    buffer = stage.buffers.put(promise.term(stage.rank))
    stage.call(dist.reduce, buffer, dst=stage.everyone[destination], op=reduce_op(op))
    if stage.rank != destination:
        return Finding(Status.undefined, f"only the root, rank {destination}, is promised a result", buffer.cpu())
    return promise.judge(buffer.cpu())


def reduce_scatter(stage: Stage, op: Op = Op.sum, as_list: bool = False) -> Finding:
    """The input is cut into contiguous chunks, and the nth rank ends with the reduction of the nth chunks."""
    promises = [stage.reduced(op, destination, len(stage.members)) for destination in stage.members]
    terms = [promise.term(stage.rank) for promise in promises]
    output = stage.blank(len(terms[0]))
    if as_list:
        stage.call(dist.reduce_scatter, output, [stage.buffers.put(term) for term in terms], op=reduce_op(op))
    else:
        stage.call(reduce_scatter_single, output, stage.buffers.put(torch.cat(terms)), op=reduce_op(op))
    return promises[stage.place].judge(output.cpu())
