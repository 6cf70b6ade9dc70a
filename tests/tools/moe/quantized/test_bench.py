"""`bench moe --format`, with stand-ins for the peers."""

import json
import os
import signal
import time
from functools import partial

import pytest
from forked import fork_children, needs_fork
from moe_cases import make_case
from typer.testing import CliRunner

from sparsemesh import fused_moe
from sparsemesh.cli import app
from sparsemesh.tools.bench import timing
from sparsemesh.tools.moe.quantized import rows
from sparsemesh.tools.moe.quantized.peers.table import PEERS, Peer
from sparsemesh.tools.moe.quantized.report import quantized_tables
from sparsemesh.tools.moe.workloads import LORA_SET, LORA_WORKLOADS, Workload

TOY = "bench moe --workload toy --eager"


@pytest.fixture
def bench(monkeypatch, plain_cpu):
    monkeypatch.setitem(LORA_WORKLOADS, "toy", Workload(64, 256, 128, 4, 2))
    monkeypatch.setattr(timing, "TURN_MS", 0.1)
    fork_children(monkeypatch)
    # Or each child would pay for what torch imports at an operator's first call.
    make_case(2, 32, 32, 2, device="cpu").run()
    return lambda command: CliRunner().invoke(app, command)


def misbehave(how, gate_up, down):
    def layer(x, *rest):
        if how == "crashes":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(60 * (how == "hangs"))
        assert how != "raises" or len(x) > 1, "too few tokens"
        return fused_moe(x, *rest) * (1.2 if how == "errs" else 1)

    return layer


def with_peers(monkeypatch, *names):
    for name in names:
        modules = ("no_such_module",) * (name == "missing")
        monkeypatch.setitem(PEERS, name, Peer(partial(misbehave, name), ("mxfp4",), modules))
    return "".join(f" --peer {name}" for name in names)


def statuses(result):
    runs = (row["implementations"] for row in json.loads(result.stdout)["workloads"].values())
    return [{name: record["status"] for name, record in run.items()} for run in runs]


@needs_fork
@pytest.mark.parametrize("stages", ["", " --only time"])
def test_a_peer_that_fails_in_any_way_costs_only_its_own_cells(bench, monkeypatch, tmp_path, stages):
    peers = with_peers(monkeypatch, "good", "crashes", "missing", "raises", "errs")
    result = bench(f"{TOY} --format mxfp4 --tokens 1,3 --json --output {tmp_path}/b.json{peers}{stages}")
    assert result.exit_code == 0, result.output
    first = dict.fromkeys(("sparsemesh", "our Triton", "good"), "ok") | {"missing": "absent", "errs": "wrong"}
    first |= {"crashes": "failed", "raises": "failed"}
    assert statuses(result) == [first, first | {"raises": "ok"}, {"sparsemesh": "ok", "our bfloat16": "ok"}]
    assert "crashes failed on toy, mxfp4, T=3: crashed" in result.stderr
    saved = json.loads((tmp_path / "b.json").read_text())
    one, _, training = saved["workloads"].values()
    assert [name for name, each in one["implementations"].items() if "forward" in each] == list(first)[:3]
    assert one["weight_bytes"] == 2 * 3 * 256 * 128 * 17 // 32
    assert list(training["implementations"]["sparsemesh"]["error_ratios"]) == ["out", "x", "weights"]
    assert len(quantized_tables(saved)) == 4


@needs_fork
def test_bfloat16_has_a_row_for_forward_alone(bench):
    result = bench(f"{TOY} --format bfloat16 --tokens 1 --peer none --only time --json")
    assert (result.exit_code, statuses(result)) == (0, [{"sparsemesh": "ok"}]), result.output
    saved = json.loads(result.stdout)
    assert saved["workloads"]["toy, bfloat16, T=1"]["weight_bytes"] == 2 * 3 * 256 * 128 * 2
    assert quantized_tables(saved)[0].title.startswith("Forward in bfloat16")


@needs_fork
def test_compiling_alone_names_a_peer_that_hangs_and_times_nothing(bench, monkeypatch):
    peers = with_peers(monkeypatch, "hangs", "missing")
    result = bench(f"{TOY} --format mxfp4 --part forward --tokens 1 --only compile --timeout 2{peers}")
    assert (result.exit_code, result.stdout.startswith("Compiled for 1 rows")) == (0, True), result.output
    assert "hangs failed on toy, mxfp4: hung" in result.stderr
    assert "missing is not installed" in result.stderr


@needs_fork
@pytest.mark.parametrize("name", rows.OWN)
def test_a_wrong_answer_of_ours_is_not_timed_and_fails_the_command(bench, monkeypatch, name):
    in_fp8 = name == rows.UNROUNDED

    def careless(x, indices, weights, gate_up, down, config=None, fp8=False):
        packed = rows.UNROUNDED if in_fp8 and not fp8 else rows.OURS
        who = rows.TRITON if config else packed if hasattr(down, "format") else rows.PLAIN
        assert config is None or config.forward.hopper is None
        return fused_moe(x, indices, weights, gate_up, down, fp8=fp8) * (1.02 if who == name else 1)

    monkeypatch.setattr(rows, "fused_moe", careless)
    result = bench(f"{TOY} --format mxfp4 --tokens 2 --peer none --only time --json{' --fp8' * in_fp8}")
    assert (result.exit_code, "wrong on toy" in result.stderr) == (1, True)
    assert {each for run in statuses(result) for each, status in run.items() if status != "ok"} == {name}


def test_by_default_each_peer_runs_at_its_least_sizes_and_in_whole_tiles():
    planned = {str(row): row for row in rows.plan_rows(list(rows.TOKENS), LORA_SET, list(rows.Part), list(PEERS))}
    assert len(planned) == 2 * (4 + 4 + 3 + 4 + 4)

    def sizes(name):
        return {each.name: (each.layer.model_width, each.layer.expert_width) for each in planned[name].entrants}

    assert set(sizes("qwen3-30b, fp8, T=256").values()) == {(2048, 768)}
    assert sizes("qwen3-30b, bfloat16, T=1") == dict.fromkeys(("sparsemesh", "vllm"), (2048, 768))
    assert sizes("gpt-oss-20b, fp8, T=1")["vllm-a8"] == (2944, 2944)
    own, whole = ("sparsemesh", "our Triton", "humming", "humming-grouped", "openai"), (3072, 2944)
    padded = {f"{name}, padded": whole for name in own[2:]} | {"marlin": whole}
    assert sizes("gpt-oss-20b, mxfp4, T=4096") == dict.fromkeys(own, (2880, 2880)) | padded
    assert list(sizes("qwen3-30b, nf4, T=8192, training")) == ["sparsemesh", "our bfloat16"]


def test_the_peers_for_fp8_activations_join_only_where_we_round_too():
    def peers(format, fp8):
        (row,) = rows.plan_rows([format], ["gpt-oss-20b"], [rows.Part.forward], list(PEERS), [4096], fp8)
        return {each.name: each.layer.model_width for each in row.entrants if each.name not in rows.OWN}

    def joined(format):
        return dict(peers(format, True).items() - peers(format, False).items())

    def with_padded(widths):
        return widths | {name + rows.PADDED: 3072 for name in widths}

    assert joined("fp8") == with_padded({"deepgemm": 2944, "humming-a8-tma": 2944})
    by_row = {"humming-a8": 2880, "humming-a8-grouped": 2880}
    assert joined("mxfp4") == with_padded(by_row | {"humming-a8-128": 2944, "humming-a8-tma": 2944})


@pytest.mark.parametrize(("parts", "expected"), [(["training"], [16, 8192]), (["forward", "training"], [4096])])
def test_tokens_are_trainings_where_that_is_the_only_part(parts, expected):
    planned = rows.plan_rows(["fp8"], ["deepseek-v3-ep8"], list(map(rows.Part, parts)), [], [16, 8192], fp8=True)
    assert [row.tokens for row in planned if row.is_training] == expected


def test_with_fp8_activations_the_tables_sum_up_each_token_count_and_show_the_gain_in_training():
    def row(tokens, phase, **times):
        shape = {"workload": "toy", "format": "fp8" + rows.WITH_FP8, "tokens": tokens, "backward": phase != "forward"}
        records = {name: {phase: {"ms": ms, "spread": 0}} for name, ms in ({"sparsemesh": 1} | times).items()}
        return {"shape": shape, "floor_ms": 0.5, "implementations": records}

    found = [row(tokens, "forward", deepgemm=ms) for tokens, ms in ((1, 0.5), (9, 2), (1, 2), (9, 8))]
    found.append(row(9, "forward_backward", **{rows.PLAIN: 1.5}))
    _, race, training = quantized_tables({"workloads": dict(enumerate(found))})
    assert dict(each[:2] for each in race.rows[5:]) == {
        "geometric mean": "2.00", "geometric mean at T=1": "1.00", "geometric mean at T=9": "4.00",
        "least": "0.50", "least at T=1": "0.50", "least at T=9": "2.00",
    }  # fmt: skip
    assert [each[-1] for each in training.rows] == ["bfloat16 / quantized", "1.50"]


def test_the_tables_take_each_rows_best_peer_and_show_what_is_lost_or_missing():
    def row(tokens, **times):
        times = {"sparsemesh": 2, "our Triton": 1, **times}
        records = {
            name: {"forward": {"ms": ms, "spread": 0}} if ms else {"status": "failed"} for name, ms in times.items()
        }
        shape = {"workload": "toy", "format": "mxfp4", "tokens": tokens, "backward": False}
        return {"shape": shape, "floor_ms": 0.5, "implementations": records}

    found = [row(1, marlin=16, openai=32), row(2, marlin=1, openai=2), row(3, marlin=None, openai=None)]
    times, race, triton = quantized_tables({"workloads": dict(enumerate(found))})
    assert times.rows[3][3:] == ["failed", "failed"]
    assert race.rows[2] == ["toy, T=2", "0.50", "lose", "marlin", "2 of 2", "2000.0 (0%)", "500.0", "4.00"]
    assert [each[:2] for each in race.rows[3:]] == [
        ["toy, T=3", ""], ["geometric mean of 2 in 3 rows", "2.00"], ["least of 2 in 3 rows", "0.50"],
    ]  # fmt: skip
    assert [each[1] for each in triton.rows[1:]] == ["32.00", "2.00", "", "8.00", "2.00"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--format int3", "--format must be one of fp8"),
        ("--format fp8 --peer liger", "--peer must be one of marlin"),
        ("--format fp8 --lora 8", "not for --format"),
        ("--format fp8 --part triton", "--part triton is for mxfp4"),
        ("--format fp8 --tokens 0", "--tokens must be"),
        ("--format fp8 --tokens 2000000000", "--tokens times K"),
        ("--format fp8 --only compile --json", "measures nothing"),
        ("--tokens 16", "need a --format"),
    ],
)
def test_a_mistake_is_named(bench, options, message):
    result = bench(f"{TOY} {options}")
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
