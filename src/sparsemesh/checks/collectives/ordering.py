"""Contracts about who waits for whom: messages between pairs, the barrier, and a call that must be rejected."""

import time

import torch
import torch.distributed as dist

from sparsemesh.checks.collectives.reductions import all_reduce
from sparsemesh.checks.collectives.rows import Finding, Status
from sparsemesh.checks.collectives.stage import Stage

_ALONE = Finding(Status.undefined, "a rank on its own has no peer")
_MESSAGES = 5
_LATE_SECONDS = 0.2
# Two machines' clocks may tick at rates this far apart.
_DRIFT = 0.05


def ring(stage: Stage, step: int = 1) -> Finding:
    """In one batch, each rank sends to one neighbour and receives from the other."""
    if len(stage.members) == 1:
        return _ALONE
    source, destination = stage.neighbour(-step), stage.neighbour(step)
    sent = stage.send(stage.chunk(stage.rank, destination))
    output = stage.blank(len(sent))
    batch = [
        dist.P2POp(dist.isend, sent, stage.everyone[destination], stage.group),
        dist.P2POp(dist.irecv, output, stage.everyone[source], stage.group),
    ]
    stage.wait(dist.batch_isend_irecv(batch))
    return stage.moved(stage.chunk(source, stage.rank)).judge(output.cpu())


def message_order(stage: Stage) -> Finding:
    """Messages of one size and tag, from one rank to another, arrive in the order in which they were sent."""
    if len(stage.members) == 1:
        return _ALONE
    source, destination, length = stage.neighbour(-1), stage.neighbour(1), stage.length(_MESSAGES)
    starts = range(0, _MESSAGES * length, length)
    sent = [stage.send(stage.chunk(stage.rank, destination, _MESSAGES)._replace(start=start)) for start in starts]
    outputs = [stage.blank(length) for _ in starts]
    phases = [
        (dist.isend if stage.asynchronous else dist.send, sent, destination),
        (dist.irecv if stage.asynchronous else dist.recv, outputs, source),
    ]
    # A send may block until it is received, and NCCL's first blocks while it connects. So odd ranks receive first.
    for transfer, buffers, peer in reversed(phases) if stage.place % 2 else phases:
        handles = [transfer(buffer, stage.everyone[peer], stage.group) for buffer in buffers]
        stage.wait(handles if stage.asynchronous else [])
    due = [stage.chunk(source, stage.rank, _MESSAGES)._replace(start=start) for start in starts]
    return stage.moved(*due).judge(torch.cat(outputs).cpu())


def barrier(stage: Stage, late: str) -> Finding:
    """No rank leaves before the last has entered.

    Each rank starts a stopwatch and then says so. The late rank hears from all, and then lets a known time pass. So a
    rank whose own stopwatch shows less has left too soon: no clocks are compared, and no delay fails a sound barrier.
    """
    # NCCL guesses a GPU for a barrier unless it is told.
    options = {"device_ids": [stage.buffers.device.index]} if dist.get_backend(stage.group) == "nccl" else {}
    stage.meet()  # Waiting for a straggler of the last contract must not count on the stopwatch.
    started = time.monotonic()
    stage.meet()
    if stage.rank == stage.member(late):
        time.sleep(_LATE_SECONDS)
    stage.call(dist.barrier, **options)
    if time.monotonic() - started < (1 - _DRIFT) * _LATE_SECONDS:
        note = f"rank {stage.rank} left the barrier before rank {stage.member(late)} had entered it"
        return Finding(Status.failed, note)
    return Finding(Status.passed) if len(stage.members) > 1 else _ALONE


def invalid_root(stage: Stage, alone: bool) -> Finding:
    """A root outside the group is rejected, and the group still works. A rank that asks alone needs no other's help."""
    root, note = len(stage.members), "another rank made the call"
    if not alone or stage.rank == stage.member("last"):
        buffer = stage.send(stage.chunk(stage.rank))
        try:
            # A rank within the group reaches the backend, where a global rank may be stopped by torch on its way.
            if alone:
                stage.call(dist.reduce, buffer, group_dst=root)
            else:
                stage.call(dist.broadcast, buffer, group_src=root)
        except Exception as error:
            note = f"rejected with {type(error).__name__}: {error}"
        else:
            all_reduce(stage)  # The others are waiting in it.
            return Finding(Status.failed, f"rank {stage.rank} accepted {root} as a root, in a group of {root}")
    after = all_reduce(stage)
    return after._replace(note=note if after.status == Status.passed else f"in the next all_reduce, {after.note}")
