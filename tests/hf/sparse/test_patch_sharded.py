"""A patched model whose weights are sharded or offloaded, against stock transformers on one device."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from forked import needs_fork, torchrun
from sparse_models import (
    GROUPED_MODELS,
    MODELS,
    assert_close,
    assert_same,
    batch,
    build,
    indexers,
    needs,
    outputs,
    shared_pair,
)
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from transformers import DeepseekV32ForCausalLM
from transformers.distributed import DistributedConfig

from sparsemesh import hf
from sparsemesh.hf.sparse.releases import SPARSE

pytestmark = pytest.mark.usefixtures("plain_cpu")
IDS, MASK = batch((0, 3))
EVEN = {"num_attention_heads": 4, "num_key_value_heads": 4}
# transformers' own plans break glm5_next's linear attention, and take one rotary width for all of dots3_note's layers.
SHARDABLE = {
    "deepseek_v4": {},
    "glm5_next": EVEN | {"layer_types": [SPARSE] * 3},
    "dots3_note": EVEN | {"swa_head_dim": 16},
}


def _on_two_ranks(function, *arguments):
    dist.init_process_group("gloo")
    function(init_device_mesh("cpu", (2,), mesh_dim_names=("dp",)), *arguments)
    dist.destroy_process_group()


def _under_fsdp(mesh, cases):
    for kind, expected in cases.items():
        assert_same(outputs(hf.fully_shard(hf.patch(build(kind)), mesh), IDS, MASK), expected)
    assert_same(outputs(hf.patch(hf.fully_shard(build("glm5_next"), mesh)), IDS, MASK), cases["glm5_next"])
    model = hf.patch(build("glm5_next"))
    for name, module in reversed(list(model.named_modules())):
        if name.endswith(("kv_b_proj", "indexer", "self_attn")) or module is model:
            fsdp.fully_shard(module, mesh=mesh)
    assert_same(outputs(model, IDS, MASK), cases["glm5_next"])


@needs_fork
@pytest.mark.newest_only
def test_fsdp2_before_or_after_patching_and_on_any_module():
    torchrun(
        2,
        _on_two_ranks,
        _under_fsdp,
        {kind: outputs(shared_pair(kind)[0], IDS, MASK) for kind in MODELS + GROUPED_MODELS},
    )


def _under_transformers(mesh, cases):
    for head, folder, sizes, expected, tokens in cases:
        model = hf.patch(head.from_pretrained(folder, distributed_config=DistributedConfig(**sizes)))
        assert_same(outputs(model, IDS, MASK), expected)
        assert torch.equal(model.generate(IDS, attention_mask=MASK, max_new_tokens=3), tokens)


@needs_fork
def test_transformers_own_tensor_parallelism_and_fsdp(tmp_path):
    cases = []
    for kind in MODELS:
        (model := build(kind, **SHARDABLE.get(kind, EVEN))).save_pretrained(folder := tmp_path / kind)
        expected = outputs(model, IDS, MASK), model.generate(IDS, attention_mask=MASK, max_new_tokens=3)
        ways = [{"tp_size": 2}, {"fsdp_size": 2}] if kind == "deepseek_v32" else [{"tp_size": 2}]
        cases += [(type(model), folder, sizes, *expected) for sizes in ways]
    torchrun(2, _on_two_ranks, _under_transformers, cases)


def _with_lora(mesh, folder):
    found = []
    for change in (hf.patch, lambda same: same):
        model = change(DeepseekV32ForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(tp_size=2)))
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, target_modules=["kv_b_proj", "q_a_proj"], init_lora_weights=False)
        found.append(outputs(peft.get_peft_model(model, config), IDS, MASK))
    assert_same(*found)


@needs_fork
@pytest.mark.newest_only
def test_lora_on_a_tensor_parallel_kv_b_proj(tmp_path):
    build("deepseek_v32", **EVEN).save_pretrained(tmp_path)
    torchrun(2, _on_two_ranks, _with_lora, tmp_path)


@pytest.mark.parametrize("kind", ["deepseek_v32", "glm5_next", needs("deepseek_v4")])
def test_layers_that_device_map_offloads(kind, tmp_path):
    (stock := build(kind)).save_pretrained(tmp_path)
    stack = next(name for name, module in stock.named_modules() if module is stock.get_decoder().layers)
    places = {name.rpartition(".")[0]: "cpu" for name in stock.state_dict() if not name.startswith(stack)}
    places |= {f"{stack}.{layer}": "disk" for layer in range(len(stock.get_decoder().layers))}
    ours = hf.patch(type(stock).from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "offloaded"))
    assert all(each.is_meta for each in ours.get_decoder().layers.parameters())
    settings = {"attention_mask": MASK, "max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    assert_close(*(torch.stack(model.generate(IDS, **settings).logits) for model in (ours, stock)))


def _start(mesh, kind, has_lora):
    model = hf.patch(build(kind))
    if has_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
    hf.fully_shard(model, mesh)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-2)


def _step(model, optimizer):
    own = IDS[dist.get_rank(), None, 3:]
    model(input_ids=own, labels=own, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def _resume(mesh, folder):
    for has_lora in (False, True):
        first, second = _start(mesh, "deepseek_v32", has_lora), _start(mesh, "deepseek_v32", has_lora)
        frozen = copy.deepcopy([each.to_local() for each in indexers(first[0])[0].parameters()])
        _step(*first)
        dcp.save(dict(enumerate(get_state_dict(*first))), checkpoint_id=folder / str(has_lora))
        dcp.load(state := dict(enumerate(get_state_dict(*second))), checkpoint_id=folder / str(has_lora))
        set_state_dict(*second, model_state_dict=state[0], optim_state_dict=state[1])
        _step(*first)
        _step(*second)
        for kept, resumed in zip(first[0].parameters(), second[0].parameters(), strict=True):
            assert torch.equal(kept.to_local(), resumed.to_local())
        for before, after in zip(frozen, indexers(second[0])[0].parameters(), strict=True):
            assert torch.equal(before, after.to_local())


@needs_fork
@pytest.mark.newest_only
def test_a_run_resumes_from_a_distributed_checkpoint_and_its_indexer_does_not_decay(tmp_path):
    torchrun(2, _on_two_ranks, _resume, tmp_path)
