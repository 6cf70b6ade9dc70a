"""`sparsemesh check collectives` on real ranks, and its files."""

import csv
import json
import time

import pytest
import torch
from faulty_collectives import check_with_swapped_chunks
from typer.testing import CliRunner

from sparsemesh.checks.collectives import Row, Status
from sparsemesh.checks.collectives.contracts import CONTRACTS
from sparsemesh.checks.collectives.files import row_writer
from sparsemesh.cli import app
from sparsemesh.tools.collectives import commands

COLUMNS = ["rank", "operation", "variant", "shape", "dtype", "actual", "expected", "correct", "note"]
GLOO_IS_KNOWN = torch.__version__.startswith("2.13.")


def check(folder, *arguments):
    return CliRunner().invoke(app, ["check", "collectives", "--output-dir", str(folder), *map(str, arguments)])


def read(folder, rank):
    with (folder / f"rank{rank}.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_four_ranks_pass_quickly_and_find_gloos_hazards(tmp_path):
    began = time.monotonic()
    result = check(tmp_path, "--backend", "gloo", "--ranks", 4, "--json")
    assert time.monotonic() - began < 30
    assert result.exit_code == 0, result.output
    found = json.loads(result.stdout)
    assert (found["passed"], found["ranks"], found["fault"]) == (True, 4, None)
    for rank in range(4):
        rows = read(tmp_path, rank)
        assert (list(rows[0]), len(rows), {row["rank"] for row in rows}) == (COLUMNS, len(CONTRACTS), {str(rank)})
        exact = [row for row in rows if row["correct"] == "true" and row["variant"] != "avg"]
        assert all(row["actual"] == row["expected"] for row in exact)
        by_name = {(row["operation"], row["variant"], row["dtype"]): row for row in rows}
        assert by_name["reduce", "sum, middle root", "int64"]["correct"] == ("true" if rank == 2 else "undefined")
        starved = by_name["all_to_all", "uneven splits, a rank receives nothing", "int64"]
        assert (starved["shape"] == "0x7") == (rank == 2)
        halves = by_name["all_gather", "into one tensor, even and odd ranks apart", "int64"]["actual"].split(";")
        assert {int(value[-16:-11]) for value in halves} == {rank % 2, rank % 2 + 2}
    if GLOO_IS_KNOWN:
        hazards = {each["contract"]: each["notes"] for each in found["notices"] if each["status"] == "hazard"}
        for contract in ("all_reduce (strided view, float32)", "broadcast (strided view, int64)"):
            assert "3 of 7 values wrong in the view, and 3 of its neighbours overwritten" in hazards[contract]["1"]
        assert all(fate in hazards["all_reduce (max with a NaN, float32)"]["0"] for fate in ("kept", "dropped"))


def test_three_ranks_and_then_one_in_the_same_folder(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    three = check(tmp_path, "--backend", "gloo", "--ranks", 3)
    assert (three.exit_code, "3 ranks" in three.stdout, "Passed" in three.stdout) == (0, True, True), three.output
    assert "Hazard: all_reduce (strided view" in three.stdout or not GLOO_IS_KNOWN
    one = check(tmp_path, "--backend", "gloo", "--ranks", 1)
    assert (one.exit_code, "Hazard" in one.stdout) == (0, False), one.output
    assert "rank1.csv, rank2.csv" in one.stderr
    assert [len(read(tmp_path, rank)) for rank in range(3)] == [len(CONTRACTS)] * 3
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_wrong_value_fails_the_command_and_is_decoded(tmp_path, monkeypatch):
    monkeypatch.setattr(commands, "watched_check", check_with_swapped_chunks)
    result = check(tmp_path, "--backend", "gloo", "--ranks", 4)
    assert (result.exit_code, "Passed" in result.stdout) == (1, False)
    assert "Failed: all_to_all (equal splits, int64) on ranks 1, 2" in result.stdout
    assert "rank 1 got rank 3's chunk for rank 2" in result.stderr
    assert [any(row["correct"] == "false" for row in read(tmp_path, n)) for n in range(4)] == [False, True, True, False]


@pytest.mark.gpu
def test_four_nccl_ranks_on_one_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    result = check(tmp_path, "--backend", "nccl", "--ranks", 4, "--json")
    assert result.exit_code == 0, result.output
    found = json.loads(result.stdout)
    assert (found["passed"], found["shared_gpus"]) == (True, True)
    assert all("strided" in notice["contract"] or "NaN" in notice["contract"] for notice in found["notices"])


@pytest.mark.parametrize("note", ["=1+1", "+1", "-1;2", "@SUM(A1)", "\t=1", "\r\n =1"])
def test_a_note_stays_text_and_is_there_at_once(note, tmp_path):
    with row_writer(tmp_path, 0) as write:
        write(Row(0, "gather", 'a "b", c', "2", "int32", "-1;2", "1;2", Status.failed, note))
        (row,) = read(tmp_path, 0)
    assert (row["note"][0], row["note"][1:].strip()) == ("'", note.strip())
    assert [row[key] for key in ("variant", "actual", "expected", "correct")] == ['a "b", c', "'-1;2", "1;2", "false"]


def test_a_file_that_is_not_ours_is_kept(tmp_path):
    (tmp_path / "rank1.csv").write_text("name,score\n")
    result = check(tmp_path, "--backend", "gloo")
    assert (result.exit_code, "rank1.csv is not from an earlier check" in result.stderr) == (2, True)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("rank1.csv", "name,score\n")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--backend mpi", "--backend must be nccl, gloo or sim"),
        ("--ranks 0", "--ranks must be from 1 to"),
        ("--ranks 99999999", "this machine's memory"),
        ("--timeout nan", "--timeout"),
        ("--output-dir /dev/null/rows", "--output-dir: cannot write"),
    ],
)
def test_a_mistake_is_named(arguments, message, tmp_path):
    result = check(tmp_path, *arguments.split())
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
