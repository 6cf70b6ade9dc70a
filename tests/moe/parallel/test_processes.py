"""`ExpertParallel` on gloo processes. Symmetric memory is files that they all map, with its kernels on the CPU."""

import json
from functools import partial

import cuda_on_cpu
import experts_ranks
import pytest
import torch
from typer.testing import CliRunner

from sparsemesh import cli
from sparsemesh.core.launch import plan_job, run_ranks
from sparsemesh.tools.check.gate import Outcome, Planted

pytestmark = [pytest.mark.usefixtures("plain_cpu"), pytest.mark.skipif(torch.cuda.is_available(), reason="has a GPU")]
emulated = pytest.mark.skipif(bool(cuda_on_cpu.why_missing()), reason=str(cuda_on_cpu.why_missing()))


def told(body, ranks, folder):
    with run_ranks(plan_job("gloo", ranks, 300), partial(body, folder)) as outcome:
        assert outcome.fault is None
        return outcome.told


@emulated
def test_both_transports_pass_their_check_on_four_ranks(tmp_path):
    found = told(experts_ranks.on_four, 4, tmp_path)[0]
    assert [item.caught for item in found if isinstance(item, Planted)] == [True] * 6
    outcomes = [(item.config, item.finding) for item in found if isinstance(item, Outcome)]
    assert outcomes == [("collectives", None)] * 6 + [("symmetric", None)] * 7


@emulated
def test_a_pools_life_compiling_and_a_lost_peer_on_two_ranks(tmp_path):
    (first,), (second,) = told(experts_ranks.on_two, 2, tmp_path)
    experts_ranks.assert_lived(first)
    experts_ranks.assert_lived(second)
    assert [*first["lora"].values(), *second["lora"].values()] == [True] * 4
    message, seconds = first["abandoned"]
    assert ("Timed out" in message, seconds < 30) == (True, True)


def test_check_moe_says_that_it_left_symmetric_memory_out():
    result = CliRunner().invoke(cli.app, "check moe --only parallel --ranks 2 --json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["passed"], len(report["checks"]), len(report["red_arms"])) == (0, True, 6, 3)
    assert "symmetric memory (there is no GPU" in report["not_checked"][0]


def test_bench_checks_and_times_real_ranks(tmp_path):
    result = CliRunner().invoke(cli.app, f"bench experts --workload tiny --part ranks --ranks 2 --output {tmp_path}/b")
    assert (result.exit_code, "A group of 2" in result.stdout) == (0, True), result.stderr
    records = json.loads((tmp_path / "b").read_text())["on_ranks"]["eagerly"]
    assert records.keys() == {"fused_moe", "collectives"}
    assert all(record["forward_backward"]["ms"] > 0 and record["kept_bytes"] > 0 for record in records.values())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("bench experts --part shared", "needs an NVIDIA GPU"),
        ("bench experts --part ranks --ranks 3", "--ranks must divide"),
        ("check moe --only parallel --config hopper-16", "--config"),
        ("tune --workload qwen3-30b --group-size 3", "--group-size must divide"),
        ("tune --select 8 --lora 16", "--lora needs"),
        ("tune --select 8 --group-size 2", "--group-size needs"),
    ],
)
def test_a_mistake_is_named(command, message):
    result = CliRunner().invoke(cli.app, command)
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
