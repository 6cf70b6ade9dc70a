from contextlib import contextmanager
from functools import partial
from typing import Annotated

import typer
from toy_op import CPU, TOYS, Length, ToyJob

from sparsemesh.tools.bench.command import new_result, run_all
from sparsemesh.tools.bench.report import OURS, verdict
from sparsemesh.tools.bench.timing import measure
from sparsemesh.tools.check.configs import DeviceOption, check_configs
from sparsemesh.tools.check.gate import Plan
from sparsemesh.tools.check.repeats import RedArm
from sparsemesh.tools.op import NamedProblem, OpTools
from sparsemesh.tools.output import JsonOption, TimeoutOption

JOB = ToyJob(("steady", "lopsided", "wrong"))


@contextmanager
def check_toy(device: DeviceOption = None, timeout: TimeoutOption = 60):
    """Check the toys."""
    plan = Plan([(RedArm("a fault", "inaccurate"), JOB, "wrong")], [(JOB, name) for name in ("steady", "lopsided")], [])
    yield check_configs(lambda gpu: plan, device, timeout).verdict


def bench_toy(json: JsonOption = False):
    """Time the toys."""

    def run(name, note):
        work = partial(JOB.launches(Length(1), CPU)["any"][0], TOYS[name])
        return {"implementations": {OURS: verdict(None) | measure({OURS: work}, CPU)[OURS]}}

    run_all(["steady"], run, new_result("toy", CPU, None), lambda _: [], None, json)


def tuning_jobs(sweep, toy: Annotated[list[str] | None, typer.Option(metavar="NAME")] = None):
    return [ToyJob(tuple(toy), sweep.tokens)]


TOOLS = OpTools(
    checks={"toy": check_toy},
    device_gates={"toy": check_toy},
    benchmarks={"toy": bench_toy},
    peers=["toy-peer"],
    tunables=[JOB.op],
    tuning_jobs=(tuning_jobs,),
    problems={"toys": NamedProblem("some toys", 3, Length)},
    backend_key="toy",
)
