"""Our experts under transformers' own tensor and expert parallelism, against one device."""

from unittest import mock

import pytest
import torch.distributed as dist
from adapted import TOKENS, assert_match, base
from forked import needs_fork, torchrun
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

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
