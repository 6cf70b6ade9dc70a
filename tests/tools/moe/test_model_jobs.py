"""`bench model`, on one tiny layer."""

import json

import pytest
import torch
from transformers.integrations.moe import ExpertsInterface
from typer.testing import CliRunner

from sparsemesh.cli import app
from sparsemesh.hf.experts.forward import experts_forward
from sparsemesh.tools.bench import timing
from sparsemesh.tools.moe.model import generate, host, subject, trainer
from sparsemesh.tools.moe.model.report import TABLES

pytestmark = pytest.mark.filterwarnings("ignore")
OURS = "sparsemesh"


@pytest.fixture
def bench(monkeypatch, plain_cpu, tmp_path):
    pytest.importorskip("trl", reason="needs the dev extra")
    sizes = {
        timing: {"TURN_MS": 0.01, "LEAST_TURNS": 2}, trainer: {"LENGTHS": 2, "_COMPILING_STEPS": 1},
        host: {"TOKENS": (1, 16)}, generate: {"BATCHES": (2,)},
    }  # fmt: skip
    for module, values in sizes.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)

    def bench(options):
        command = f"bench model --model qwen3-tiny --layers 1 --seq-len 16 --output {tmp_path}/saved.json {options}"
        result = CliRunner().invoke(app, command, catch_exceptions=False)
        saved = json.loads((tmp_path / "saved.json").read_text())
        assert all(table.title in result.stdout for table in TABLES[saved["benchmark"]](saved))
        return result, {name: row["implementations"] for name, row in saved["workloads"].items()}

    return bench


def is_timed(record):
    return "time" in record or "forward_backward" in record


def compiled_in_name(model, is_ours):
    """Whole layers would take minutes. Stock's stand-in compiles again for each length, and ours does not."""
    torch.compiler.reset()
    negate = torch.compile(lambda x: -x, backend="eager", dynamic=is_ours)
    model.get_input_embeddings().register_forward_hook(lambda module, given, out: -negate(out))
    return model


def test_every_job_runs_on_one_model(bench, monkeypatch):
    monkeypatch.setattr(subject, "compiled", compiled_in_name)
    built, load = [], subject.load_model
    monkeypatch.setattr(subject, "load_model", lambda *given, **more: built.append(1) or load(*given, **more))
    monkeypatch.setattr(host, "_free_bytes", lambda device: 2**17)
    result, rows = bench("--job all")
    assert (result.exit_code, built) == (0, [1]), result.output
    assert list(rows) == ["host, T=1", "host, T=16", "generate, batch 2", "trainer", "step"]
    assert rows["host, T=16"].pop("batched_mm") == {"status": "too large"}
    assert all(is_timed(record) for row in rows.values() for record in row.values()), result.stderr
    trained = rows["trainer"]
    is_padded = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] in (9, 10)  # By TRL, to one length.
    stocks = (1, 0) if is_padded else (2, 1)
    assert [(each["graphs"], each["recompiles"]) for each in trained.values()] == [(0, 0), (0, 0), (1, 0), stocks]
    assert list(rows["step"]) == list(trained) == ["stock", OURS, f"{OURS}, compiled", "stock, compiled"]


def test_no_job_times_a_wrong_result(bench, monkeypatch):
    monkeypatch.setitem(
        ExpertsInterface._global_mapping, OURS, lambda *given, **more: 200 * experts_forward(*given, **more)
    )
    result, rows = bench("--job all --compiled none")
    assert result.exit_code == 1
    assert {(row[OURS]["status"], is_timed(row[OURS])) for row in rows.values()} == {("wrong", False)}


def test_a_variant_that_raises_or_is_not_compiled_costs_only_its_own_cells(bench, monkeypatch):
    def compiled(model, is_ours):
        if is_ours:
            raise torch.OutOfMemoryError
        return model

    monkeypatch.setattr(subject, "compiled", compiled)
    result, rows = bench("--lora 4 --compiled both")
    assert [is_timed(each) for each in rows["qwen3-tiny"].values()] == [True, True, False, False]
    assert (result.exit_code, "out of memory" in result.stderr, "no layer was" in result.stderr) == (1, True, True)
