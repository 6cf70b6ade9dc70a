"""`sparsemesh trial`, from the command line down."""

import json
import math
import os
import signal
from dataclasses import replace

import pytest
import shipped
import torch
from forked import fork_children, needs_fork
from transformers import AutoConfig, AutoModelForCausalLM
from typer.testing import CliRunner

from sparsemesh.cli import app
from sparsemesh.trial import plan as planning
from sparsemesh.trial import train
from sparsemesh.trial.models import config_of
from sparsemesh.trial.plan import make_plan
from sparsemesh.trial.recipe import Recipe
from sparsemesh.trial.train import Run
from sparsemesh.trial.verdict import judge

pytestmark = pytest.mark.usefixtures("plain_cpu")
SIZES = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
RUN = Run("a path", [5.0, 4.0, 3.0], [1.0] * 3, tokens_per_second=100, peak_bytes=1000)


def trial(*arguments):
    return CliRunner().invoke(app, ["trial", *map(str, arguments)])


def save_model(folder, model_type, vocab_size=256):
    config = AutoConfig.for_model(model_type, vocab_size=vocab_size, num_key_value_heads=2, **SIZES)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def test_the_tiny_model_learns_and_both_runs_agree(tmp_path, monkeypatch):
    def fork_the_second(*arguments, first=train.train):
        run = first(*arguments)
        if not torch.cuda.is_available():
            fork_children(monkeypatch)
        return run

    monkeypatch.setattr(train, "train", fork_the_second)
    result = trial("--model", "tiny", "--steps", 8, "--json", "--plot-file", tmp_path / "curves.png")
    assert result.exit_code == 0, result.output
    stock, ours = json.loads(result.stdout)["runs"].values()
    assert ours["losses"] == pytest.approx(stock["losses"], abs=0.03)
    assert len(ours["losses"]) == 8
    assert ours["losses"][-1] < ours["losses"][0] - 1
    assert stock["code_path"] in ("transformers grouped_mm", "transformers auto")  # Its default, by release.
    assert ("Triton kernels" if torch.cuda.is_available() else "plain PyTorch") in ours["code_path"]
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def forked_runs(monkeypatch):
    """A fresh process takes seconds to import transformers, and the test above has started one."""
    if not torch.cuda.is_available():
        fork_children(monkeypatch)


@pytest.mark.usefixtures("forked_runs")
def test_a_saved_model_on_a_very_short_utf16_file(tmp_path):
    folder = save_model(tmp_path / "[red] $model$", "mixtral")
    (tmp_path / "short.txt").write_text("Hi\r\n", encoding="utf-16", newline="")
    result = trial("--model", folder, "--text", tmp_path / "short.txt", "--steps", 2)
    assert result.exit_code == 0, result.output
    for expected in ("[red] $model$", "2 steps of 1 x 2", "Loss:    the same", "tokens/s", "x in generate"):
        assert expected in result.stdout


@pytest.mark.usefixtures("forked_runs")
def test_qlora_on_records_says_what_stock_is_and_follows_it(tmp_path):
    import peft  # noqa: F401  Once, for both forks.

    (file := tmp_path / "data.jsonl").write_text('{"text": "one two three"}\n{"text": "four five six"}\n')
    recipe = "--lora", 4, "--quantize", "int4", "--checkpointing"
    result = trial("--model", "tiny", "--text", file, "--steps", 3, "--batch-size", 1, *recipe)
    assert result.exit_code == 0, result.output
    for expected in ("30 bytes of 2 records", "rank 4", "packed in int4", "same values, dequantized", "in generate"):
        assert expected in result.stdout


def test_stock_is_left_out_if_only_packed_experts_fit(monkeypatch):
    monkeypatch.setattr(planning, "_memory_of", lambda device: 2 * 2**20)
    plan, tokens = make_plan("tiny", None, torch.device("cpu"), recipe=Recipe(lora=1, format="mxfp4"))
    assert "left out: dequantized" in train.train(plan, tokens, False, lambda run: None).failure
    with pytest.raises(ValueError, match="give a smaller model or --quantize FORMAT"):
        make_plan("tiny", None, torch.device("cpu"), recipe=Recipe(lora=1))


@needs_fork
def test_training_counts_although_generate_fails(monkeypatch):
    fork_children(monkeypatch)
    monkeypatch.setattr(train, "generation_speed", lambda *_: 1 / 0)
    result = trial("--model", "tiny", "--steps", 1, "--seq-len", 4)
    assert (result.exit_code, "generate failed in the stock run" in result.stderr) == (0, True), result.output


def test_mistakes_get_a_message_and_no_traceback(tmp_path):
    (tmp_path / "one.txt").write_text("a")
    (save_model(tmp_path / "bare", "mixtral") / "model.safetensors").unlink()
    os.truncate(save_model(tmp_path / "cut", "mixtral") / "model.safetensors", 5000)
    config_of("tiny", quantization_config={"quant_method": "gptq"}).save_pretrained(tmp_path / "gptq")
    mistakes = {
        "cannot read": ["--text", tmp_path / "missing.txt"],
        "shorter than two tokens": ["--model", "tiny", "--text", tmp_path / "one.txt"],
        "cannot load": ["--model", tmp_path],
        "no file named model.safetensors": ["--model", tmp_path / "bare"],
        "model.safetensors cannot be read": ["--model", tmp_path / "cut"],
        "has no experts": ["--model", save_model(tmp_path / "dense", "llama")],
        "has 50 embeddings": ["--model", save_model(tmp_path / "few", "mixtral", vocab_size=50)],
        "cannot write": ["--plot-file", tmp_path / "missing" / "curves.png"],
        "must end in .png": ["--plot-file", tmp_path / "one.txt"],
        "--steps": ["--steps", 0],
        "--quantize must be one of": ["--quantize", "int3"],
        "is in mxfp4 already": ["--model", shipped.checkpoint("gpt-oss"), "--quantize", "int4"],
        "its gptq experts cannot run packed": ["--model", tmp_path / "gptq"],
    }
    for message, arguments in mistakes.items():
        result = trial(*arguments)
        assert (result.exit_code, message in result.stderr) == (2, True), result.output


@pytest.mark.usefixtures("forked_runs")
def test_a_run_that_fails_says_why(tmp_path):
    folder = save_model(tmp_path, "mixtral")
    plan, tokens = make_plan(str(folder), None, torch.device("cpu"))
    (folder / "model.safetensors").unlink()
    assert "--model: cannot load" in train.train(plan, tokens, False, lambda run: None).failure


@needs_fork
@pytest.mark.parametrize(("number", "failure"), [(signal.SIGKILL, "ran out of memory"), (signal.SIGUSR1, "died")])
def test_a_run_that_is_killed_keeps_its_steps(monkeypatch, number, failure):
    def one_step(*_):
        yield 5.0, 0.1
        signal.raise_signal(number)

    fork_children(monkeypatch)
    monkeypatch.setattr(train, "steps", one_step)
    run = train.train(*make_plan("tiny", None, torch.device("cpu")), False, lambda run: None)
    assert (run.losses, failure in run.failure) == ([5.0], True)


@pytest.mark.parametrize(
    ("ours", "message"),
    [
        (replace(RUN, losses=[5.1, 4.0, 3.0]), "losses differ"),
        (replace(RUN, losses=[5.0, 4.5, 4.0]), "losses differ"),
        (replace(RUN, losses=[5.0, 4.0, math.nan]), "losses differ"),
        (Run(failure="ran out of memory"), "the sparsemesh run ran out of memory"),
    ],
)
def test_a_bad_outcome_fails_the_command(monkeypatch, ours, message):
    monkeypatch.setattr(train, "train", lambda plan, tokens, is_ours, on_step: ours if is_ours else RUN)
    result = trial("--model", "tiny")
    assert (result.exit_code, message in result.stderr) == (1, True), result.output


def test_the_verdict_is_ours_against_stock():
    verdict = judge(RUN, replace(RUN, losses=[5.001, 4.0, 3.02], tokens_per_second=150, peak_bytes=600))
    assert (verdict.same_loss, verdict.speedup, verdict.memory_saved) == (True, 1.5, 0.4)
