"""From measured times to a topology."""

import json

import pytest
import torch
import torch.distributed as dist
from typer.testing import CliRunner

from sparsemesh import simulate
from sparsemesh.cli import app
from sparsemesh.sim import load_topology
from sparsemesh.sim.fit.fitting import Predictor
from sparsemesh.sim.fit.samples import Sample, read_samples

LOG = """\
# nThread 1 nGpus 1 minBytes 8 maxBytes 16 step: 2(factor) warmup iters: 5 iters: 20
#  Rank  0 Group  0 Pid    7 on     left device  0 [0x18] NVIDIA H100 80GB HBM3
#  Rank  1 Group  0 Pid    9 on    right device  0 [0x18] NVIDIA H100 80GB HBM3
#       size         count      type   redop    root     time   algbw   busbw #wrong     time   algbw   busbw #wrong
        1024           256     float     sum      -1    21.50    0.05    0.05      0    20.00    0.05    0.05      0
     1048576        262144     float     sum      -1 left:7:7 [0] NCCL INFO Connected all rings
  1076.5   13.62   13.62      0    75.00   13.98   13.98      0
# Avg bus bandwidth    : 6.9
"""
H100 = "NVIDIA H100 80GB HBM3"
ROWS = [{"op": "all_reduce", "size_bytes": size, "time_us": us} for size, us in ((1024, 21.5), (2**20, 1076.5))]
BENCH = {"format": 1, "benchmark": "collectives", "machine": {"device": H100}, "ranks": 2, "nodes": 2, "rows": ROWS}
CSV = f"""\
op,size_bytes,time_us,ranks,nodes,hardware
all_reduce,1024,21.5,2,2,{H100}
all_reduce,1048576,1076.5,2,2,{H100}
"""


@pytest.mark.parametrize(
    "content",
    [
        LOG.encode(),
        LOG.replace("\n", "\r\n").encode("utf-16"),
        json.dumps(BENCH).encode(),
        CSV.encode("utf-8-sig"),
        f"{CSV}all_reduce,0,0.18,2,2,{H100}".encode(),
        CSV.replace(",", ";").replace(".", ",").replace("time_us", "Time (us)").replace("all_r", "AllR").encode(),
    ],
    ids=["log", "log from PowerShell", "bench", "CSV", "CSV with a row of 0 bytes", "CSV with decimal commas"],
)
def test_every_format_gives_the_same_samples(content, tmp_path):
    (path := tmp_path / "all_reduce.txt").write_bytes(content)
    expected = [("all_reduce", row["size_bytes"], pytest.approx(row["time_us"] / 1e6), 2, 2, H100) for row in ROWS]
    assert read_samples(path) == expected


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (LOG, "name the collective with --op"),
        (json.dumps(BENCH).replace("21.5", "null"), "rows.0.time_us: input should be a valid number"),
        (json.dumps(BENCH)[:-9], "it is not JSON"),
        (json.dumps(BENCH | {"shared_gpus": True}), "shared a GPU"),
        (CSV.replace("21.5", "n/a"), "line 2, time_us: cannot read 'n/a'"),
        (CSV.replace("21.5", "-1"), "the time must be above zero"),
        (CSV.replace("time_us", "time"), "a CSV file with the columns"),
        (CSV + "broadcast,8,5,2,1,A100\n", "choose one with --hardware"),
        (CSV, "cannot tell latency from bandwidth"),
    ],
    ids=lambda value: value[:12],
)
def test_unusable_times_are_refused(content, words, tmp_path):
    (path := tmp_path / "times").write_text(content)
    result = CliRunner().invoke(app, ["simulate", "fit", str(path), "--output", str(tmp_path / "out.yaml")])
    assert (result.exit_code, words in result.stderr, (tmp_path / "out.yaml").exists()) == (2, True, False)


def _simulated_seconds(topology, op, size, ranks):
    def program():
        whole = torch.empty(size, dtype=torch.uint8)
        calls = {
            "all_reduce": lambda: dist.all_reduce(whole),
            "all_gather": lambda: dist.all_gather(list(whole.chunk(ranks)), whole[: size // ranks]),
            "all_to_all": lambda: dist.all_to_all_single(torch.empty_like(whole), whole),
        }
        calls[op]()

    return simulate(program, topology, ranks=ranks, values=False).seconds


@pytest.mark.parametrize("op", ["all_reduce", "all_gather", "all_to_all"])
def test_the_fit_and_the_simulator_agree(op):
    machine = load_topology("h100-2x8")
    samples = [
        Sample(op, size, _simulated_seconds(machine, op, size, ranks), ranks, -(-ranks // 8), "")
        for size, ranks in ((2**12, 4), (2**28, 8), (2**24, 16))
    ]
    assert Predictor(machine, samples).ratios(machine) == pytest.approx(1)


def test_it_finds_a_machine_that_it_has_not_seen(toy, tmp_path, monkeypatch):
    monkeypatch.setattr("sparsemesh.sim.fit.fitting._STARTS", 8)
    truth = toy({"members": 8, "bandwidth": "20 GB/s", "latency": "3 us", "trees": False}, {"members": 2})
    calls = [Sample("all_reduce", 4**n, 1, ranks, -(-ranks // 8), "") for n in range(5, 15) for ranks in (2, 4, 8, 16)]
    times = Predictor(truth, calls).ratios(truth) * (1 + 0.02 * torch.randn(40, generator=torch.manual_seed(0)).numpy())
    rows = (
        f"{call.op},{call.size},{time * 1e6},{call.ranks},{call.nodes}\n"
        for call, time in zip(calls, times, strict=True)
    )
    (path := tmp_path / "times.csv").write_text("op,size_bytes,time_us,ranks,nodes\n" + "".join(rows))

    command = ["simulate", "fit", str(path), "--output", str(tmp_path / "ours.yaml"), "--hold-out", "4", "--json"]
    errors = json.loads(CliRunner().invoke(app, command).stdout)["errors"]
    assert [row["samples"] for row in errors if row["rows"] == "held out"] == [5, 5]
    assert max(row["median"] for row in errors) < 0.08
    found = load_topology(tmp_path / "ours.yaml")
    assert [level.bandwidth for level in found.levels] == pytest.approx([20e9, 1e9], rel=0.1)
    assert (found.devices, found.levels[0].reduction, "edit them" in found.note) == (16, None, True)
    assert "exists; give another name" in CliRunner().invoke(app, command).stderr
