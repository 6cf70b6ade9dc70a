"""The rank program that tries every contract on a group."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

import torch
import torch.distributed as dist

from sparsemesh.checks.collectives.contracts import CONTRACTS, Contract
from sparsemesh.checks.collectives.rows import Finding, Report, Row, Status, digest, show
from sparsemesh.checks.collectives.stage import Buffers, Stage
from sparsemesh.core.groups import Group, process_group

_REFUSAL = re.compile(
    r"not support|unsupported|not (yet )?implemented|cannot use reduceop|invalid scalar type|no backend type"
    r"|(must|has to) be (contiguous|non-overlapping)",
    re.IGNORECASE,
)
_NOT_THE_WHOLE_JOB = "making a group takes every rank of the job, and this group has only some"
_LONGEST_NOTE = 500


def check_collectives(
    group: Group = None,
    *,
    device: torch.device | str | None = None,
    on_start: Callable[[str], object] | None = None,
    on_row: Callable[[Row], object] | None = None,
) -> Report:
    """Hold a group's collectives to their contracts. Every rank of the group calls this, and gets its own report.

    An error that is not a refusal is the report's last row, since the ranks may no longer be in step after it. Nothing
    here limits a wait: that is left to the group's own timeout.

    Args:
        group: A process group, a 1-D `DeviceMesh`, or None for the default group.
        device: Where the tensors live. By default that is the current GPU for NCCL, and else the CPU.
        on_start: Told each contract's name as it begins.
        on_row: Given each row as it is finished.
    """
    chosen = process_group(group)
    buffers = Buffers(_device(chosen, device))
    everyone = dist.get_process_group_ranks(chosen)
    checker, rows = _Checker(Stage(chosen, range(len(everyone)), everyone, buffers)), []
    with torch.cuda.device(buffers.device) if buffers.device.type == "cuda" else nullcontext():
        for serial, contract in enumerate(CONTRACTS, start=1):
            if on_start:
                on_start(contract.name)
            rows.append(checker.row(contract, serial))
            if on_row:
                on_row(rows[-1])
            if checker.broken:
                break
    return Report(checker.whole.rank, tuple(rows), complete=not checker.broken)


def _device(group: dist.ProcessGroup, given: torch.device | str | None) -> torch.device:
    if given is None:
        # torch calls a backend undefined when it was left to choose, and then it chooses NCCL for GPUs.
        on_gpu = re.search("nccl|undefined", dist.get_backend(group)) and torch.cuda.is_available()
        given = (group.bound_device_id or "cuda") if on_gpu else "cpu"
    try:
        device = torch.device(given)
    except RuntimeError:
        raise ValueError(f"device must be such as 'cpu' or 'cuda:0'; got {given!r}") from None
    if device.type != "cuda":
        return device
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"device is {device}, but torch sees {count} GPUs; give one that it sees, or leave it out")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def _is_refusal(error: Exception) -> bool:
    """Whether the backend turned the call down, as opposed to trying it and failing."""
    if isinstance(error, dist.DistError) or "CUDA error" in str(error):
        return False
    return isinstance(error, NotImplementedError) or bool(_REFUSAL.search(str(error)))


class _Checker:
    """What one rank carries from contract to contract."""

    def __init__(self, whole: Stage) -> None:
        self.whole, self.broken = whole, False
        self._half: Stage | None = None
        self._earlier_results: dict[str, str] = {}

    def row(self, contract: Contract, serial: int) -> Row:
        try:
            finding = self._look_closer(self._try(contract, serial), contract)
        except Exception as error:
            self.broken = not _is_refusal(error)
            finding = Finding(Status.failed if self.broken else Status.unsupported, f"{type(error).__name__}: {error}")
        return Row(
            rank=self.whole.rank,
            operation=contract.operation,
            variant=contract.variant,
            shape="" if finding.actual is None else "x".join(map(str, finding.actual.shape)),
            dtype=contract.dtype_name,
            actual=show(finding.actual, finding.first_wrong),
            expected=show(finding.expected, finding.first_wrong),
            status=finding.status,
            note=" ".join(finding.note.split())[:_LONGEST_NOTE],
        )

    def _try(self, contract: Contract, serial: int) -> Finding:
        if not contract.in_subgroups:
            self._join_halves()
        elif len(self.whole.members) < dist.get_world_size():
            return Finding(Status.unsupported, _NOT_THE_WHOLE_JOB)
        elif self._half is None:
            self._half = self._split()
        stage = replace(self._half or self.whole, large=contract.large, asynchronous=contract.asynchronous)
        return contract.check(replace(stage, serial=serial, dtype=contract.dtype or stage.dtype))

    def _look_closer(self, finding: Finding, contract: Contract) -> Finding:
        """Add what no contract sees by itself: a write beside a buffer, and the result of an earlier call."""
        rank = self.whole.rank
        if not self.whole.buffers.release() and finding.status != Status.failed:
            return finding._replace(status=Status.failed, note=f"rank {rank} had memory beside a buffer overwritten")
        if finding.actual is None or finding.expected is None:
            return finding
        earlier = self._earlier_results.get(digest(finding.actual)) if finding.status == Status.failed else None
        self._earlier_results[digest(finding.expected)] = contract.name
        return finding._replace(note=f"rank {rank} got stale data: the result of {earlier}") if earlier else finding

    def _split(self) -> Stage:
        """The even ranks and the odd ranks form a group each. The two run at once, so that crossed wires show."""
        whole = self.whole
        backend = dist.get_backend(whole.group)
        halves = [
            dist.new_group(sorted(ranks), backend=None if backend == dist.get_backend() else backend)
            for ranks in (whole.everyone[::2], whole.everyone[1::2])
            if ranks
        ]
        mine = halves[whole.place % 2]
        return replace(whole, group=mine, members=list(map(whole.everyone.index, dist.get_process_group_ranks(mine))))

    def _join_halves(self) -> None:
        if half := self._half:
            self._half = None
            self.whole.meet()  # No rank may close its connections while another still reads from them.
            dist.destroy_process_group(half.group)
