"""`sparsemesh tune --sparse`, and what `info` knows of these ops."""

import json

import pytest
import torch
from typer.testing import CliRunner

from sparsemesh import index_scores, pool_keys, sparse_attention
from sparsemesh.cli import app
from sparsemesh.core.devices import gpu_of
from sparsemesh.sparse import operators
from sparsemesh.sparse.configs import ScoreShape
from sparsemesh.sparse.grouped.menu import GROUPED_OPS
from sparsemesh.sparse.grouped.operators import shape_of
from sparsemesh.sparse.grouped.problem import Grouped
from sparsemesh.sparse.menu import OPS
from sparsemesh.tools.sparse.commands import tuning_jobs
from sparsemesh.tools.sparse.tune import MODELS, Model, sparse_jobs
from sparsemesh.tools.tune.sweep import Sweep

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def run(line):
    return CliRunner().invoke(app, line.split())


def test_the_rows_are_for_the_shapes_that_the_operators_look_up(tuning_dir, monkeypatch):
    result = run("tune --sparse 3,32,16,12,2,16,2 --tokens 3 --scores 20 --json")
    assert result.exit_code == 0, result.stderr
    report = json.loads(result.stdout)
    assert ([row["op"] for row in report["rows"]], report["skipped"]) == ([op.name for op in OPS], [])

    asked = {}
    monkeypatch.setattr(operators, "run_op", lambda op, shape, *_, **__: asked.update({op: shape}))
    q, kv, keys = (torch.zeros(sizes).half() for sizes in ((1, 3, 3, 32), (1, 50, 32), (1, 20, 16)))
    pool_keys(keys[:, :3], keys[:, :3], keys[0, :2])
    index_scores(q[:, :, :2, :16], keys, q[:, :, :2, 0], first_pos=0, pool=2)
    sparse_attention(q.requires_grad_(), kv, torch.zeros(1, 3, 12).int(), value_dim=16, scale=1).sum().backward()
    for op, row in zip(OPS, report["rows"], strict=True):
        choice = op.choose(asked[op], gpu_of(DEVICE))
        assert (choice.name, choice.row["shape"]) == (row["config"], asked[op]._asdict())
        assert choice.source.startswith(str(tuning_dir))


def test_fp8_index_checks_and_times_the_scoring_in_fp8():
    scoring, attending = tuning_jobs(Sweep((3,), (False,), True), ["3,32,16,12,2,16,1"], scores="20", fp8_index=True)
    assert (scoring.shapes, attending.shapes[0].element_size) == ([ScoreShape(1, 4, 32, 2, 16, 1)], 2)
    (launch, *_), (checked,) = scoring.launches(scoring.shapes[0], DEVICE)["random"], scoring.probe.problems
    assert launch.args[0].call.q.dtype == checked.dtype == torch.float8_e4m3fn


def test_counts_are_bucketed_and_cut_and_models_share_their_jobs():
    jobs = sparse_jobs([*MODELS.values()], [200_000, 262_144], Sweep((3, 4, 10**6), (False,), False))
    assert [(job.probe.op.name, job.tokens) for job in jobs] == [
        *[("index_scores", (4, 512)), ("sparse_forward", (4, 4096))] * 2,
        ("pool_keys", (16, 2**20)),
        ("sparse_forward", (4, 4096)),
    ]
    (job,) = sparse_jobs([Model(8, 64, 64, 32, 8, 64, 4)], [64], Sweep((1,), (True,), False))
    assert job.probe.op.name == "sparse_backward"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--sparse deepseek", "deepseek-v3.2"),
        ("--sparse 64,576,512,0,32,128,4", "positive integers HEADS"),
        ("--sparse 64,512,576,2048,32,128,4", "VALUE_DIM must be from 1 to 512"),
        ("--sparse 64,256,512,2048,32,128,4", " DIM must be from 512 to 640"),
        ("--sparse 64,576,512,2048,32,128,17", "POOL must be from 1 to 16"),
        ("--sparse glm-5 --scores 999999999", "--scores is at most"),
        ("--grouped 2,1,16,1,2,2 --tokens 1 --fp8-index", "--fp8-index needs a --sparse\n"),
        ("--grouped 2,1,16,1,2,2 --tokens 1 --scores 64", "--scores needs a --select or a --sparse\n"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    result = run(f"tune {arguments}")
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_info_shows_a_forced_config_and_refuses_a_malformed_one(op, monkeypatch):
    name = next(iter(op.configs))
    monkeypatch.setenv(op.variable, name)
    assert json.loads(run("info --json").stdout)["tuning"]["variables"][op.variable] == name
    monkeypatch.setenv(op.variable, "nothing")
    result = run("info")
    assert (result.exit_code, op.variable in result.stderr) == (2, True)


def test_the_grouped_op_is_tuned_for_the_shape_that_it_looks_up(tuning_dir):
    result = run("tune --grouped 2,1,16,1,2,2 --tokens 2 --json")
    assert result.exit_code == 0, result.stderr
    q, kv = torch.zeros(1, 2, 2, 16).half(), torch.zeros(1, 9, 1, 16).half()
    shape = shape_of(Grouped(q, kv, kv, torch.zeros(1, 2, 1, 2), None, 2, 1.0))
    for op, row in zip(GROUPED_OPS, json.loads(result.stdout)["rows"], strict=True):
        choice = op.choose(shape, gpu_of(DEVICE))
        assert (choice.name, choice.row["shape"]) == (row["config"], shape._asdict())
    refused = run("tune --grouped 3,2,16,1,2,2")
    assert (refused.exit_code, "--grouped must be" in refused.stderr) == (2, True)
