"""Our experts under transformers' own tensor and expert parallelism, against one device."""

from unittest import mock

import pytest
import torch.distributed as dist
from adapted import TOKENS, assert_match, base
from forked import needs_fork, torchrun
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from sparsemesh.hf import parallelize, shard_batch
from sparsemesh.hf.experts import forward

pytestmark = [needs_fork, pytest.mark.usefixtures("plain_cpu")]

if hasattr(DistributedConfig, "ep_size"):
    EXPERTS = [{"tp_size": 2, "ep_size": 2, "ep_implementation": "all_reduce"}, {"fsdp_size": 2, "ep_size": 2}]
else:
    EXPERTS = [{"tp_size": 2, "enable_expert_parallel": True}]


def gradients(model, tokens):
    model.train()(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
    found = {name: each.grad for name, each in model.named_parameters()}
    return {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in found.items()}


def _rank(folder, expected):
    dist.init_process_group("gloo")
    for sizes in ({"tp_size": 2}, *EXPERTS):
        options = {"experts_implementation": "sparsemesh", "distributed_config": DistributedConfig(**sizes)}
        model = AutoModelForCausalLM.from_pretrained(folder, **options)
        with mock.patch.object(forward, "fused_moe", wraps=forward.fused_moe) as fused:
            found = gradients(model, TOKENS.chunk(2)[dist.get_rank()] if "fsdp_size" in sizes else TOKENS)
        assert_match(found, expected)
        assert fused.call_count == model.config.num_hidden_layers
        if sizes in EXPERTS:
            assert len(fused.call_args.args[4]) == len(expected["model.layers.0.mlp.experts.down_proj"]) // 2
    dist.destroy_process_group()


@pytest.mark.parametrize("family", ["qwen3_moe", pytest.param("gpt_oss", marks=pytest.mark.newest_only)])
def test_the_one_line_gives_one_devices_gradients(family, tmp_path):
    (model := base(family)).save_pretrained(tmp_path)
    torchrun(2, _rank, tmp_path, gradients(model, TOKENS))


def _rank_with_our_mesh(folder, expected):
    dist.init_process_group("gloo")
    meshes = {name: init_device_mesh("cpu", (2,), mesh_dim_names=(name,)) for name in ("ep", "cp")}
    model = AutoModelForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(tp_size=2))
    for mesh in meshes.values():
        with pytest.raises(ValueError, match="tensor-parallel over 2 ranks; load it without tp_size"):
            parallelize(model, mesh)
    assert model(input_ids=TOKENS, labels=TOKENS).loss.item() == pytest.approx(expected, abs=1e-5)
    model = AutoModelForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(fsdp_size=2))
    batch = shard_batch({"input_ids": TOKENS, "labels": TOKENS}, meshes["cp"])
    dist.all_reduce(loss := parallelize(model, meshes["cp"])(**batch, use_cache=False).loss.detach())
    assert loss.item() / 2 == pytest.approx(expected, abs=1e-5)
    dist.destroy_process_group()


def test_parallelize_refuses_tensor_parallelism_and_not_fsdp(tmp_path):
    (model := base("qwen3_moe")).save_pretrained(tmp_path)
    torchrun(2, _rank_with_our_mesh, tmp_path, model(input_ids=TOKENS, labels=TOKENS).loss.item())


def _stage(folder):
    dist.init_process_group("gloo")
    model = AutoModelForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(pp_size=2))
    for name in ("ep", "cp"):
        with pytest.raises(ValueError, match="pipeline of 2 stages; load it without pp_size"):
            parallelize(model, init_device_mesh("cpu", (2,), mesh_dim_names=(name,)))
    dist.destroy_process_group()


@pytest.mark.skipif(not hasattr(DistributedConfig, "pp_size"), reason="this transformers has no pipelines")
def test_parallelize_refuses_a_pipeline(tmp_path):
    base("qwen3_moe").save_pretrained(tmp_path)
    torchrun(2, _stage, tmp_path)
