"""Compiled layers against stock. Dynamo traces them, and the graphs run without Inductor, which takes minutes."""

import copy
import gc
import warnings
from contextlib import contextmanager
from functools import cache
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from adapted import adapt, assert_match, base
from forked import needs_fork, torchrun
from spread_models import mesh_of
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import noop_context_fn
from torch.utils.flop_counter import FlopCounterMode

from sparsemesh import hf
from sparsemesh.core.notices import warn_once
from sparsemesh.hf.compiled import backend, graphs
from sparsemesh.hf.compiled.obstacles import find_obstacle

pytestmark = [pytest.mark.usefixtures("plain_cpu"), pytest.mark.filterwarnings("error:sparsemesh")]
LAYERS = 3


class Counter:
    """A backend that counts the graphs, and their calls."""

    def __init__(self):
        self.graphs, self.calls = [], []

    def __call__(self, graph, inputs, recomputes):
        self.graphs.append(graph)

        def run(*arguments):
            self.calls.append(graph)
            return graph(*arguments)

        return run


COUNTER = Counter()


@pytest.fixture(autouse=True)
def _counted(monkeypatch):
    monkeypatch.setattr(backend, "lower", COUNTER)
    warn_once.cache_clear()


@contextmanager
def expecting(*, compiled, calls=None):
    """That many new graphs, and that many calls of any."""
    before = len(COUNTER.graphs)
    COUNTER.calls.clear()
    yield
    assert len(COUNTER.graphs) - before == compiled
    assert calls in (None, len(COUNTER.calls))


@contextmanager
def one_warning(cause):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    (message,) = [str(each.message) for each in caught if "sparsemesh" in str(each.message)]
    assert f"DecoderLayer runs without torch.compile: {cause}" in message


def tokens(rows=2, length=7):
    return torch.randint(3, 30, (rows, length), generator=torch.Generator().manual_seed(length))


def gradients(model):
    found = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    model.zero_grad()
    return {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in found.items()}


def step(model, ids=None, **options):
    """All that the model returns, and every gradient."""
    ids = tokens() if ids is None else ids
    out = model(input_ids=ids, labels=ids, **options)
    if out.loss.requires_grad:
        out.loss.backward()
    lists = {name: out.get(name, ()) for name in ("router_logits", "hidden_states", "attentions")}
    recorded = {f"{name}[{at}]": each for name, some in lists.items() for at, each in enumerate(some)}
    return {"loss": out.loss, "logits": out.logits} | recorded | gradients(model)


def assert_same(models, run=step, **options):
    stock, ours = (run(model, **options) for model in models)
    assert_match(ours, stock)
    return ours


def checkpointed(models, is_reentrant=False):
    for model in models:
        model.train().gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    return models


def with_twin(stock):
    return stock.train(), hf.patch(copy.deepcopy(stock), compile=True)


@cache
def _warm():
    stock, ours = base(num_hidden_layers=LAYERS), hf.patch(base(num_hidden_layers=LAYERS), compile=True)
    for model in (stock, ours):
        model.set_attn_implementation("sdpa")
    models = [adapt(model, target_modules="all-linear", target_parameters=None) for model in (stock, ours)]
    for is_reentrant in (True, False):
        with expecting(compiled=1, calls=LAYERS * (1 + is_reentrant)):  # The length must not be tied to the width.
            assert_same(checkpointed(models, is_reentrant), ids=tokens(2, stock.config.hidden_size))
    return models


@pytest.fixture
def models():
    """Stock and ours, with LoRA on attention, the router and the experts. The copies share the graphs of a step."""
    return copy.deepcopy(_warm())


def test_the_graph_has_the_whole_layer(models):
    with expecting(compiled=0, calls=LAYERS):
        step(models[1])
    code = COUNTER.calls[0].code
    assert all(each in code for each in ("rsqrt", "scaled_dot_product_attention", "topk", "sparsemesh.moe_forward"))
    assert torch._dynamo.config.skip_nnmodule_hook_guards


@pytest.mark.parametrize("is_reentrant", [None, False, True])
def test_a_graph_serves_every_length(models, is_reentrant):
    checkpointed(models, bool(is_reentrant))
    for model in models if is_reentrant is None else ():
        model.gradient_checkpointing_disable()
        model.disable_input_require_grads()  # So the first layer's input needs no gradient.
    with expecting(compiled=0, calls=3 * LAYERS * (2 if is_reentrant else 1)):
        for ids in (tokens(2, 5), tokens(3, 3), tokens(4, 17)):
            assert_same(models, ids=ids, num_items_in_batch=torch.tensor(9))


def test_a_checkpoint_that_is_wrapped_or_given_hooks_on_the_way_is_not_lost(models):
    first, second, _ = models[1].get_decoder().layers
    own = first._gradient_checkpointing_func
    first._gradient_checkpointing_func = lambda *arguments: own(*arguments, context_fn=noop_context_fn)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda each: each, lambda each: each)
    second.register_forward_pre_hook(lambda *_: hooks.__enter__())
    second.register_forward_hook(lambda *_: hooks.__exit__(), always_call=True)
    with expecting(compiled=0, calls=LAYERS + 2):
        assert_same(models)


def test_offloading_is_given_the_hidden_states_and_no_weights(models):
    def offloaded(model):
        with torch.autograd.graph.saved_tensors_hooks(lambda each: shapes.add(each.shape) or each, lambda each: each):
            return step(model)

    shapes = set()
    with expecting(compiled=0, calls=2 * LAYERS):
        assert_same(models, offloaded)
    assert models[1].get_decoder().layers[0].mlp.experts.get_base_layer().down_proj.shape not in shapes


def test_recorded_outputs_and_the_load_balancing_loss_are_stocks(models):
    with expecting(compiled=0, calls=LAYERS):
        found = assert_same(models, output_router_logits=True, output_hidden_states=True)
    assert {f"router_logits[{LAYERS - 1}]", f"hidden_states[{LAYERS}]"} <= found.keys()


def test_attention_weights_come_from_layers_that_run_as_they_are(models):
    for model in models:
        model.set_attn_implementation("eager")
        model.config.output_attentions = True
    with expecting(compiled=0, calls=0):
        assert f"attentions[{LAYERS - 1}]" in assert_same(models)


def test_a_forward_without_gradients_runs_the_graph_of_training(models):
    with expecting(compiled=0, calls=LAYERS), torch.no_grad():
        found = assert_same(models, use_cache=False, output_router_logits=True)
    assert not any(each.requires_grad for each in found.values())


@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_generate_compiles_nothing(models, kind):
    options = {"input_ids": tokens(), "max_new_tokens": 3, "do_sample": False, "cache_implementation": kind}
    with expecting(compiled=0, calls=0):
        assert torch.equal(*(model.eval().generate(**options) for model in models))


def test_a_kv_cache_that_training_asks_for_is_filled(models):
    models[1].gradient_checkpointing_disable()
    with expecting(compiled=0, calls=0), one_warning("it is given a KV cache"):
        assert models[1](tokens(), use_cache=True).past_key_values.get_seq_length(LAYERS - 1) == 7


def test_a_hook_that_comes_later_runs_and_may_leave_before_backward(models):
    def hooked(model):
        seen, norms = [], (layer.input_layernorm for layer in model.get_decoder().layers[1:])
        handles = [norm.register_forward_hook(lambda _, __, out: seen.append(out)) for norm in norms]
        loss = model(tokens(), labels=tokens()).loss
        for handle in handles:
            handle.remove()
        loss.backward()
        return dict(enumerate(seen)) | gradients(model)

    with expecting(compiled=0, calls=1), one_warning("a module inside it has a hook"):
        assert 1 in assert_same(models, hooked)
    with expecting(compiled=0, calls=LAYERS):
        assert_same(models)


@pytest.mark.newest_only
def test_a_dispatch_mode_sees_every_op(models):
    with expecting(compiled=0, calls=0), one_warning("a TorchDispatchMode"), FlopCounterMode(display=False):
        step(models[1])


def test_an_adapter_that_peft_merges_at_every_call_is_not_compiled(models):
    models[1].set_experts_implementation("eager")
    with expecting(compiled=0, calls=0), one_warning("PEFT adds an adapter"):
        assert_same(models)
    experts = (layer := models[1].get_decoder().layers[0]).mlp.experts
    for wrapper in (experts, experts.base_layer):
        wrapper.forward = torch.compiler.disable(wrapper.forward)
    assert find_obstacle(layer) is None


@pytest.mark.newest_only
def test_the_layers_of_a_device_map_share_the_graph(models):
    hooks = pytest.importorskip("accelerate.hooks", reason="needs the dev extra")
    layers = models[1].get_decoder().layers
    for layer in layers:
        hooks.attach_execution_device_hook(layer, "cpu")
    with expecting(compiled=0, calls=LAYERS):
        assert_same(models)
    hooks.add_hook_to_module(layers[0].self_attn, hooks.AlignDevicesHook(torch.device("cpu", 0)))
    with expecting(compiled=0, calls=LAYERS - 1), one_warning("device_map"):
        assert_same(models)


def test_experts_that_liger_has_replaced_are_noticed():
    def forward(*arguments, **named):
        raise LookupError

    forward.__qualname__ = "LigerExperts.forward"
    ours = hf.patch(base(), compile=True).train()
    ours.model.layers[0].mlp.experts.forward = forward
    with pytest.raises(RuntimeWarning, match="Liger has replaced"):
        step(ours)


@pytest.mark.newest_only
def test_a_padded_reference_model_is_compiled_once_while_a_forward_waits_for_its_backward(models):
    def with_reference(model, length):
        ids, mask = tokens(2, length), torch.arange(length) < torch.tensor([[length], [3]])
        loss = model(ids, labels=ids).loss
        with torch.no_grad(), model.disable_adapter():
            logits = model(ids, attention_mask=mask.long(), use_cache=False).logits
        loss.backward()
        return {"logits": logits} | gradients(model)

    for length, compiled in ((8, 1), (11, 0)):
        with expecting(compiled=compiled, calls=2 * LAYERS):
            assert_same(models, with_reference, length=length)


def _sharded():
    dist.init_process_group("gloo")
    models = checkpointed([base(), hf.patch(hf.fully_shard(base(), mesh_of("cpu", dp=1)), compile=True)])
    with expecting(compiled=1, calls=4):
        for length in (5, 9):
            assert_same(models, ids=tokens(2, length))
    dist.destroy_process_group()


@needs_fork
@pytest.mark.newest_only
def test_fsdp2_stays_outside_the_graph():
    torchrun(1, _sharded)


@pytest.mark.newest_only
def test_quantized_experts_with_biases_and_lora_are_one_graph(tmp_path):
    (model := base("gpt_oss", hidden_size=32, intermediate_size=32)).save_pretrained(tmp_path)
    packed = type(model).from_pretrained(tmp_path, quantization_config=hf.ExpertsQuantConfig("mxfp4"))
    with expecting(compiled=1, calls=2):
        assert_same(with_twin(adapt(packed, target_modules=["q_proj"])))


@pytest.mark.newest_only
def test_a_mistake_is_reported_as_it_is_and_a_layer_that_fails_to_compile_runs(monkeypatch):
    models = checkpointed(with_twin(base()))
    with pytest.raises(RuntimeError, match=r"^The size of tensor a"):
        models[1].model.layers[0].forward(torch.zeros(1, 4, 32), position_embeddings=[torch.zeros(1, 3, 8)] * 2)
    gc.collect()  # Under torch 2.11, a checkpoint that raised keeps its hooks until its traceback is freed.
    monkeypatch.setattr(backend, "lower", failing := mock.Mock(side_effect=OSError("no compiler")))
    with one_warning("OSError: no compiler"):
        for _ in range(2):
            assert_same(models, output_router_logits=True)
    assert [call.args[2] for call in failing.call_args_list] == [True, False]


@pytest.mark.newest_only
def test_a_layer_that_the_compiler_ties_to_a_length_is_not_compiled_again(monkeypatch):
    def fix_length(graph, inputs, recomputes):
        values = (node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder"))
        int(next(each for each in values if getattr(each, "ndim", 0) == 3).shape[1])
        return COUNTER(graph, inputs, recomputes)

    monkeypatch.setattr(backend, "lower", fix_length)
    models = with_twin(base(num_hidden_layers=1))
    with expecting(compiled=1, calls=0), one_warning("the compiler fixes its length"):
        for length in (5, 6):
            assert_same(models, ids=tokens(2, length))


def test_calls_that_keep_changing_are_compiled_only_so_often(monkeypatch):
    monkeypatch.setattr(graphs, "MOST_GRAPHS", 0)
    with expecting(compiled=0, calls=0), one_warning("it has been compiled 0 times"):
        assert_same(with_twin(base()))


class InChunks(torch.nn.Module):
    def forward(self, hidden_states, **named):
        padded = torch.nn.functional.pad(hidden_states, (0, 0, 0, -hidden_states.shape[1] % 4))
        chunks = [padded[:, 4 * at : 4 * at + 4].cumsum(1) for at in range(padded.shape[1] // 4)]
        return torch.cat(chunks, 1)[:, : hidden_states.shape[1]], None


@pytest.mark.newest_only
@pytest.mark.parametrize("has_break", [False, True])
def test_a_layer_that_loops_over_the_tokens_is_not_compiled(has_break):
    stock = base()
    for layer in stock.model.layers:
        layer.self_attn = InChunks()
        layer.input_layernorm = layer.post_attention_layernorm = torch.nn.Identity()  # Less to trace.
    models = checkpointed(with_twin(stock))
    for layer in models[1].model.layers if has_break else ():
        layer.mlp.forward = torch.compiler.disable(layer.mlp.forward)
    with one_warning("its code loops over the tokens"):
        assert_same(models, ids=tokens(2, 3))
    with expecting(compiled=0, calls=0):
        assert_same(models, ids=tokens(2, 13))


@pytest.mark.newest_only
def test_a_layer_with_a_graph_break_is_compiled_in_pieces():
    models = checkpointed(with_twin(base()))
    for layer in models[1].model.layers:
        layer.self_attn.forward = torch.compiler.disable(layer.self_attn.forward)
    with expecting(compiled=2, calls=16):
        for length in (32, 9):
            assert "router_logits[1]" in assert_same(models, ids=tokens(2, length), output_router_logits=True)
