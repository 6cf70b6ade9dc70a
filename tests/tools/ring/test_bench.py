"""`sparsemesh bench ring`, at sizes for a CPU."""

import json

import pytest
from typer.testing import CliRunner

from sparsemesh.cli import app
from sparsemesh.ring import accumulator
from sparsemesh.tools.bench import timing
from sparsemesh.tools.bench.report import OURS, PHASES
from sparsemesh.tools.ring.bench import TINY, WHOLE

pytestmark = pytest.mark.usefixtures("plain_cpu")


def _bench(tmp_path):
    workloads = [word for name in TINY for word in ("--workload", name)]
    result = CliRunner().invoke(app, ["bench", "ring", *workloads, "--output", str(tmp_path / "ring.json")])
    return result, json.loads((tmp_path / "ring.json").read_text())["workloads"]


def test_it_reports_the_slowest_rank_against_the_peers_share(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "TURN_MS", 1)
    result, workloads = _bench(tmp_path)
    assert result.exit_code == 0, result.output
    for name, phase in ((name, phase) for name in ("tiny-causal", "tiny-packed") for phase in PHASES):
        ours, whole = (workloads[name]["implementations"][who][phase] for who in (OURS, WHOLE))
        assert ours["ms"] == max(ours["ms_by_rank"])
        assert f"{whole['ms'] / 2 / ours['ms']:.1%}" in result.output
    assert "at 4 ranks" in result.output


def test_a_wrong_result_is_not_timed(tmp_path, monkeypatch):
    monkeypatch.setattr(accumulator, "merge", lambda *_: None)
    result, workloads = _bench(tmp_path)
    assert result.exit_code == 1
    assert [set(each["implementations"][OURS]) for each in workloads.values()] == [{"status", "reason"}] * 4
