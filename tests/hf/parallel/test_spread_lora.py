"""PEFT's LoRA on spread experts, against stock PEFT on one device.

The ranks are processes on gloo, since the simulator, which times every op, takes several times as long.
"""

import copy
from datetime import timedelta

import cuda_on_cpu
import peft
import pytest
import symmetric_on_cpu
import torch
import torch.distributed as dist
from adapted import MATRICES, TOKENS, adapt, assert_match, base, fused_only, lora, results
from forked import needs_fork, torchrun
from safetensors.torch import load_file
from spread_models import assert_same_bits, empty_like, mesh_of
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from sparsemesh import hf, simulate
from sparsemesh.hf.experts.adapters import wrappers_in

pytestmark = pytest.mark.usefixtures("plain_cpu")
emulated = pytest.mark.skipif(bool(cuda_on_cpu.why_missing()), reason=str(cuda_on_cpu.why_missing()))
OPTIONS = {"target_modules": ["q_proj"], "rank_pattern": {"down_proj": 2}}


def _on_ranks(ranks, body, *arguments):
    torchrun(ranks, _rank, body, *arguments)


def _rank(body, *arguments):
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    body(*arguments)
    dist.destroy_process_group()


def _own(tensor):
    return tensor.chunk(dist.get_world_size())[dist.get_rank()]


def _whole(found):
    return {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in found.items()}


def _assert_one_devices(model, expected, tolerance=1e-4):
    assert_match(_whole(results(model, _own(TOKENS))), expected | {"logits": _own(expected["logits"])}, tolerance)


@torch.no_grad()
def _assert_logits(model, expected):
    assert_match({"logits": model(_own(TOKENS)).logits}, {"logits": _own(expected["logits"])})


def _reopened(family, folder):
    return peft.PeftModel.from_pretrained(base(family), folder, is_trainable=True, strict_adapter_check="error")


def _train_save_and_load(family, is_peft_first, sizes, folder, expected):
    mesh, model, options = mesh_of("cpu", **sizes), base(family), {}
    if folder.name == "symmetric":
        symmetric_on_cpu.share_memory(folder)
        options = {"transport": "symmetric", "max_tokens": TOKENS.numel(), "timeout": 60}
    if is_peft_first:
        model = hf.parallelize(adapt(model, **OPTIONS), mesh, **options)
    else:
        model = adapt(hf.parallelize(model, mesh, **options), **OPTIONS)
    hf.fully_shard(model, mesh).train().gradient_checkpointing_enable()
    factors = [each for each in wrappers_in(model)[0].parameters() if each.requires_grad]
    assert [each.numel() / each.to_local().numel() for each in factors] == [mesh.size()] * 4
    _assert_one_devices(model, expected)
    norm = torch.stack([each.norm() for name, each in expected.items() if name != "logits"]).norm()
    torch.testing.assert_close(hf.clip_grad_norm_(model.parameters(), 0.01), norm)

    hf.save(model, folder / "ours")
    gathered = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    if dist.get_rank() == 0:
        model.save_pretrained(folder / "as Trainer does", state_dict=gathered)
    with torch.no_grad():
        for each in factors:
            each.zero_()
    model.load_adapter(folder / "ours", "default", strict_adapter_check="error")
    assert_same_bits(peft.get_peft_model_state_dict(model), load_file(folder / "ours" / "adapter_model.safetensors"))


@needs_fork
@pytest.mark.parametrize(
    ("family", "is_peft_first", "sizes", "transport"),
    [
        ("gpt_oss", True, {"ep": 2}, "collectives"),
        pytest.param("qwen3_moe", False, {"dp": 2, "ep": 2}, "collectives", marks=pytest.mark.newest_only),
        pytest.param("qwen3_moe", False, {"ep": 2}, "symmetric", marks=[pytest.mark.newest_only, emulated]),
    ],
)
def test_it_has_one_devices_factors_gradients_and_file(family, is_peft_first, sizes, transport, tmp_path):
    expected, folder = results(adapt(base(family), **OPTIONS)), tmp_path / transport
    folder.mkdir()
    _on_ranks(2 * len(sizes), _train_save_and_load, family, is_peft_first, sizes, folder, expected)
    for saved in ("ours", "as Trainer does"):
        assert_match(results(_reopened(family, folder / saved)), expected, tolerance=1e-6)


def _load_and_merge(family, folder, expected, plain):
    mesh = mesh_of("cpu", ep=2)
    for lazily in (False, True):
        model = hf.parallelize(base(family), mesh)
        model = peft.PeftModel.from_pretrained(model, folder / "adapter", low_cpu_mem_usage=lazily)
        _assert_logits(model, expected)
    model.load_adapter(folder / "adapter", "again")
    model.set_adapter("again")
    with model.disable_adapter():
        _assert_logits(model, plain)
    model.merge_adapter(safe_merge=True)
    _assert_logits(model, expected)
    model.unmerge_adapter()
    _assert_logits(model, expected)
    hf.save(model.merge_and_unload(), folder / "merged")

    model = hf.parallelize(base(family), mesh)
    model.load_adapter(str(folder / "adapter"))
    _assert_logits(model, expected)
    model.model.layers[0] = torch.compile(model.model.layers[0], backend="eager")
    hf.save(model, folder / "through transformers")


@needs_fork
@pytest.mark.parametrize("family", ["gpt_oss", pytest.param("qwen3_moe", marks=pytest.mark.newest_only)])
def test_stocks_adapter_is_loaded_disabled_and_merged(family, tmp_path):
    (stock := adapt(base(family), **OPTIONS)).save_pretrained(tmp_path / "adapter")
    expected = results(stock)
    _on_ranks(2, _load_and_merge, family, tmp_path, expected, results(base(family)))
    merged = type(base(family)).from_pretrained(tmp_path / "merged").requires_grad_(False)
    assert_match(results(merged), {"logits": expected["logits"]})
    assert_match(results(_reopened(family, tmp_path / "through transformers")), expected, tolerance=1e-6)


def _from_the_meta_device(folder, plain):
    mesh = mesh_of("cpu", ep=2)
    for initial in (True, False):
        model = adapt(hf.parallelize(empty_like(base()), mesh), **OPTIONS, init_lora_weights=initial)
        hf.load(hf.fully_shard(model, mesh), folder / "base")
        if initial:
            _assert_logits(model, plain)
    hf.save(model, folder / "adapter")
    hf.load(model, folder / "base")
    _assert_one_devices(model, results(_reopened("qwen3_moe", folder / "adapter")))
    first, second = wrappers_in(model)[0].lora_A["default"].weight.full_tensor().chunk(2)
    assert 0 < (first - second).abs().min()


@needs_fork
def test_load_draws_the_factors_that_have_no_values_and_keeps_the_others(tmp_path):
    base().save_pretrained(tmp_path / "base")
    _on_ranks(2, _from_the_meta_device, tmp_path, results(base()))


def _under_fsdp_alone(expected):
    mesh, ours = mesh_of("cpu", dp=2), adapt(base(experts="sparsemesh"), **OPTIONS)
    torchs, leaves = copy.deepcopy(ours), copy.deepcopy(ours)
    for layer in torchs.get_base_model().model.layers:
        fully_shard(layer.mlp.experts.get_base_layer(), mesh=mesh)
        fully_shard(layer, mesh=mesh)
    policy = MixedPrecisionPolicy(torch.float64)
    for model in (hf.fully_shard(ours, mesh, mp_policy=policy), fully_shard(torchs, mesh=mesh)):
        with fused_only():
            _assert_one_devices(model, expected)
    fully_shard(wrappers_in(leaves)[0].lora_B["default"], mesh=mesh)
    with pytest.raises(ValueError, match="apply fully_shard to a module around them"):
        leaves(TOKENS)


@needs_fork
@pytest.mark.newest_only
def test_under_fsdp2_without_expert_parallelism():
    _on_ranks(2, _under_fsdp_alone, results(adapt(base(), **OPTIONS)))


def _with_context_and_the_router_loss(expected):
    mesh = mesh_of("cpu", cp=2, ep=1)
    model = hf.fully_shard(hf.parallelize(adapt(hf.pool_router_loss(base(), mesh), **OPTIONS), mesh), mesh)
    batch = {"input_ids": TOKENS, "labels": TOKENS, "use_cache": False}
    model(**hf.shard_batch(batch, mesh), output_router_logits=True).loss.backward()
    assert_match(_whole({name: each.grad for name, each in model.named_parameters() if each.requires_grad}), expected)


@needs_fork
@pytest.mark.newest_only
def test_with_context_parallelism_and_a_pooled_router_loss():
    (stock := adapt(base(), **OPTIONS))(TOKENS, labels=TOKENS, output_router_logits=True).loss.backward()
    gradients = {name: each.grad for name, each in stock.named_parameters() if each.requires_grad}
    _on_ranks(2, _with_context_and_the_router_loss, gradients)


def test_what_cannot_work_is_refused_with_the_cure(tmp_path, monkeypatch):
    adapt(base()).save_pretrained(tmp_path / "adapter")

    def program():
        mesh = mesh_of(ep=1)

        def spread(model=None):
            return hf.parallelize(base() if model is None else model, mesh)

        sharded, biased = hf.fully_shard(adapt(spread()), mesh), [*MATRICES, "down_proj_bias"]
        unspread, merged = adapt(base("gpt_oss"), target_parameters=biased), adapt(spread())
        merged.merge_adapter()
        refusals = [
            ("call sparsemesh.hf.save", lambda: sharded.save_pretrained(tmp_path / "refused")),
            ("merge before fully_shard", sharded.merge_and_unload),
            ("add every adapter before fully_shard", lambda: sharded.add_adapter("late", lora())),
            ("add every adapter before fully_shard", lambda: adapt(hf.fully_shard(spread(), mesh))),
            ("down_proj_bias is not one of the two", lambda: spread(unspread)),
            ("more than 256", lambda: adapt(spread(), r=257)),
            ("another adapter_name", lambda: merged.get_base_model().load_adapter(str(folder), hotswap=True)),
            ("is merged", lambda: hf.load(merged, tmp_path)),
            ("hf.load, and then", lambda: peft.PeftModel.from_pretrained(spread(empty_like(base())), folder)),
        ]
        for message, attempt in refusals:
            with pytest.raises(ValueError, match=message):
                attempt()
        assert not any(isinstance(each, DTensor) for each in unspread.parameters())
        monkeypatch.setattr(peft, "__version__", "0.23.0")
        with pytest.raises(ValueError, match=r"install peft~=0\.22"):
            adapt(spread())

    folder = tmp_path / "adapter"
    simulate(program, "h100-8", ranks=1)
    assert not (tmp_path / "refused").exists()
