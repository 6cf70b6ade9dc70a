"""`sparsemesh check ring`."""

from collections.abc import Iterator
from contextlib import contextmanager

from sparsemesh.cli.check_group import AnyBackendOption, GroupOption, judge_group, plan_group, run_group
from sparsemesh.cli.check_verdict import Verdict, conclude
from sparsemesh.cli.output import JsonOption
from sparsemesh.cli.ranks import RankTimeoutOption
from sparsemesh.tools.check.gate import Report
from sparsemesh.tools.ring.check import check_ring, count_steps

_SECONDS = 120


@contextmanager
def gate(backend: str | None = None, ranks: int | None = None, timeout: float = _SECONDS) -> Iterator[Verdict]:
    """Ring attention on a group."""
    job = plan_group(backend, ranks, timeout, most_simulated=32)
    left_out = [] if job.gpus else ["cuDNN, flash and our own kernel: on the CPU the blocks run in plain PyTorch"]
    with run_group(job, check_ring, count_steps(job.size)) as outcome:
        yield judge_group(job, outcome, Report([], [], left_out))


def ring(
    backend: AnyBackendOption = None,
    ranks: GroupOption = None,
    timeout: RankTimeoutOption = _SECONDS,
    json: JsonOption = False,
) -> None:
    """Hold ring attention to one device's answer, on ranks that this starts, or on those of torchrun.

    Planted faults come first. Then come windows, packed documents, odd lengths, the split by head, and decoding.

    Example: sparsemesh check ring --ranks 4
    """
    conclude(gate(backend, ranks, timeout), json)
