"""Holding ring attention to one device's answer, as a rank program for any backend. Planted faults come first."""

import warnings
from typing import NamedTuple

import torch
import torch.distributed as dist

from sparsemesh.core.agreement import Terms
from sparsemesh.core.launch import Rank
from sparsemesh.ring.comm import Arrival, Communicator, Messages, Resume
from sparsemesh.ring.partition import PAGE
from sparsemesh.ring.plan import SequencePlan
from sparsemesh.tools.check.gate import Outcome, Planted
from sparsemesh.tools.ring.cases import Case, finding, on_the_ring

OP = "ring_attention"


def cases(ranks: int, device: torch.device) -> dict[str, Case]:
    """On a GPU the shards are long enough for cuDNN to take its blocks, those of a long document too."""
    shard = 512 if device.type == "cuda" else max(96 // ranks, 6)
    even, odd = shard * ranks, shard * ranks + 2 * ranks - 1
    documents = (0, 1, 2, odd // 9, odd // 5, odd - shard // 2, odd - 1, odd)
    long = 12 * even if device.type == "cuda" else odd
    return {
        "causal": Case(even, heads=8, dim=128, value_dim=128),
        "causal, a length that does not divide, a batch of 2": Case(odd, batch=2),
        "not causal, float16": Case(even, causal=False, kv_heads=4, dtype=torch.float16),
        "fewer tokens than ranks": Case(max(ranks - 1, 1), heads=16),
        "a short window": Case(odd, window=5),
        "a window longer than a shard": Case(odd, window=shard * 4 // 3),
        "a window to both sides": Case(odd, causal=False, window=shard * 3 // 4),
        "packed": Case(odd, cu_seqlens=documents),
        "packed, with a window, a batch of 2": Case(odd, window=shard // 3, cu_seqlens=documents, batch=2),
        "packed, not causal": Case(odd, causal=False, cu_seqlens=documents),
        "packed, a long document": Case(long, cu_seqlens=(0, 3, long), heads=2, kv_heads=1),
        "sinks": Case(odd, heads=32, dim=16, value_dim=16, sinks=True),
        "sinks, packed, with a window": Case(odd, window=5, cu_seqlens=documents, heads=32, dim=16, sinks=True),
        "keys of 192 and values of 128": Case(even, dim=192, value_dim=128),
        "keys of 20 and values of 36": Case(odd, window=shard, dim=20, value_dim=36),
        "float32": Case(odd, dtype=torch.float32),
        "split by head": Case(even, heads=2 * ranks, split="head", queries=shard),
        "split by head, 4 queries": Case(odd, causal=False, heads=ranks, kv_heads=1, split="head", queries=4),
        "decoding": Case(odd + PAGE + 9, batch=2, split="decode", queries=PAGE + 9),
        "decoding with a window and sinks": Case(odd + 7, window=shard, split="decode", queries=7, sinks=True),
    }


class _Lossy:
    """A communicator on which one exchange, by its number, delivers zeros."""

    def __init__(self, comm: Communicator, lost: int) -> None:
        self._comm, self._before, self.rank = comm, lost, comm.rank

    def exchange(self, sends: Messages, receives: Messages) -> Arrival:
        arrival, self._before = self._comm.exchange(sends, receives), self._before - 1
        return (lambda: [each.zero_() for each in arrival()]) if self._before == -1 else arrival

    def begin(self, op: str, terms: Terms, device: torch.device) -> Resume:
        return self._comm.begin(op, terms, device)


class _Trial(NamedTuple):
    asked: Case
    done: Case
    lost: int | None = None


def faults(ranks: int) -> dict[str, _Trial]:
    """Forward has an exchange for each other rank. Backward has two, and ends with one of gradients."""
    case = Case(8 * ranks + 8)
    planted = {
        "a window of one key too many": _Trial(case._replace(window=5), case._replace(window=6)),
        "documents that see each other": _Trial(case._replace(cu_seqlens=(0, 5, case.length)), case),
    }
    if ranks > 1:
        planted["a KV block is lost"] = _Trial(case, case, lost=0)
        planted["a KV block's gradient is lost"] = _Trial(case, case, lost=3 * (ranks - 1) - 1)
    return planted


def check_on_ranks(rank: Rank) -> None:
    """A rank's body. The ranks take turns to judge, and each tells its own `Planted` and `Outcome` rows."""
    me, ranks = dist.get_rank(), dist.get_world_size()
    if rank.device.type == "cuda":  # One case is there to check that path.
        warnings.filterwarnings("ignore", ".* slow path: .* not torch.float32")
    planted = faults(ranks)
    trials = planted | {name: _Trial(case, case) for name, case in cases(ranks, rank.device).items()}
    for number, (name, (asked, done, lost)) in enumerate(trials.items()):
        rank.begin(name)
        inputs, plan = asked.inputs(rank.device), _planned(done, lost)
        results = on_the_ring(done, inputs, plan)
        if number % ranks == me:
            found = finding(asked, inputs, results)
            rank.tell(Planted(name, bool(found), found) if name in planted else Outcome(OP, asked.split, name, found))


def count_steps(ranks: int) -> int:
    """How many `check_on_ranks` begins."""
    return len(faults(ranks)) + len(cases(ranks, torch.device("cpu")))


def _planned(case: Case, lost: int | None) -> SequencePlan:
    plan = case.plan()
    if lost is not None:
        plan.local.comm = _Lossy(plan.local.comm, lost)
    return plan
