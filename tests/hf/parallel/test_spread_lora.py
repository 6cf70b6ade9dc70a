"""PEFT's LoRA on spread experts, against stock PEFT on one device.

The ranks are processes on gloo, since the simulator, which times every op, takes several times as long. Starting
them costs more than a check does, so each test runs several.
"""

import copy
from datetime import timedelta
from functools import partial

import cuda_on_cpu
import peft
import pytest
import symmetric_on_cpu
import torch
import torch.distributed as dist
from adapted import MATRICES, TOKENS, adapt, assert_match, base, fused_only, lora, results
from forked import needs_fork, torchrun
from peft.utils.hotswap import hotswap_adapter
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


def _rank(*checks):
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    for check in checks:
        check()
    dist.destroy_process_group()


def _own(tensor):
    return tensor.chunk(dist.get_world_size())[dist.get_rank()]


def _whole(found):
    return {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in found.items()}


def _assert_one_devices(model, expected):
    assert_match(_whole(results(model, _own(TOKENS))), expected | {"logits": _own(expected["logits"])})


@torch.no_grad()
def _assert_logits(model, expected):
    assert_match({"logits": model(_own(TOKENS)).logits}, {"logits": _own(expected["logits"])})


def _stock(family, folder):
    """Save the model and its adapter, and give the results with and without that."""
    base(family).save_pretrained(folder / "base")
    (model := adapt(base(family), **OPTIONS)).save_pretrained(folder / "stock")
    return results(model), results(base(family))


def _assert_saved_as_stock(folder, *names):
    for name in names:
        assert_same_bits(*(load_file(folder / each / "adapter_model.safetensors") for each in (name, "stock")), name)


def _train_save_and_load(family, folder, expected, sizes, is_peft_first=False, **options):
    mesh, model = mesh_of("cpu", **sizes), base(family)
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
        _assert_saved_as_stock(folder, "ours", "as Trainer does")
    with torch.no_grad():
        for each in factors:
            each.zero_()
    model.load_adapter(folder / "stock", "default", strict_adapter_check="error")
    assert_same_bits(peft.get_peft_model_state_dict(model), load_file(folder / "stock" / "adapter_model.safetensors"))


def _load_disable_and_merge(family, folder, expected, plain):
    model = hf.parallelize(base(family), mesh_of("cpu", ep=2))
    model = peft.PeftModel.from_pretrained(model, folder / "stock", low_cpu_mem_usage=True)
    _assert_logits(model, expected)
    model.load_adapter(folder / "stock", "again")
    model.set_adapter("again")
    with model.disable_adapter():
        _assert_logits(model, plain)
    model.merge_adapter(safe_merge=True)
    _assert_logits(model, expected)
    model.unmerge_adapter()
    _assert_logits(model.merge_and_unload(), expected)


def _through_transformers(family, folder, expected):
    model = hf.parallelize(base(family), mesh_of("cpu", ep=2))
    model.load_adapter(str(folder / "stock"))
    _assert_logits(model, expected)
    model.model.layers[0] = torch.compile(model.model.layers[0], backend="eager")
    hf.save(model, folder / "through transformers")
    _assert_saved_as_stock(folder, "through transformers")


def _from_the_meta_device(family, folder, plain):
    """`load` draws the factors that have no values, and keeps the others."""
    mesh = mesh_of("cpu", ep=2)
    model = hf.fully_shard(adapt(hf.parallelize(empty_like(base(family)), mesh), init_lora_weights=True), mesh)
    hf.load(model, folder / "base")
    a = wrappers_in(model)[0].lora_A["default"].weight
    drawn = a.full_tensor()
    assert drawn.ne(drawn.roll(len(drawn) // 2, 0)).all(), "the ranks drew the same values"
    _assert_logits(model, plain)
    hf.load(model, folder / "base")
    assert a.full_tensor().equal(drawn)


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


def _with_context_and_a_pooled_router_loss():
    mesh, batch = mesh_of("cpu", cp=2, ep=1), {"input_ids": TOKENS, "labels": TOKENS, "use_cache": False}
    stock = adapt(base(), **OPTIONS)
    ours = hf.fully_shard(hf.parallelize(adapt(hf.pool_router_loss(base(), mesh), **OPTIONS), mesh), mesh)
    stock(**batch, output_router_logits=True).loss.backward()
    ours(**hf.shard_batch(batch, mesh), output_router_logits=True).loss.backward()
    trained = ({name: each.grad for name, each in m.named_parameters() if each.requires_grad} for m in (ours, stock))
    assert_match(*map(_whole, trained))


@needs_fork
def test_transposed_experts_train_save_load_and_merge_as_on_one_device(tmp_path):
    expected, plain = _stock("gpt_oss", tmp_path)
    checks = (
        partial(_train_save_and_load, "gpt_oss", tmp_path, expected, {"ep": 2}, is_peft_first=True),
        partial(_load_disable_and_merge, "gpt_oss", tmp_path, expected, plain),
        partial(_through_transformers, "gpt_oss", tmp_path, expected),
        partial(_from_the_meta_device, "gpt_oss", tmp_path, plain),
    )
    torchrun(2, _rank, *checks)
    reopened = peft.PeftModel.from_pretrained(base("gpt_oss"), tmp_path / "ours", is_trainable=True)
    assert_match(results(reopened), expected, tolerance=1e-6)


@needs_fork
@pytest.mark.newest_only
def test_beside_fsdp2_context_parallelism_and_merging(tmp_path):
    expected, plain = _stock("qwen3_moe", tmp_path)
    merge = partial(_load_disable_and_merge, "qwen3_moe", tmp_path, expected, plain)
    torchrun(2, _rank, merge, partial(_under_fsdp_alone, expected), _with_context_and_a_pooled_router_loss)


@needs_fork
@pytest.mark.newest_only
def test_over_dp_and_ep(tmp_path):
    expected, _ = _stock("qwen3_moe", tmp_path)
    torchrun(4, _rank, partial(_train_save_and_load, "qwen3_moe", tmp_path, expected, {"dp": 2, "ep": 2}))


@needs_fork
@emulated
@pytest.mark.newest_only
def test_on_symmetric_memory(tmp_path):
    expected, _ = _stock("qwen3_moe", tmp_path)
    options = {"transport": "symmetric", "max_tokens": TOKENS.numel(), "timeout": 60}
    train = partial(_train_save_and_load, "qwen3_moe", tmp_path, expected, {"ep": 2}, **options)
    torchrun(2, _rank, partial(symmetric_on_cpu.share_memory, tmp_path), train)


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
            ("another adapter_name", lambda: hotswap_adapter(adapt(spread()), str(folder), "default", "cpu")),
            ("give the PeftModel", lambda: hf.save(sharded.get_base_model(), tmp_path / "refused")),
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


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
def test_load_refuses_factors_that_lost_their_values_on_the_meta_device(tmp_path):
    base().save_pretrained(tmp_path / "base")
    adapt(base(), **OPTIONS).save_pretrained(folder := str(tmp_path / "adapter"))
    adapt(base(), target_modules=["q_proj"], target_parameters=None).save_pretrained(tmp_path / "attention")
    opened = partial(peft.PeftModel.from_pretrained, is_trainable=True)

    def after(model, step):
        step(model)
        return model

    def program():
        mesh, empty = mesh_of(ep=1), partial(empty_like, base())
        lost = [
            opened(empty(), folder),
            opened(empty(), folder, low_cpu_mem_usage=True),
            opened(empty(), folder).to_empty(device="cpu"),
            after(empty(), lambda model: model.load_adapter(folder, is_trainable=True)),
            after(adapt(empty(), **OPTIONS), lambda model: model.load_adapter(folder, "default", is_trainable=True)),
            after(adapt(empty(), **OPTIONS), lambda model: hotswap_adapter(model, folder, "default", "cpu")),
            adapt(base()).to("meta"),
        ]
        attention = opened(hf.parallelize(empty(), mesh), tmp_path / "attention")
        for model in (attention, *(hf.parallelize(each, mesh) for each in lost)):
            with pytest.raises(ValueError, match="lost its values on the meta device"):
                hf.load(model, tmp_path / "base")
        with pytest.raises(ValueError, match="leave to_empty out"):
            hf.load(hf.parallelize(adapt(empty()), mesh).to_empty(device="cpu"), tmp_path / "base")
        for model in (copy.deepcopy(adapt(empty())), opened(base(), folder, low_cpu_mem_usage=True)):
            hf.load(hf.parallelize(model, mesh), tmp_path / "base")

    simulate(program, "h100-8", ranks=1)


def test_experts_in_modules_to_save_are_spread_and_saved(tmp_path):
    options = {"target_modules": ["q_proj"], "target_parameters": None, "modules_to_save": ["experts"]}
    adapt(base(), **options).save_pretrained(tmp_path / "stock")

    def program():
        hf.save(hf.parallelize(adapt(base(), **options), mesh_of(ep=1)), tmp_path / "ours")

    simulate(program, "h100-8", ranks=1)
    _assert_saved_as_stock(tmp_path, "ours")


def test_an_adapter_replaces_one_in_the_other_format(tmp_path):
    adapt(base(), init_lora_weights=True).save_pretrained(tmp_path)

    def program():
        hf.save(hf.parallelize(adapt(base()), mesh_of(ep=1)), tmp_path, safe_serialization=False)

    simulate(program, "h100-8", ranks=1)
    assert_same_bits(peft.load_peft_weights(str(tmp_path), "cpu"), peft.get_peft_model_state_dict(adapt(base())))


def test_a_model_whose_adapter_was_deleted_is_saved_for_stock(tmp_path):
    def program():
        model = hf.parallelize(base(), mesh_of(ep=1))
        model.add_adapter(lora(**OPTIONS))
        model.delete_adapter("default")
        hf.save(model, tmp_path)

    simulate(program, "h100-8", ranks=1)
    assert_same_bits(type(base()).from_pretrained(tmp_path).state_dict(), base().state_dict())
