"""One rank's work, forward and backward. Tensors are `[batch, rows, heads, width]`."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import TypeVar

from torch import Tensor

from sparsemesh.ring.blocks import Block
from sparsemesh.ring.operators import block_backward, block_forward
from sparsemesh.ring.schedule import Pairing, Step, Tile
from sparsemesh.ring.total import Total
from sparsemesh.ring.wire import Arrival, Wire

Name = TypeVar("Name")


def forward(q: Tensor, k: Tensor, v: Tensor, steps: list[Step], wire: Wire, scale: float) -> tuple[Tensor, Tensor]:
    """The output, and its log-sum-exp as `[batch, heads, rows]`."""
    out = Total(q, width=v.shape[3], weighted=True)
    for _, tiles in _visits(k, v, steps, wire):
        for tile, keys, values in tiles:
            for block in tile.blocks:
                out.add(block.rows, *block_forward(*_call(block, q, keys, values, scale)))
    return out.finish(), out.lse


def backward(
    grad_out: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor,
    steps: list[Step], wire: Wire, scale: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The tiles come again. While a step is computed, the gradients of the one before go home."""
    grad_q, grad_k, grad_v = Total(q), Total(k), Total(v)

    def gradients(tile: Tile, keys: Tensor, values: Tensor) -> list[Tensor]:
        totals = Total(keys), Total(values)
        for block in tile.blocks:
            merged = _rows(grad_out, block.rows), _rows(out, block.rows), _rows(lse, block.rows, dim=2)
            of_q, *of_tile = block_backward(*merged, *_call(block, q, keys, values, scale))
            grad_q.add(block.rows, of_q)
            for total, part in zip(totals, of_tile, strict=True):
                total.add(block.keys, part)
        return [total.finish() for total in totals]

    def take_home(lent: Sequence[range], arrival: Arrival) -> None:
        for rows, of_k, of_v in _with_pairs(lent, arrival()):
            grad_k.add(rows, of_k)
            grad_v.add(rows, of_v)

    returning: tuple[Sequence[range], Arrival] = (), list
    for step, tiles in _visits(k, v, steps, wire):
        leaving = [grad for tile in tiles for grad in gradients(*tile)]
        take_home(*returning)
        returning = step.lent, _swap(wire, step.source, leaving, step.target, step.lent, k, v)
    whole_q = grad_q.finish()
    take_home(*returning)
    return whole_q, grad_k.finish(), grad_v.finish()


def decode(q: Tensor, k: Tensor, v: Tensor, blocks: Pairing, sizes: Sequence[int], wire: Wire, scale: float) -> Tensor:
    """The queries go to the ranks whose keys they see, and each block's result comes back. `sizes` has their counts."""
    me, out = wire.rank, Total(q, width=v.shape[3], weighted=True)
    others = [rank for rank in range(len(sizes)) if rank != me]
    readers = [rank for rank in others if sizes[rank] and blocks(rank, me)]
    owners = [rank for rank in others if sizes[me] and blocks(me, rank)]
    arrival = wire.exchange([(rank, q) for rank in owners], [(rank, _like(q, sizes[rank])) for rank in readers])
    answers = [
        (rank, result)
        for rank, queries in zip(readers, arrival(), strict=True)
        for block in blocks(rank, me)
        for result in block_forward(*_call(block, queries, k, v, scale))
    ]
    asked = [(rank, block.rows) for rank in owners for block in blocks(me, rank)]
    arrival = wire.exchange(answers, [(rank, room) for rank, rows in asked for room in out.room_for(rows)])
    for block in blocks(me, me):
        out.add(block.rows, *block_forward(*_call(block, q, k, v, scale)))
    for part in _with_pairs([rows for _, rows in asked], arrival()):
        out.add(*part)
    return out.finish()


def _visits(
    k: Tensor, v: Tensor, steps: list[Step], wire: Wire
) -> Iterator[tuple[Step, Iterator[tuple[Tile, Tensor, Tensor]]]]:
    """Each step with its tiles' keys and values. The next step's are under way by then."""

    def fetch(step: Step) -> Arrival:
        lent = [_rows(each, rows) for rows in step.lent for each in (k, v)]
        return _swap(wire, step.target, lent, step.source, [tile.keys for tile in step.tiles], k, v)

    arrival = fetch(steps[0])
    for step, following in zip_longest(steps, steps[1:]):
        here = arrival()
        if following:
            arrival = fetch(following)
        yield step, _with_pairs(step.tiles, here)


def _swap(
    wire: Wire, target: int, leaving: list[Tensor], source: int, coming: Sequence[range], k: Tensor, v: Tensor
) -> Arrival:
    """Send tensors, and receive a pair like k and v for each range of rows."""
    if target == wire.rank:
        return lambda: leaving
    room = [(source, _like(each, len(rows))) for rows in coming for each in (k, v)]
    return wire.exchange([(target, tensor) for tensor in leaving], room)


def _with_pairs(names: Sequence[Name], tensors: list[Tensor]) -> Iterator[tuple[Name, Tensor, Tensor]]:
    return zip(names, tensors[::2], tensors[1::2], strict=True)


def _call(block: Block, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[object, ...]:
    """The operators' arguments."""
    return _rows(q, block.rows), _rows(k, block.keys), _rows(v, block.keys), *block[2:], scale


def _rows(x: Tensor, rows: range, dim: int = 1) -> Tensor:
    return x if len(rows) == x.shape[dim] else x.narrow(dim, rows.start, len(rows))


def _like(x: Tensor, rows: int) -> Tensor:
    return x.new_empty(x.shape[0], rows, *x.shape[2:])
