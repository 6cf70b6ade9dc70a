"""Contracts of the collectives that move values without changing them."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from sparsemesh.checks.collectives.rows import Finding
from sparsemesh.checks.collectives.stage import Stage
from sparsemesh.core.groups import all_gather_single

Splits = Callable[[int, int, int], int]
"""How many rows one place sends to another, in a group of some size."""


def broadcast(stage: Stage, root: str = "last") -> Finding:
    """Every rank ends with the root's values."""
    source = stage.member(root)
    buffer = stage.send(stage.chunk(stage.rank))
    stage.call(dist.broadcast, buffer, src=stage.everyone[source])
    return stage.moved(stage.chunk(source)).judge(buffer.cpu())


def all_gather(stage: Stage, as_list: bool = False) -> Finding:
    """Every rank ends with every rank's values, in the order of the ranks."""
    chunks = [stage.chunk(source, parts=len(stage.members)) for source in stage.members]
    mine = stage.send(chunks[stage.place])
    if as_list:
        outputs = [stage.blank(len(mine)) for _ in chunks]
        stage.call(dist.all_gather, outputs, mine)
    else:
        outputs = [stage.blank(len(mine) * len(chunks))]
        stage.call(all_gather_single, outputs[0], mine)
    return stage.moved(*chunks).judge(torch.cat(outputs).cpu())


def gather(stage: Stage, root: str = "middle") -> Finding:
    """The root ends with every rank's values, in the order of the ranks. The others keep their own."""
    destination = stage.member(root)
    chunks = [stage.chunk(source, destination, len(stage.members)) for source in stage.members]
    mine = stage.send(chunks[stage.place])
    outputs = [stage.blank(len(mine)) for _ in chunks] if stage.rank == destination else None
    stage.call(dist.gather, mine, outputs, dst=stage.everyone[destination])
    if outputs is None:
        return stage.moved(chunks[stage.place]).judge(mine.cpu())
    return stage.moved(*chunks).judge(torch.cat(outputs).cpu())


def scatter(stage: Stage, root: str = "middle") -> Finding:
    """Each rank ends with the root's chunk for it."""
    source = stage.member(root)
    chunks = [stage.chunk(source, destination, len(stage.members)) for destination in stage.members]
    output = stage.blank(chunks[0].length)
    inputs = [stage.send(chunk) for chunk in chunks] if stage.rank == source else None
    stage.call(dist.scatter, output, inputs, src=stage.everyone[source])
    return stage.moved(chunks[stage.place]).judge(output.cpu())


def all_to_all(stage: Stage, as_list: bool = False) -> Finding:
    """Each rank ends with every rank's chunk for it, in the order of the sources."""
    parts = len(stage.members)
    sent = [stage.chunk(stage.rank, destination, parts) for destination in stage.members]
    due = [stage.chunk(source, stage.rank, parts) for source in stage.members]
    if as_list:
        outputs = [stage.blank(chunk.length) for chunk in due]
        stage.call(dist.all_to_all, outputs, [stage.send(chunk) for chunk in sent])
    else:
        outputs = [stage.blank(parts * due[0].length)]
        stage.call(dist.all_to_all_single, outputs[0], stage.send(*sent))
    return stage.moved(*due).judge(torch.cat(outputs).cpu())


def balanced(source: int, destination: int, size: int) -> int:
    """Each rank receives as many rows as it sends, so a backend cannot notice that it has swapped the counts."""
    return 1 + (destination - source) % size % 3


def one_receives_nothing(source: int, destination: int, size: int) -> int:
    """The middle rank receives nothing, and sends the most. No rank receives as many rows as it sends."""
    return 0 if destination == size // 2 else balanced(source, destination, size) + 3 * (source == size // 2)


def one_sends_nothing(source: int, destination: int, size: int) -> int:
    """The way back from `one_receives_nothing`."""
    return one_receives_nothing(destination, source, size)


def uneven_all_to_all(stage: Stage, splits: Splits = balanced) -> Finding:
    """As `all_to_all`, with counts of rows that differ from pair to pair, and between the two ways of a pair."""
    size = len(stage.members)
    width = stage.length(parts=2 * size)
    rows_out = [splits(stage.place, place, size) for place in range(size)]
    rows_in = [splits(place, stage.place, size) for place in range(size)]
    sent, due = [], []
    for other, leaving, arriving in zip(stage.members, rows_out, rows_in, strict=True):
        sent.append(stage.chunk(stage.rank, other)._replace(length=leaving * width))
        due.append(stage.chunk(other, stage.rank)._replace(length=arriving * width))
    output = stage.blank(sum(rows_in) * width).view(-1, width)
    inputs = stage.send(*sent).view(-1, width)
    stage.call(dist.all_to_all_single, output, inputs, output_split_sizes=rows_in, input_split_sizes=rows_out)
    return stage.moved(*due).judge(output.cpu())
