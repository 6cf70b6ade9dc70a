"""PEFT's LoRA on our experts, against PEFT on transformers' `eager`."""

import copy
import multiprocessing
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import family_table
import peft
import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from adapted import (
    MATRICES,
    TOKENS,
    adapt,
    assert_fused_and_equal,
    assert_match,
    base,
    fused_only,
    lora,
    results,
    stock_and_ours,
)
from families import expert_families, skeleton
from forked import needs_fork
from peft.tuners.lora import ParamWrapper
from peft.utils.hotswap import hotswap_adapter
from transformers import AutoModelForCausalLM

from sparsemesh.core.notices import warn_once
from sparsemesh.hf.experts.adapters import wrappers_in
from sparsemesh.hf.experts.forward import experts_of, matrix_names
from sparsemesh.hf.experts.gates import find_gate

pytestmark = pytest.mark.usefixtures("plain_cpu")


@pytest.fixture
def said(recwarn):
    warn_once.cache_clear()
    return lambda: [str(each.message) for each in recwarn if str(each.message).startswith("sparsemesh")]


def _experts_results(layer, x):
    indices = torch.arange(2 * len(x), device=x.device).view(-1, 2) % 4
    out = layer(x, indices, torch.linspace(0.1, 1, indices.numel(), device=x.device).view_as(indices))
    leaves = {"x": x} | {name: each for name, each in layer.named_parameters() if each.requires_grad}
    return {"out": out} | dict(zip(leaves, torch.autograd.grad(out.square().sum(), [*leaves.values()]), strict=True))


@pytest.mark.families
@pytest.mark.newest_only
@pytest.mark.filterwarnings("ignore")
def test_the_experts_of_every_family_equal_stock():
    """Each class of experts alone, since a whole model would cost ten times as much."""
    modules = {family: experts_of(skeleton(family)) for family in expert_families()}
    kinds = {type(each): each for some in modules.values() for each in some}
    layouts = set()
    for experts in filter(find_gate, kinds.values()):
        for each in experts.to_empty(device="cpu").parameters():
            torch.nn.init.normal_(each, std=0.2)
        targets = [f"experts.{name}" for name in matrix_names(experts)]
        layer = adapt(torch.nn.ModuleDict({"experts": experts}), target_parameters=targets).experts
        x = torch.randn(6, experts.down_proj.shape[2 if experts.is_transposed else 1], requires_grad=True)
        expected = _experts_results(layer, x)
        experts.config._experts_implementation = "sparsemesh"
        layer = adapt(torch.nn.ModuleDict({"experts": experts}), target_parameters=targets).experts
        with fused_only():
            assert_match(_experts_results(layer, x), expected)
        experts.config._experts_implementation = "eager"
        layouts.add((experts.has_gate, experts.is_transposed, experts.has_bias))
    assert len(kinds) > 40
    assert {(True, False, False), (True, True, True), (False, False, False)} <= layouts
    verdicts = {family: bool(some) and (all(map(find_gate, some)) or "unfused") for family, some in modules.items()}
    family_table.hold(family_table.FUSED, verdicts)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {"use_rslora": True, "target_modules": ["q_proj"]}),
        ("gpt_oss", {"rank_pattern": {"down_proj": 5}, "alpha_pattern": {"gate_up_proj": 11}}),
        ("gpt_oss", {"target_parameters": MATRICES[:1]}),
        ("qwen3_moe", {"target_parameters": MATRICES[1:]}),
        ("qwen3_moe", {"target_parameters": None, "target_modules": ["gate_proj", "up_proj", "down_proj"]}),
    ],
    ids=["rslora", "patterns", "only the first matrix", "only the second", "converted from target_modules"],
)
def test_an_option_equals_stock(family, options, said):
    stock, ours = stock_and_ours(family, **options)
    assert_fused_and_equal(ours, stock)
    assert said() == []


def test_the_op_gets_the_float32_factors_themselves_beside_16_bit_experts():
    ours = adapt(base("gpt_oss", "sparsemesh").bfloat16())
    with fused_only() as op:
        results(ours)
    given = {(each.data_ptr(), each.dtype) for call in op.call_args_list for each in call.kwargs["lora"][:4]}
    assert given == {(each.data_ptr(), torch.float32) for each in ours.parameters() if each.requires_grad}


@pytest.mark.newest_only
def test_on_the_kernels(monkeypatch):
    if torch.cuda.is_available():
        stock, ours = (each.cuda() for each in stock_and_ours("gpt_oss"))
    else:
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        stock, ours = stock_and_ours("gpt_oss")
    x = torch.randn(6, stock.config.hidden_size, device=stock.device, requires_grad=True)
    with fused_only():
        found = _experts_results(wrappers_in(ours)[0], x)
    assert_match(found, _experts_results(wrappers_in(stock)[0], x))


def test_several_adapters_alone_together_and_disabled():
    stock, ours = stock_and_ours("gpt_oss")
    for model in (stock, ours):
        torch.manual_seed(2)
        model.add_adapter("other", lora(r=2, lora_alpha=7))
    for active in (["other"], ["default", "other"]):
        for model in (stock, ours):
            model.base_model.set_adapter(active)
        assert_fused_and_equal(ours, stock)
    with ours.disable_adapter():
        assert results(ours)["logits"].equal(results(base("gpt_oss", "sparsemesh"))["logits"])
    assert_fused_and_equal(ours, stock)


def test_merging_unmerging_unloading_and_generating():
    stock, ours = stock_and_ours()
    expected = {"logits": results(stock)["logits"]}
    ours.merge_adapter()
    assert_match(results(ours), expected)
    ours.unmerge_adapter()
    assert_fused_and_equal(ours, stock)
    options = {"input_ids": TOKENS, "max_new_tokens": 3, "do_sample": False}
    with fused_only():
        generated = ours.generate(**options)
    assert generated.equal(stock.generate(**options))
    assert_match(results(ours.merge_and_unload()), expected)


def test_every_way_to_add_an_adapter_and_back_into_stock(tmp_path):
    base().save_pretrained(tmp_path / "base")

    def opened(experts="sparsemesh"):
        return AutoModelForCausalLM.from_pretrained(tmp_path / "base", experts_implementation=experts)

    (stock := adapt(opened("eager"))).save_pretrained(tmp_path / "stock")
    ours = peft.PeftModel.from_pretrained(opened(), tmp_path / "stock", is_trainable=True)
    assert_fused_and_equal(ours, stock)
    ours.save_pretrained(tmp_path / "ours")
    back = peft.PeftModel.from_pretrained(opened("eager"), tmp_path / "ours", is_trainable=True)
    assert_match(results(back), results(stock), tolerance=0)
    (loaded := opened()).load_adapter(str(tmp_path / "stock"), is_trainable=True)
    added = opened()
    torch.manual_seed(1)
    added.add_adapter(lora())
    (switched := adapt(opened("eager"))).set_experts_implementation("sparsemesh")
    for model in (loaded, added, switched.get_base_model()):
        assert_fused_and_equal(model, stock.get_base_model())
    switched.set_experts_implementation("eager")
    assert_match(results(switched), results(stock), tolerance=0)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_under_autocast(use_reentrant):
    stock, ours = stock_and_ours()
    ours.train().gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    with torch.autocast("cpu", torch.float16):
        assert_fused_and_equal(ours, stock, tolerance=2e-2)


@pytest.mark.newest_only
def test_a_layer_compiles_without_a_graph_break():
    stock, ours = stock_and_ours(target_modules=["q_proj"])
    torch.compiler.reset()
    ours.get_base_model().model.layers[0].compile(fullgraph=True, backend="aot_eager")
    assert_match(results(ours), results(stock))


def test_an_adapter_of_a_larger_rank_is_hot_swapped(tmp_path):
    adapt(base(), r=5).save_pretrained(tmp_path)
    stock, ours = stock_and_ours()
    for model in (stock, ours):
        hotswap_adapter(model, str(tmp_path), "default", "cpu")
    assert_fused_and_equal(ours, stock)


def test_a_scale_may_be_a_tensor():
    stock, ours = stock_and_ours()
    for layer in (each for model in (stock, ours) for each in model.modules() if isinstance(each, ParamWrapper)):
        layer.set_scale("default", torch.tensor(0.5))
    assert_fused_and_equal(ours, stock)


def test_copies_have_factors_of_their_own():
    stock, ours = stock_and_ours()
    copies = copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))
    for each in ours.parameters():
        each.data.zero_()
    for each in copies:
        assert_fused_and_equal(each, stock)


def test_two_threads_inside_one_layer_do_not_meet():
    stock, ours = stock_and_ours()
    both_inside = threading.Barrier(2, timeout=30)

    def wait(*_):
        both_inside.wait()

    experts_of(ours)[0].register_forward_pre_hook(wait)
    with fused_only(), ThreadPoolExecutor(2) as threads:
        found = torch.cat([each.logits for each in threads.map(ours, TOKENS.chunk(2))])
    assert_match({"logits": found}, {"logits": stock(TOKENS).logits})


def test_hooks_run_and_one_that_drops_the_factors_raises():
    stock, ours = adapt(base()), adapt(base())
    for model in (stock, ours):
        for module in (*wrappers_in(model), *experts_of(model)):
            add_hook_to_module(module, AlignDevicesHook("cpu", io_same_device=True))
            module.register_forward_hook(lambda _, __, out: out * 0.9)
    ours.set_experts_implementation("sparsemesh")
    assert_fused_and_equal(ours, stock)
    experts_of(ours)[0].register_forward_pre_hook(lambda _, arguments, named: (arguments, {}), with_kwargs=True)
    with pytest.raises(RuntimeError, match="did not reach the experts"):
        ours(TOKENS)


def _another_release(monkeypatch):
    monkeypatch.setattr(peft, "__version__", "0.23.0")
    return stock_and_ours()


def _a_subclass(_):
    class Halved(ParamWrapper):
        def forward(self, *arguments, **named):
            return super().forward(*arguments, **named) / 2

    stock, ours = adapt(base()), adapt(base())
    for wrapper in (wrappers_in(stock)[0], wrappers_in(ours)[0]):
        wrapper.__class__ = Halved
    ours.set_experts_implementation("sparsemesh")
    return stock, ours


def _another_forward(_):
    models = stock_and_ours()
    for experts in (experts_of(model)[0] for model in models):
        experts.forward = lambda x, indices, weights, inner=experts.forward: inner(x, indices, weights)
    return models


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (_another_release, "PEFT is at 0.23.0"),
        (_a_subclass, "Halved is not PEFT's own"),
        (_another_forward, "forward is not transformers' own"),
        (lambda _: stock_and_ours(r=257), "more than 256"),
        (lambda _: stock_and_ours("gpt_oss", target_parameters=[*MATRICES, "down_proj_bias"]), "down_proj_bias is not"),
        (lambda _: [adapt(base(experts=each, hidden_act="mish")) for each in ("eager", "sparsemesh")], "no fused act"),
    ],
    ids=["release", "subclass", "forward", "rank", "bias", "activation"],
)
def test_what_we_cannot_fuse_takes_pefts_path_with_one_warning(make, cause, said, monkeypatch):
    stock, ours = make(monkeypatch)
    assert_match(results(ours), results(stock))
    assert [cause in each for each in said()] == [True]


def test_a_model_that_does_not_ask_keeps_pefts_layers():
    assert {type(each) for each in wrappers_in(adapt(base()))} == {ParamWrapper}


def _import_afresh():
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    for name in [name for name in sys.modules if name.startswith(("peft", "sparsemesh.hf"))]:
        del sys.modules[name]
    import_module("sparsemesh.core.operators").define_operator = lambda *_: None  # torch has them already.
    import_module("sparsemesh.hf")
    base(experts="sparsemesh")(TOKENS)
    sys.exit("peft" in sys.modules)


@needs_fork
def test_peft_is_not_imported_for_us():
    (child := multiprocessing.get_context("fork").Process(target=_import_afresh)).start()
    child.join()
    assert child.exitcode == 0
