"""What the gate and the benchmark of expert parallelism say of their ranks. tests/moe/parallel runs them whole."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
from typer.testing import CliRunner

from sparsemesh import cli
from sparsemesh.core.launch import Job, Outcome
from sparsemesh.tools.check import group
from sparsemesh.tools.check.gate import Outcome as Check
from sparsemesh.tools.check.gate import Planted, Report
from sparsemesh.tools.moe.parallel import commands, transports

pytestmark = pytest.mark.usefixtures("plain_cpu")


def test_a_transport_that_cannot_be_made_fails_the_gate_though_the_configs_passed(monkeypatch):
    monkeypatch.setattr(transports, "ExpertParallel", mock.Mock(side_effect=ValueError("the ranks disagree")))
    job, configs = Job("sim", 2, 60, 2), Report([Planted("a fault", True, "")], [Check("op", "config", "", None)])
    with group.run_group(job, partial(transports.check_transports, 60), 1) as outcome:
        failures = group.judge_group(job, outcome, configs).failures
    assert ["the ranks disagree" in each for each in failures] == [True]


def test_bench_says_that_the_ranks_of_another_node_shared_a_gpu(monkeypatch):
    figures = {"forward": {"ms": 1}, "forward_backward": {"ms": 3}, "kept_bytes": 1}
    outcome = Outcome([[{"on_ranks": {"eagerly": {"fused_moe": figures}}}]], None, shared_gpus=True)
    monkeypatch.setattr(commands, "running", lambda *_: nullcontext(outcome))
    result = CliRunner().invoke(cli.app, "bench experts --workload tiny --part ranks --ranks 2 --backend gloo")
    assert (result.exit_code, "their times mean nothing" in result.stdout) == (0, True), result.output
