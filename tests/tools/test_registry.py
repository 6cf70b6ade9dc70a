"""A new op needs its tools folder and one line in the registry. Commands are built on import, hence the processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from toy_tools.costs import toy

from sparsemesh import simulate
from sparsemesh.core import registry

WITH_THE_TOY = """
import json, sys
from sparsemesh.core import registry

registry.FOLDERS.append("toy_tools")

from typer.testing import CliRunner
from sparsemesh import cli

found = {"gates": list(cli.check.gates(None, None, None, 1)), "has_simulator": "sparsemesh.sim" in sys.modules}
for command in sys.argv[1:]:
    result = CliRunner().invoke(cli.app, f"{command} --json", catch_exceptions=False)
    found[command] = json.loads(result.stdout) | {"status": result.exit_code, "stderr": result.stderr}
print(json.dumps(found))
"""
TUNE = "tune --toy steady --toy lopsided --toy wrong --tokens 3"


def _python(code, *arguments, **variables):
    paths = [str(Path(__file__).parents[1] / "support"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(paths)}
    return json.loads(subprocess.check_output([sys.executable, "-c", code, *arguments], env=environment))


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    commands = "check toy", "bench toy", TUNE, "info", "info --workload toys"
    folder = str(tmp_path_factory.mktemp("tables"))
    return _python(WITH_THE_TOY, *commands, SPARSEMESH_TUNING_DIR=folder, TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")


def test_check_has_its_command_and_runs_it_among_the_gates(found):
    assert found["gates"].index("toy") == found["gates"].index("sparse") + 1
    assert found["check toy"]["passed"]
    assert [each["config"] for each in found["check toy"]["checks"]] == ["steady", "lopsided"]


def test_bench_times_it(found):
    assert found["bench toy"]["workloads"]["steady"]["implementations"]["sparsemesh"]["ms"] >= 40


def test_tune_takes_its_option_and_writes_its_table(found):
    assert [(row["op"], row["tokens"], row["config"]) for row in found[TUNE]["rows"]] == [("toy", 3, "lopsided")]
    assert [Path(table).name for table in found[TUNE]["tables"]] == ["toy-interpreter.json"]


def test_a_wrong_config_points_to_its_gate(found):
    assert (found[TUNE]["status"], "from wrong; run `sparsemesh check toy`" in found[TUNE]["stderr"]) == (1, True)


def test_info_lists_it(found):
    info, workload = found["info"], found["info --workload toys"]["workload"]
    assert ("TOY_CONFIG" in info["tuning"]["variables"], info["optional"]["toy-peer"]) == (True, None)
    assert info["toy"] == info["selection"]
    assert (workload["tokens"], {choice["op"] for choice in workload["choices"]}) == (3, {"toy"})


def test_the_simulator_costs_it_with_the_ranks_routing(monkeypatch):
    def seconds(routing):
        result = simulate(lambda: toy(torch.ones(5, device="cuda")), "h100-8", ranks=1, routing=routing)
        return next(op.end - op.start for op in result.op_log if op.op == "toy")

    assert seconds("even") < 1e-3
    monkeypatch.setattr(registry, "FOLDERS", [*registry.FOLDERS, "toy_tools"])
    assert (seconds([1, 0]), seconds([0, 1])) == pytest.approx((5, 0))


def test_the_commands_start_without_the_simulator(found):
    assert not found["has_simulator"]


def test_the_simulator_gets_its_costs_without_the_commands():
    code = (
        "import json, sys, sparsemesh; sparsemesh.simulate(list, 'h100-8', ranks=1); print(json.dumps([*sys.modules]))"
    )
    modules = _python(code)
    ours = {name for name in modules if name.startswith("sparsemesh.tools.")} - set(registry.FOLDERS)
    assert ({name.rpartition(".")[2] for name in ours}, "typer" in modules) == ({"costs", "grouped", "lora"}, False)
