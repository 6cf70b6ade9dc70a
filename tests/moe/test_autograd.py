"""What is kept for backward, and life beside autocast, checkpointing and `torch.compile`."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch
from moe_cases import HALF, assert_accurate, assert_same_bits, make_case
from torch.utils.checkpoint import checkpoint

from sparsemesh import Activation, BackwardConfig, ForwardConfig, MoEConfig, Tile, fused_moe
from sparsemesh.moe import api, autograd, operators, passes, reference
from sparsemesh.tools.check.accuracy import kept_bytes


def kept(case):
    leaves = case.leaves()
    return kept_bytes(lambda *_: case.call(fused_moe, leaves), list(leaves.values()))


PRE_AND_ROUTING = 140 * 96 * 2 + 2 * 140 * 4 + 6 * 4


@pytest.mark.parametrize("layout", [{}, {"pair": True}, {"transposed": True}], ids=str)
def test_only_the_pre_activation_and_the_routing_are_kept(device, layout):
    case = make_case(device=device, bias=True, **layout)
    assert kept(case) == PRE_AND_ROUTING


def test_autocast_keeps_no_casts(device):
    case = make_case(device=device, dtype=torch.float32)
    with torch.autocast(device, HALF):
        assert kept(case) == PRE_AND_ROUTING


def test_no_grad_writes_no_pre_activation_and_gives_the_same_bits(device, monkeypatch):
    case = make_case(device=device)
    expected, results = case.run()["out"], []
    monkeypatch.setattr(api, "moe_forward", lambda *a: results.append(operators.moe_forward(*a)) or results[-1])
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert torch.equal(case.call(fused_moe, case.leaves()), expected)
    assert [result[1].numel() for result in results] == [0, 0]


@pytest.mark.usefixtures("dirty_memory")
@pytest.mark.parametrize("learning", ["x", "weights", "gate", "up", "down", "gate_up_bias", "down_bias"])
def test_frozen_tensors_get_no_gradient_and_change_no_other(device, learning, monkeypatch):
    case = make_case(device=device, pair=True, bias=True)
    everything, results = case.run(), []
    monkeypatch.setattr(autograd, "moe_backward", lambda *a: results.append(operators.moe_backward(*a)) or results[-1])
    alone = case.run(frozen=case.tensors.keys() - {learning})
    torch.testing.assert_close(alone[learning], everything[learning])
    assert len(results[0]) == 1


@pytest.mark.usefixtures("dirty_memory")
@pytest.mark.parametrize("ranks", [(0, 0), (4, 8)])
@pytest.mark.parametrize(("then", "downs"), [(torch.neg, 1), (torch.sin, 2)], ids=["saves-nothing", "saves-its-input"])
def test_a_checkpoint_recomputes_down_only_if_a_later_op_needs_it(device, ranks, then, downs, monkeypatch):
    def layer(*given, **options):
        return then(fused_moe(*given, **options))

    case, calls, real = make_case(20, device=device, ranks=ranks), [], passes._down
    expected = case.run(layer)
    monkeypatch.setattr(passes, "_down", lambda *given: calls.append(None) or real(*given))
    assert_same_bits(case.run(lambda *given, **more: checkpoint(layer, *given, use_reentrant=False, **more)), expected)
    assert len(calls) == downs


def test_a_recomputation_that_stops_early_leaves_nothing_for_the_garbage_collector(device, monkeypatch):
    case, seen, real = make_case(20, device=device), [], passes._before_down

    def watched(backend, x, kept):
        hidden, low = real(backend, x, kept)
        seen.extend(weakref.ref(each) for each in (hidden, kept))
        return hidden, low

    monkeypatch.setattr(passes, "_before_down", watched)
    gc.disable()
    try:
        case.run(lambda *given, **more: checkpoint(fused_moe, *given, use_reentrant=False, **more))
        assert [each() for each in seen] == [None] * 4
    finally:
        gc.enable()


def test_a_hook_may_give_saved_tensors_back_with_other_strides(device):
    case = make_case(20, device=device, ranks=(4, 8))
    expected = case.run()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.mT.contiguous().mT if t.dim() == 2 else t, lambda t: t):
        assert_same_bits(case.run(), expected)


def test_results_repeat_bitwise_and_backward_can_run_twice(device):
    case = make_case(device=device, bias=True)
    first, leaves = case.run(), case.leaves()
    out = case.call(fused_moe, leaves)
    for _ in range(2):
        grads = torch.autograd.grad(out, list(leaves.values()), case.upstream, retain_graph=True)
        assert_same_bits({"out": out, **dict(zip(leaves, grads, strict=True))}, first)


def test_gradients_lie_as_their_matrices_do(device):
    case = make_case(device=device, transposed=True)
    results = case.run()
    assert all(results[name].stride() == case.tensors[name].stride() for name in ("gate_up", "down"))


def test_a_second_derivative_is_refused(device):
    case = make_case(device=device)
    leaves = case.leaves()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(case.call(fused_moe, leaves).sum(), leaves["x"], create_graph=True)


@pytest.mark.parametrize("x_dtype", [torch.float32, HALF], ids=str)
def test_autocast_with_float32_parameters(device, x_dtype):
    case = make_case(300, device=device, dtype=torch.float32, bias=True)
    case.tensors["x"] = case.tensors["x"].to(x_dtype)

    def under_autocast(function):
        return torch.autocast(device, HALF)(function)

    ours = case.run(under_autocast(fused_moe))
    assert (ours["out"].dtype, ours["x"].dtype, ours["down"].dtype) == (HALF, x_dtype, torch.float32)
    assert_accurate(ours, case.run(under_autocast(reference.fused_moe)), case.double().run(reference.fused_moe))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, reentrant):
    case = make_case(device=device)
    leaves = case.leaves()
    arguments = (leaves["x"], case.indices, leaves["weights"], leaves["gate_up"], leaves["down"])
    out = checkpoint(fused_moe, *arguments, use_reentrant=reentrant)
    out.backward(case.upstream)
    assert_same_bits({"out": out, **{name: leaf.grad for name, leaf in leaves.items()}}, case.run())


TILE = Tile(32, 64, 32)
FORCED = MoEConfig(ForwardConfig(TILE, TILE), BackwardConfig(TILE, TILE, TILE))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pair": True, "config": FORCED},
        {"transposed": True, "bias": True, "activation": Activation("gpt_oss", 2.0)},
    ],
    ids=["default", "pair-forced", "transposed-bias"],
)
def test_torch_compile_fullgraph(device, options):
    torch.compiler.reset()
    compiled = torch.compile(fused_moe, fullgraph=True)
    case = make_case(device=device, **options)
    assert_same_bits(case.run(compiled), case.run())
    assert_same_bits(case.run(compiled, frozen=["down", "x"]), case.run(frozen=["down", "x"]))
    with torch.no_grad():
        assert torch.equal(case.call(compiled, case.tensors), case.call(fused_moe, case.tensors))


def test_torch_compile_under_autocast(device):
    torch.compiler.reset()
    case, function = make_case(device=device, dtype=torch.float32), torch.autocast(device, HALF)(fused_moe)
    assert_same_bits(case.run(torch.compile(function, fullgraph=True, backend="aot_eager")), case.run(function))


@pytest.mark.parametrize("dynamic", [None, True])
def test_new_token_counts_do_not_recompile(device, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(fused_moe, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for step, tokens in enumerate([20, 33, 7, 50, 100]):
        case = make_case(tokens, device=device)
        with torch.compiler.set_stance("fail_on_recompile" if step >= 2 else "default"):
            assert_same_bits(case.run(compiled), case.run())


def test_the_fakes_describe_the_operators(device):
    case = make_case(device=device, transposed=True, bias=True)
    x, weights, experts = case.arguments()
    forward = (x, case.indices, weights, [], [], x.dtype, True, *experts.flatten())
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(operators.moe_forward, forward, test_utils=checks)
    _, *kept = operators.moe_forward(*forward)
    needed = [each is not None for each in (x, weights, *experts.tensors)]
    backward = (case.upstream, x, weights, *kept, [], x.dtype, needed, *experts.flatten())
    torch.library.opcheck(operators.moe_backward, backward, test_utils=checks)


def test_meta_tensors_give_shapes():
    case = make_case(device="cpu")
    tensors = {name: tensor.to("meta") for name, tensor in case.tensors.items()}
    results = replace(case, tensors=tensors, indices=case.indices.to("meta"), upstream=case.upstream.to("meta")).run()
    assert all(results[name].shape == tensor.shape for name, tensor in tensors.items())
