"""`sparsemesh bench collectives`."""

import json

import pytest
from typer.testing import CliRunner

from sparsemesh.cli import app
from sparsemesh.core.launch import Job
from sparsemesh.tools.collectives.bench import parse_size, plan_sweep


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", "collectives", "--backend", "gloo", *map(str, arguments)])


def test_sizes_and_bandwidths_are_as_nccl_tests_has_them(tmp_path):
    result = bench("--ranks", 3, "--min-size", "64K", "--max-size", "64K", "--output", tmp_path / "out.json", "--json")
    assert result.exit_code == 0, result.output
    found = json.loads(result.stdout)
    assert found == json.loads((tmp_path / "out.json").read_text())
    heading = [found[key] for key in ("format", "benchmark", "backend", "ranks", "nodes", "shared_gpus", "complete")]
    assert heading == [1, "collectives", "gloo", 3, 1, False, True]
    chunked = dict.fromkeys(("all_gather", "reduce_scatter", "all_to_all"), (65520, 2 / 3))
    due = {"all_reduce": (65536, 4 / 3), **chunked, **dict.fromkeys(("broadcast", "reduce", "send_recv"), (65536, 1))}
    assert [row["op"] for row in found["rows"]] == list(due)
    for row in found["rows"]:
        size, factor = due[row["op"]]
        assert row["size_bytes"] == size
        assert row["algbw_gb_s"] == pytest.approx(size / 1e9 / (row["time_us"] / 1e6))
        assert row["busbw_gb_s"] == pytest.approx(factor * row["algbw_gb_s"])


def test_the_table_says_what_was_skipped_and_that_a_gpu_was_shared(monkeypatch):
    monkeypatch.setattr(Job, "shares_gpus", True)
    result = bench("--ranks", 1, "--op", "reduce", "--op", "send_recv", "--max-size", "1K")
    assert result.exit_code == 0, result.output
    assert all(text in result.stdout for text in ("1 KiB", "too few ranks or bytes: send_recv", "times mean nothing"))


def test_the_sweep():
    assert [parse_size(text, "") for text in ("8", "8B", "2k", "3 MiB", "1GB")] == [8, 8, 2048, 3 * 2**20, 2**30]
    assert plan_sweep(["reduce", "all_gather"], 2, 200, 4, 2) == {"reduce": [8, 32, 128], "all_gather": [32, 128]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--op allreduce", "all_reduce"),
        ("--min-size 1.5M", "--min-size must be"),
        ("--max-size 0", "--max-size must be"),
        ("--min-size 2M --max-size 1M", "above --max-size"),
        ("--max-size 99999G", "memory"),
        ("--ranks 1 --op send_recv", "nothing to time"),
        ("--output /no/such/folder/out.json", "--output"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    result = bench(*arguments.split())
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
