"""What an op gives to `check`, `bench`, `tune` and `info`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sparsemesh.core import registry
from sparsemesh.tools.check.verdict import Gate
from sparsemesh.tools.tune.turns import Job
from sparsemesh.tuning.lookup import Op


class NamedProblem(NamedTuple):
    """Sizes whose configs `info --workload` shows."""

    description: str
    tokens: int | None
    """Its own count, if it has one."""
    shape: Callable[[int], Any]
    """The tuning key at a token count."""


@dataclass(frozen=True)
class OpTools:
    """Every part is optional. A command has its function's docstring and typer options."""

    checks: Mapping[str, Callable[..., Gate]] = field(default_factory=dict)
    """Subcommands of `check`, which adds `--json` and prints the verdict."""
    device_gates: Mapping[str, Callable[..., Gate]] = field(default_factory=dict)
    """What a bare `check` calls with `device=` and `timeout=`, by the arguments that run each alone."""
    group_gates: Mapping[str, Callable[..., Gate]] = field(default_factory=dict)
    """The same for those that take `backend=`, `ranks=` and `timeout=`."""
    benchmarks: Mapping[str, Callable[..., None]] = field(default_factory=dict)
    """Subcommands of `bench`."""
    peers: Sequence[str] = ()
    """The packages that the benchmarks use if they are installed."""
    tunables: Sequence[Op[Any, Any]] = ()
    tuning_jobs: Sequence[Callable[..., Sequence[Job]]] = ()
    """Each takes a `Sweep`, and then options of `tune`: repeatable ones that say what to tune, and after a `*` any that
    only qualify those. It is called if one of the former is given."""
    problems: Mapping[str, NamedProblem] = field(default_factory=dict)
    vary_problem: Callable[..., NamedProblem] | None = None
    """It takes the name of one of `problems`, and then options of `info`. It is called if one of those is given."""
    backend_key: str | None = None
    """The name under which `info` says which backend runs on each device."""
    backend_by_dtype: bool = False


def registered() -> list[OpTools]:
    """Of every op in the registry."""
    return registry.collect("commands", "TOOLS")


def tunables() -> list[Op[Any, Any]]:
    """Every family of kernels that has configs."""
    return [op for tools in registered() for op in tools.tunables]
