"""`sparsemesh trial` across a mesh, on gloo."""

import json
import math
import subprocess
import sys
from functools import partial

import peft  # noqa: F401
import pytest
import torch
import transformers.models.qwen3_moe.modeling_qwen3_moe  # noqa: F401  Once, for all the forks.
from forked import fork_children, needs_fork, torchrun
from sparse_models import build
from typer.testing import CliRunner

from sparsemesh import ExpertParallel, hf
from sparsemesh.cli import app
from sparsemesh.trial.train import Run
from sparsemesh.trial.verdict import judge_mesh

pytestmark = pytest.mark.usefixtures("plain_cpu")


def trial(*arguments):
    result = CliRunner().invoke(app, ["trial", *map(str, arguments)])
    return result.exit_code, result.stdout, result.stderr


@needs_fork
def test_under_torchrun_experts_context_and_fsdp2_follow_one_device_for_20_steps(monkeypatch):
    fork_children(monkeypatch)
    ranks = torchrun(4, trial, "--ep", 2, "--cp", 2, "--seq-len", 32, "--json")
    assert [ranks[rank] for rank in (1, 2, 3)] == [(0, "", "")] * 3
    result = json.loads(ranks[0][1])
    assert (ranks[0][0], result["backend"], result["split"]) == (0, "gloo", {"dp": 1, "cp": 2, "ep": 2})
    alone, together = (run["losses"] for run in result["runs"].values())
    assert len(together) == 20
    assert together == pytest.approx(alone, abs=1e-4)
    assert together[-1] < together[0] - 1
    assert result["verdict"]["gradient_gap"] < 1e-5


@pytest.mark.gpu
def test_the_same_on_nccl():
    start = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "4"]
    command = [*start, "-m", "sparsemesh", "trial", "--ep", "2", "--cp", "2", "--json"]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert (result["backend"], result["verdict"]["follows"]) == ("nccl", True)


def _sum_the_experts_gradients(monkeypatch):
    call = ExpertParallel.__call__
    monkeypatch.setattr(
        ExpertParallel, "__call__", lambda *args, **options: call(*args, **options | {"average": False})
    )


def _shift_within_the_shard(monkeypatch):
    def shard_batch(shard, batch, mesh):
        own = shard(batch, mesh)
        return own | {"shift_labels": torch.nn.functional.pad(own["input_ids"][:, 1:], (0, 1), value=-100)}

    monkeypatch.setattr(hf, "shard_batch", partial(shard_batch, hf.shard_batch))


def _leave_the_router_loss_unpooled(monkeypatch):
    monkeypatch.setattr("sparsemesh.hf.parallel.spreading.pool_around", lambda *_: None)


@needs_fork
@pytest.mark.parametrize(
    ("plant", "arguments", "furthest"),
    [
        (None, ["--ep", 2, "--ranks", 4, "--dtype", "bfloat16", "--seq-len", 16], ""),
        (None, ["--ep", 2, "--lora", 2, "--quantize", "int4", "--checkpointing", "--seq-len", 16], ""),
        (_sum_the_experts_gradients, ["--ep", 2, "--dtype", "bfloat16", "--seq-len", 16], "experts"),
        (_shift_within_the_shard, ["--cp", 2], ""),
        (_leave_the_router_loss_unpooled, ["--ranks", 2, "--batch-size", 2, "--seq-len", 16], "gate"),
    ],
)
def test_it_starts_its_own_ranks_and_fails_on_a_planted_fault(monkeypatch, plant, arguments, furthest):
    fork_children(monkeypatch)
    if plant:
        plant(monkeypatch)
    status, out, error = trial(*arguments, "--steps", 1)
    assert (status, "does not follow" in error) == (bool(plant), bool(plant)), out + error
    assert f"Gradients:  {'DIFFERENT' if plant else 'the same'}" in out
    assert furthest in out.partition("the furthest is")[2].splitlines()[0]


@needs_fork
def test_a_sparse_attention_model_runs_patched_against_stock(monkeypatch, tmp_path):
    fork_children(monkeypatch)
    build("deepseek_v32", vocab_size=256).save_pretrained(tmp_path)
    status, out, error = trial("--model", tmp_path, "--cp", 2, "--seq-len", 48, "--steps", 1, "--json")
    assert status == 0, out + error
    assert ["with sparse attention" in run["code_path"] for run in json.loads(out)["runs"].values()] == [False, True]


@needs_fork
def test_a_rank_that_runs_out_of_memory_is_given_the_cure(monkeypatch):
    fork_children(monkeypatch)
    status, _, error = trial("--ranks", 1, "--batch-size", 2**50)
    assert (status, "ran out of memory; lower --batch-size" in error) == (1, True), error


@pytest.mark.parametrize("last", [3.01, math.nan])
def test_a_loss_that_strays_fails_although_the_first_gradients_agree(last):
    verdict = judge_mesh(Run(losses=[5, 4, 3]), Run(losses=[5, 4, last]), {"weight": 0}, "float32")
    assert (verdict.same_gradients, verdict.follows) == (True, False)


def test_a_split_that_does_not_divide_is_refused_before_any_rank_starts():
    mistakes = {
        "does not divide the 6 ranks": ["--ep", 2, "--cp", 2, "--ranks", 6],
        "does not divide the model's 8 experts": ["--ep", 3],
        "leaves 3 ranks to shard experts of shape [4, 128, 128]": ["--ep", 2, "--ranks", 6],
        "give a multiple of 2": ["--ep", 2, "--batch-size", 3],
        "needs a token for each rank": ["--cp", 4, "--seq-len", 3],
        "--dtype must be": ["--cp", 2, "--dtype", "int8"],
        "simulate plan": ["--ep", 2, "--model", "qwen3-30b-shape", "--dtype", "float32"],
    }
    for message, arguments in mistakes.items():
        status, _, error = trial(*arguments)
        assert (status, message in error) == (2, True), error
