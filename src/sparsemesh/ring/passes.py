"""One rank's work, forward and backward. Tensors are `[batch, rows, heads, width]`."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import TypeVar

import torch
from torch import Tensor

from sparsemesh.ring.accumulator import Accumulator
from sparsemesh.ring.blocks import Block
from sparsemesh.ring.comm import Arrival, Communicator
from sparsemesh.ring.operators import block_backward, block_forward
from sparsemesh.ring.problem import Problem
from sparsemesh.ring.schedule import KVBlock, Pairing, Step

Name = TypeVar("Name")


def forward(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, steps: list[Step], comm: Communicator, scale: float
) -> tuple[Tensor, Tensor]:
    """The output, and its log-sum-exp as `[batch, heads, rows]`."""
    out = Accumulator(q, width=v.shape[3], weighted=True)
    for _, kv_blocks in _prefetched(k, v, steps, comm):
        for kv_block, keys, values in kv_blocks:
            for block in kv_block.blocks:
                out.add(block.rows, *block_forward(*_call(block, q, keys, values, scale)))
    return _finish(out, q, sinks), out.lse


def _finish(out: Accumulator, q: Tensor, sinks: Tensor | None) -> Tensor:
    """A sink is one more key, with a value of zero. Once it is in the log-sum-exp, backward's blocks are right."""
    if sinks is not None:
        values, lse = out.room_for(rows := range(q.shape[1]))
        out.add(rows, values.zero_(), lse.copy_(sinks[:, None]))
    return out.finish()


def sink_gradient(grad_out: Tensor, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """From this rank's queries."""
    if grad_out.dtype == torch.float16:  # A scaled loss's products may be out of its range.
        grad_out = grad_out.float()
    delta = (grad_out * out).sum(3, dtype=lse.dtype).mT
    return -((sinks[:, None] - lse).exp() * delta).sum((0, 2)).to(sinks.dtype)


def backward(
    grad_out: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor,
    steps: list[Step], comm: Communicator, scale: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The KV blocks come again. While a step is computed, the gradients of the one before return to their owner."""
    grad_q, grad_k, grad_v = Accumulator(q), Accumulator(k), Accumulator(v)

    def gradients(kv_block: KVBlock, keys: Tensor, values: Tensor) -> list[Tensor]:
        accumulators = Accumulator(keys), Accumulator(values)
        for block in kv_block.blocks:
            merged = _rows(grad_out, block.rows), _rows(out, block.rows), _rows(lse, block.rows, dim=2)
            of_q, *of_kv = block_backward(*merged, *_call(block, q, keys, values, scale))
            grad_q.add(block.rows, of_q)
            for accumulator, part in zip(accumulators, of_kv, strict=True):
                accumulator.add(block.keys, part)
        return [accumulator.finish() for accumulator in accumulators]

    def add_returned(sent: Sequence[range], arrival: Arrival) -> None:
        for rows, of_k, of_v in _with_pairs(sent, arrival()):
            grad_k.add(rows, of_k)
            grad_v.add(rows, of_v)

    returning: tuple[Sequence[range], Arrival] = (), list
    for step, kv_blocks in _prefetched(k, v, steps, comm):
        leaving = [grad for kv_block in kv_blocks for grad in gradients(*kv_block)]
        add_returned(*returning)
        returning = step.sent, _swap(comm, step.source, leaving, step.target, step.sent, k, v)
    whole_q = grad_q.finish()
    add_returned(*returning)
    return whole_q, grad_k.finish(), grad_v.finish()


def decode(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None,
    blocks: Pairing, sizes: Sequence[int], comm: Communicator, scale: float,
) -> Tensor:  # fmt: skip
    """The queries go to the ranks whose keys they see, and each block's result comes back. `sizes` has their counts."""
    me, out = comm.rank, Accumulator(q, width=v.shape[3], weighted=True)
    others = [rank for rank in range(len(sizes)) if rank != me]
    readers = [rank for rank in others if sizes[rank] and blocks(rank, me)]
    owners = [rank for rank in others if sizes[me] and blocks(me, rank)]
    arrival = comm.exchange([(rank, q) for rank in owners], [(rank, _like(q, sizes[rank])) for rank in readers])
    answers = [
        (rank, result)
        for rank, queries in zip(readers, arrival(), strict=True)
        for block in blocks(rank, me)
        for result in block_forward(*_call(block, queries, k, v, scale))
    ]
    asked = [(rank, block.rows) for rank in owners for block in blocks(me, rank)]
    arrival = comm.exchange(answers, [(rank, room) for rank, rows in asked for room in out.room_for(rows)])
    for block in blocks(me, me):
        out.add(block.rows, *block_forward(*_call(block, q, k, v, scale)))
    for part in _with_pairs([rows for _, rows in asked], arrival()):
        out.add(*part)
    return _finish(out, q, sinks)


def _prefetched(
    k: Tensor, v: Tensor, steps: list[Step], comm: Communicator
) -> Iterator[tuple[Step, Iterator[tuple[KVBlock, Tensor, Tensor]]]]:
    """Each step with the keys and values of its KV blocks. The next step's are under way by then."""

    def fetch(step: Step) -> Arrival:
        sent = [_rows(each, rows) for rows in step.sent for each in (k, v)]
        return _swap(comm, step.target, sent, step.source, [kv_block.keys for kv_block in step.kv_blocks], k, v)

    arrival = fetch(steps[0])
    for step, following in zip_longest(steps, steps[1:]):
        here = arrival()
        if following:
            arrival = fetch(following)
        yield step, _with_pairs(step.kv_blocks, here)


def _swap(
    comm: Communicator, target: int, leaving: list[Tensor], source: int, coming: Sequence[range], k: Tensor, v: Tensor
) -> Arrival:
    """Send tensors, and receive a pair like k and v for each range of rows."""
    if target == comm.rank:
        return lambda: leaving
    room = [(source, _like(each, len(rows))) for rows in coming for each in (k, v)]
    return comm.exchange([(target, tensor) for tensor in leaving], room)


def _with_pairs(names: Sequence[Name], tensors: list[Tensor]) -> Iterator[tuple[Name, Tensor, Tensor]]:
    return zip(names, tensors[::2], tensors[1::2], strict=True)


def _call(block: Block, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Problem:
    """The operators' arguments."""
    q, k, v = _rows(q, block.rows), _rows(k, block.keys), _rows(v, block.keys)
    return Problem(q, k, v, block.left, block.right, block.bounds, block.recurs, scale)


def _rows(x: Tensor, rows: range, dim: int = 1) -> Tensor:
    return x if len(rows) == x.shape[dim] else x.narrow(dim, rows.start, len(rows))


def _like(x: Tensor, rows: int) -> Tensor:
    return x.new_empty(x.shape[0], rows, *x.shape[2:])
