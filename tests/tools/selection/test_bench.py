"""`sparsemesh bench select`."""

import json
import shutil
import subprocess

import pytest
import torch
from moe_cases import KERNEL_DEVICE
from tables import H100
from typer.testing import CliRunner

from sparsemesh.cli import app
from sparsemesh.selection import api, dispatch, reference
from sparsemesh.selection.menu import SELECT
from sparsemesh.tools.bench import timing
from sparsemesh.tools.selection.bench import TOP_K, run_workload
from sparsemesh.tools.selection.report import select_tables

# The entry point on the host. It takes the first k of each row, which is right where all are tied.
FIRST_K = """
extern "C" int cub_topk(const float* scores, int* indices, long long rows, long long k, long long n, void* workspace,
                        unsigned long* workspace_bytes, void* stream) {
  for (long long at = 0; at < rows * k; ++at) indices[at] = k - 1 - at % k;
  return n == 8192 ? 9 : *workspace_bytes != 64 << 20;
}
"""


@pytest.fixture(autouse=True)
def _short_turns(monkeypatch):
    monkeypatch.setattr(timing, "TURN_MS", 1)


def bench(*workloads, options=()):
    names = [word for name in workloads for word in ("--workload", name)]
    return CliRunner().invoke(app, ["bench", "select", *names, *map(str, options)])


@pytest.mark.usefixtures("plain_cpu")
def test_results_are_checked_timed_and_saved(tmp_path):
    result = bench("1x4096", "pools-few", options=["--output", tmp_path / "out.json"])
    assert (result.exit_code, "select_pools" in result.stdout) == (0, True), result.stderr
    saved = json.loads((tmp_path / "out.json").read_text())
    found = saved["workloads"]["1x4096"]["implementations"]
    assert [(name, record["status"], "time" in record) for name, record in found.items()] == [
        ("sparsemesh", "ok", True),
        ("portable", *(("ok", True) if torch.cuda.is_available() else ("absent", False))),
        ("CUB", "absent", False),
        ("torch.topk", "ok", True),
    ]
    assert (saved["format"], saved["workloads"]["pools-few"]["shape"]["pool"]) == (1, 4)


@pytest.mark.usefixtures("plain_cpu")
def test_a_wrong_result_of_ours_is_not_timed(monkeypatch):
    monkeypatch.setattr(api, "select_topk", lambda scores, k: reference.select_topk(scores, k).flip(1))
    result = bench("1x4096", options=["--json"])
    assert result.exit_code == 1
    assert json.loads(result.stdout)["workloads"]["1x4096"]["implementations"]["sparsemesh"] == {"status": "wrong"}


@pytest.mark.skipif(torch.cuda.is_available() or not shutil.which("g++"), reason="needs g++, and tensors on the host")
@pytest.mark.usefixtures("plain_cpu")
def test_a_peers_library_is_loaded_and_held_to_the_reference(tmp_path):
    subprocess.run(["g++", "-shared", "-x", "c++", "-", "-o", tmp_path / "peer.so"], input=FIRST_K.encode(), check=True)
    result = bench("1x262144-tied", "1x4096", "1x8192", options=["--cub", tmp_path / "peer.so", "--json"])
    runs = json.loads(result.stdout)["workloads"].values()
    assert [run["implementations"]["CUB"]["status"] for run in runs] == ["ok", "wrong", "failed"]
    assert "CUDA error 9" in result.stderr


@pytest.mark.usefixtures("plain_cpu")
def test_a_file_that_is_no_such_library_is_named():
    result = bench("1x4096", options=["--cub", __file__])
    assert (result.exit_code, "--cub must be a shared library" in result.stderr) == (2, True)


@pytest.mark.parametrize(("gpu", "last", "mean"), [(H100.name, "0.89", "1.84"), ("NVIDIA H200", "2.00", "2.00")])
def test_the_best_peer_is_flashinfer_only_on_the_gpu_of_its_figure(gpu, last, mean):
    run = {name: {"time": {"ms": ms, "spread": 0}} for name, ms in (("sparsemesh", 1), ("CUB", 2), ("torch.topk", 1))}
    workloads = {name: {"shape": {"k": 1, "pool": None}, "config": "", "implementations": run} for name in TOP_K}
    (table,) = select_tables({"machine": {"device": gpu}, "workloads": workloads})
    assert [row[-1].split()[0] for row in table.rows[-3:]] == ["2.00", last, mean]


def test_the_portable_selector_is_forced_and_has_a_table_of_its_own(monkeypatch):
    def select(request, out, config, gpu):
        ran.add(config)
        out.copy_(reference.select_topk(request.scores, request.k).view_as(out))

    ran = set()
    monkeypatch.setenv(SELECT.variable, "block")
    monkeypatch.setattr(dispatch, "select", select)
    record = run_workload(TOP_K["1x4096"], torch.device(KERNEL_DEVICE), None)
    assert ran == {SELECT.configs["block"], SELECT.configs["tile-4096"]}
    for name, ms in ("portable", 1), ("torch.topk", 3):
        record["implementations"][name]["time"]["ms"] = ms
    _, table = select_tables({"machine": {"device": H100.name}, "workloads": dict.fromkeys(TOP_K, record)})
    assert [(row[2], row[-1]) for row in table.rows[-2:]] == [("tile-4096", "3.00"), ("", "3.00")]


def test_a_wrong_result_of_the_portable_selector_fails_the_command(monkeypatch):
    monkeypatch.setattr(api, "select_topk", reference.select_topk)
    monkeypatch.setattr(dispatch, "select", lambda request, out, config, gpu: out.zero_())
    result = bench("1x4096")
    assert (result.exit_code, "wrong on 1x4096 (portable)" in result.stderr) == (1, True)
