"""What the gate and the tuner both do to an op's configs: compile them on all cores, and check each."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Protocol

import torch

from sparsemesh.core.devices import GPU
from sparsemesh.tools.check.compile_only import Binary, compile_only
from sparsemesh.tools.check.worker import Worker, WorkError, call_all
from sparsemesh.tuning.lookup import Op


class Probe(Protocol):
    """One problem on which an op's configs are tried. It is sent to other processes, so it holds no tensors."""

    @property
    def op(self) -> Op[Any, Any]:
        """Whose configs they are."""

    def trace(self, name: str, gpu: GPU) -> None:
        """Launch the kernels of the named config on meta tensors."""

    def check(self, name: str, device: torch.device) -> str | None:
        """What is wrong with the named config's results, if anything. Raise UnsuitedError if it cannot run here."""


def _compile(probe: Probe, name: str, gpu: GPU, launchers: bool) -> list[Binary]:
    return compile_only(partial(probe.trace, name, gpu), gpu, launchers)


def compile_all(
    tasks: Sequence[tuple[Probe, str]], gpu: GPU, seconds: float, cores: int
) -> Iterator[tuple[int, list[Binary] | WorkError]]:
    """Compile (probe, config name) pairs, and yield each one's number with its binaries or failure as it ends."""
    workers = [Worker(seconds, torch.device("cpu"), interpret=False) for _ in range(cores)]
    return call_all(workers, [partial(_compile, *task, gpu, torch.cuda.is_available()) for task in tasks])


def objection(compiled: list[Binary] | WorkError, gpu: GPU, allow_spills: bool) -> str | None:
    """Why a compiled config should not be run, if it should not."""
    if isinstance(compiled, WorkError):
        return f"compiling {compiled}"
    reasons = [binary.misfit(gpu) for binary in compiled]
    if not allow_spills:
        reasons += [f"spills: {binary.spilled} bytes in {binary.kernel}" for binary in compiled if binary.spilled]
    return next(filter(None, reasons), None)
