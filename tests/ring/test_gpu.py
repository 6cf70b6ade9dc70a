"""The real cuDNN and flash ops, our kernel in bfloat16, and four NCCL ranks, which may share one GPU."""

import copy
import json

import pytest
import ring_ranks
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from typer.testing import CliRunner

from sparsemesh.cli import app
from sparsemesh.core.devices import TYPICAL_GPUS
from sparsemesh.core.launch import plan_job, run_ranks
from sparsemesh.ring.backends import fused
from sparsemesh.tools.ring.cases import Case, finding
from sparsemesh.tools.ring.check import cases
from sparsemesh.tools.ring.rehearsal import Rehearsal

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda")
CASES = {name: case for name, case in cases(2, GPU).items() if case.split == "sequence"}
CASES["heads of 256"] = Case(1024, dim=256, value_dim=256)


@pytest.mark.parametrize("name", CASES)
def test_a_case_on_two_ranks_played_by_one_process(name, monkeypatch):
    taken, for_cudnn = [], fused._for_cudnn
    monkeypatch.setattr(fused, "_for_cudnn", lambda block: taken.append(inputs := for_cudnn(block)) or inputs)
    inputs = CASES[name].inputs(GPU)
    assert finding(CASES[name], inputs, Rehearsal(CASES[name], inputs, 2).results()) is None
    if name in ("causal", "packed, a long document"):
        assert any(taken), "cuDNN took no block"


def test_heads_of_200_as_a_consumer_gpu_takes_them(monkeypatch):
    monkeypatch.setattr(fused, "gpu_of", lambda device: TYPICAL_GPUS["portable"]._replace(arch=89))
    inputs = (case := Case(1024, cu_seqlens=(0, 5, 99, 1024), dim=200, value_dim=200)).inputs(GPU)
    assert finding(case, inputs, Rehearsal(case, inputs, 2).results()) is None


def test_a_pass_does_not_wait_for_the_device():
    case = CASES["packed"]
    ring = Rehearsal(case, case.inputs(GPU), 2)
    ring.results()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = ring.forward_backward(0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(each.isfinite().all() for each in results)


def test_a_packed_model_under_autocast_has_stocks_loss():
    from transformers import MistralConfig, MistralForCausalLM

    from sparsemesh.hf import parallelize, shard_batch

    sizes = {"vocab_size": 99, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
    config = MistralConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, sliding_window=64, use_cache=False)
    stock, tokens = MistralForCausalLM(config).cuda(), torch.randint(99, (1, 300), device=GPU)
    batch = {"input_ids": tokens, "labels": tokens, "position_ids": torch.arange(300, device=GPU)[None] % 170}
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cuda", (1,), mesh_dim_names=("cp",))
        model, own = parallelize(copy.deepcopy(stock), mesh), shard_batch(batch, mesh)
        assert own["sequence_plan"].positions.is_cuda
        with torch.autocast("cuda", torch.bfloat16):
            ours, theirs = model(**own), stock(**batch)
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close((ours.loss, ours.logits), (theirs.loss, theirs.logits), rtol=0, atol=0.05)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_graph_replays_right_after_other_plans_and_crossed_backwards_raise(ranks):
    with run_ranks(plan_job("nccl", ranks, 60), ring_ranks.in_a_graph) as outcome:
        assert outcome.fault is None, outcome.fault.message
        for ((out, grad),) in outcome.told:
            assert (out, grad < 0.01) == (0, True)  # Flash sums a gradient in any order.


def test_four_nccl_ranks():
    result = CliRunner().invoke(app, ["check", "ring", "--backend", "nccl", "--ranks", "4", "--json"])
    assert result.exit_code == 0, result.output
    assert len(json.loads(result.stdout)["checks"]) == len(cases(4, GPU))
