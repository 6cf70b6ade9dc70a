"""`sparsemesh check` with no argument: no gate's end loses another's result, and a skip is never a pass."""

import itertools
import json
import os
import re
import signal
from contextlib import contextmanager, nullcontext

import pytest
import torch
from faulty_probes import Vices
from typer.testing import CliRunner

from sparsemesh import cli
from sparsemesh.core.launch.run import _alarm_on_sigterm
from sparsemesh.core.launch.watchdog import Watchdog
from sparsemesh.tools import ranks
from sparsemesh.tools.check import configs, gate, group
from sparsemesh.tools.check.gate import Plan, run_gate
from sparsemesh.tools.check.repeats import RedArm
from sparsemesh.tools.check.verdict import CannotRunError, Verdict
from sparsemesh.tools.op import registered

NAMES = ["moe --only configs", "select", "sparse", "moe --only parallel", "ring", "collectives"]
COMMANDS = ("moe", "select", "sparse", "ring", "collectives")


def check(*arguments):
    return CliRunner().invoke(cli.app, ["check", *arguments])


def toys(*configs):
    return Plan([(RedArm("a fault", "inaccurate"), Vices(), "wrong")], [(Vices(), name) for name in configs], [])


def passes(*_, **__):
    return nullcontext(Verdict("2 checks", [], ["bfloat16: [not] here"], {}, [], where="a toy"))


def raises(error):
    def gate(*_, **__):
        raise error

    return gate


def replace_gates(monkeypatch, gate, *commands):
    for gates in (gates for tools in registered() for gates in (tools.device_gates, tools.group_gates)):
        for name in gates:
            if name.split()[0] in commands:
                monkeypatch.setitem(gates, name, gate)


def results(result):
    return [row["result"] for row in json.loads(result.stdout)["gates"]]


def test_every_command_is_among_the_gates():
    commands = {command.name for command in cli.check.app.registered_commands}
    assert {name.split()[0] for name in cli.check.gates(None, None, None, 1)} == commands


def test_a_crash_and_a_bug_lose_no_other_gate(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    replace_gates(monkeypatch, passes, "moe", "ring")
    monkeypatch.setattr("sparsemesh.tools.selection.commands.plan_select", lambda *_: toys("crashes", "right"))
    monkeypatch.setattr("sparsemesh.tools.sparse.commands.plan_sparse", raises(KeyError("a bug")))
    result = check("--backend", "gloo", "--ranks", "1", "--json")
    assert (result.exit_code, results(result)) == (1, ["passed", "failed", "failed", "passed", "passed", "passed"])
    found = json.loads(result.stdout)
    _, select, sparse, _, _, collectives = found["gates"]
    assert (found["passed"], [row["gate"] for row in found["gates"]]) == (False, NAMES)
    assert select["reasons"] + sparse["reasons"] == [
        "toy 'crashes' on toys: crashed: Killed",
        "it raised KeyError: 'a bug'",
    ]
    assert collectives["report"]["counts"]["all_reduce"]["passed"] > 0
    assert any("one rank" in what for what in collectives["not_checked"])
    assert "`sparsemesh check select`, `sparsemesh check sparse`" in result.stderr
    assert not any(tmp_path.iterdir())


def test_a_gate_gives_up_where_everything_hangs_and_skips_the_rest(monkeypatch):
    monkeypatch.setattr(gate, "usable_cores", lambda: 1)
    report = run_gate(toys(*["hangs"] * 3, "right")._replace(red_arms=[]), torch.device("cpu"), 0.3, lambda *_: None)
    assert [outcome.finding for outcome in report.outcomes] == ["hung: no answer in 0.3 s"] * 3
    assert report.not_checked == ["1 of the checks, those of right: the gate stopped when 3 steps had hung"]


def test_without_triton_the_table_says_what_was_skipped_and_why(monkeypatch):
    monkeypatch.setattr(configs, "version_of", lambda _: None)
    replace_gates(monkeypatch, passes, "moe", "ring", "collectives")
    result = check()
    rows = [re.split(r"\s{2,}", line.strip()) for line in result.stdout.splitlines()]
    assert result.exit_code == 0
    assert ["select", "SKIPPED", "there are no kernels to check without Triton; run `pip install triton`"] in rows
    assert ["ring", "passed", "0", "on a toy: 2 checks"] in rows
    assert rows.count(["skipped", "bfloat16: [not] here"]) == 4
    assert rows[-1] == ["Gates: 4 passed, 0 failed, 2 skipped. Parts skipped in those that ran: 4."]


def test_nothing_but_skips_is_no_pass(monkeypatch):
    replace_gates(monkeypatch, raises(CannotRunError("no")), *COMMANDS)
    result = check("--json")
    assert (result.exit_code, json.loads(result.stdout)["passed"], results(result)) == (1, False, ["skipped"] * 6)


def test_an_interruption_keeps_what_has_run(monkeypatch):
    replace_gates(monkeypatch, passes, *COMMANDS)
    replace_gates(monkeypatch, raises(KeyboardInterrupt), "sparse")
    result = check("--json")
    assert (result.exit_code, results(result)) == (1, ["passed"] * 2 + ["skipped"] * 4)


@pytest.mark.parametrize("is_joined", [False, True])
def test_sigterm_keeps_what_has_run_and_starts_no_more(monkeypatch, request, is_joined):
    @contextmanager
    def terminated(*_, **__):
        with _alarm_on_sigterm(Watchdog(2, 1, 0), 0) if is_joined else nullcontext():
            signal.raise_signal(signal.SIGTERM)
            yield Verdict("", ["rank 0 was told to stop"], [], {}, [])

    before = signal.signal(signal.SIGTERM, outside := lambda *_: None)
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, before))
    replace_gates(monkeypatch, passes, *COMMANDS)
    replace_gates(monkeypatch, terminated, "sparse")
    result = check("--json")
    assert results(result) == ["passed"] * 2 + ["failed" if is_joined else "skipped"] + ["skipped"] * 3
    assert (result.exit_code, signal.getsignal(signal.SIGTERM)) == (1, outside)


@pytest.mark.parametrize("backend", ["gloo", "sim"])
def test_sigterm_prints_the_rows_of_one_gate_so_far(monkeypatch, request, tmp_path, backend):
    @contextmanager
    def progress_bar(*_, **__):
        steps = itertools.count()

        def hear(completed=None, **_):
            if (next(steps) if completed is None else completed) > 8:
                os.kill(os.getpid(), signal.SIGTERM)

        yield hear

    before = signal.signal(signal.SIGTERM, lambda *_: None)
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, before))
    for module in group, ranks:
        monkeypatch.setattr(module, "progress_bar", progress_bar)
    result = check("collectives", "--backend", backend, "--ranks", "2", "--output-dir", str(tmp_path))
    assert (result.exit_code, "interrupted" in result.stderr) == (1, True)
    assert re.search(r"operation.*passed", result.stdout)


def test_an_interrupted_gate_on_one_device_prints_its_table(monkeypatch):
    monkeypatch.setattr(configs, "run_gate", raises(KeyboardInterrupt))
    monkeypatch.setattr(configs, "_gate_device", lambda _: torch.device("cpu"))
    monkeypatch.setattr("sparsemesh.tools.sparse.commands.plan_sparse", lambda *_: toys("right"))
    result = check("sparse")
    assert (result.exit_code, "interrupted" in result.stderr) == (1, True)
    assert re.search(r"right.*skipped", result.stdout)


def test_under_torchrun_only_the_groups_gates_run_and_only_rank_0_prints(monkeypatch):
    replace_gates(monkeypatch, passes, *COMMANDS)
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    assert results(check("--json")) == ["skipped"] * 3 + ["passed"] * 3
    monkeypatch.setenv("RANK", "1")
    assert (check().exit_code, check().output) == (0, "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--device 99", "--device is 99"),
        ("--ranks 0", "--ranks must be"),
        ("--backend sim", "--backend must be nccl or gloo"),
        ("--json ring", "go after its name"),
    ],
)
def test_a_mistake_is_named_before_any_gate_runs(arguments, message):
    result = check(*arguments.split())
    assert (result.exit_code, message in result.stderr, "Gate 1" in result.stderr) == (2, True, False)
