"""A failure on symmetric memory must not reach the weights, however far the host runs ahead of the device."""

import gc
import threading
import weakref
from dataclasses import replace
from functools import partial

import cuda_on_cpu
import pytest
import symmetric_on_cpu
import torch
import torch.distributed as dist
from symmetric_on_cpu import CPU, LAYER, SMALL, Threads
from torch.utils.checkpoint import checkpoint

from sparsemesh import ExpertParallel, MoE
from sparsemesh.moe.backends.torch import TorchBackend
from sparsemesh.moe.parallel.collectives import transport as collectives
from sparsemesh.moe.parallel.symmetric import memory, optimizers, passes, pool, transport
from sparsemesh.tools.moe.parallel import shared_gpu

pytestmark = pytest.mark.skipif(bool(cuda_on_cpu.why_missing()), reason=str(cuda_on_cpu.why_missing()))


@pytest.fixture(autouse=True)
def _emulated(monkeypatch, plain_cpu):
    """Each rank has a thread, so its pool may wait and raise as a real one does."""
    gc.collect()  # While an earlier test's failed pool lives, it stops every optimizer.
    symmetric_on_cpu.emulate(monkeypatch.setattr)
    for name in ("raise_if_alarmed", "check_at"):
        monkeypatch.delattr(shared_gpu._Pool, name)


def run_ahead(own):
    """From now on the host sees an alarm only after it has waited. Returns a list that grows with each wait."""
    waits, own._alarm = [], own._alarm.copy()
    own.streams.on_host_wait = lambda: waits.append(own._alarm.__setitem__(..., own.alarm.numpy()))
    return waits


def ranks(scenario=SMALL, waves=2, **options):
    gpu, spread = Threads(2, LAYER, 20, CPU, waves=waves, **options), scenario.spread(2, CPU)
    return gpu, [spread.share(rank) for rank in range(2)], [run_ahead(each) for each in gpu.pools]


def two_layers(share, layer, leaves):
    return share.call(layer, leaves | {"x": share.call(layer, leaves)})


def test_an_overflow_raises_on_every_rank_before_any_gradient_is_handed_on():
    gpu, shares, _ = ranks(replace(SMALL, hosts="the last"), capacity_factor=1)

    def step(rank):
        out = two_layers(shares[rank], gpu.layer(rank), leaves := shares[rank].leaves())
        with pytest.raises(RuntimeError, match=r"raise capacity_factor above 2\.00"):
            out.backward(shares[rank].upstream)
        return [leaf.grad for leaf in leaves.values()]

    assert gpu.each(step) == [[None] * 4] * 2
    assert [each.found_inf.item() for each in gpu.pools] == [1, 1]


@pytest.mark.parametrize("waves", [1, 2])
def test_a_peer_that_raises_in_the_last_layers_backward(waves, monkeypatch):
    (gpu, shares, _), compute, calls = ranks(waves=waves), TorchBackend.activation_backward, []

    def short_of_memory(backend, *operands):
        if backend.experts.down.values.data_ptr() == shares[1].tensors["down"].data_ptr():
            calls.append(operands)
            if len(calls) > waves:
                assert past_first_wait.wait(60)
                raise torch.OutOfMemoryError("planted")
        return compute(backend, *operands)

    def step(rank):
        share, layer, leaves = shares[rank], gpu.layer(rank), shares[rank].leaves()
        between = share.call(layer, leaves)
        between.register_hook(lambda _: None if rank else past_first_wait.set())
        with pytest.raises(RuntimeError, match="planted" if rank else "rank 1 of the group raised in the middle"):
            share.call(layer, leaves | {"x": between}).backward(share.upstream)

    past_first_wait = threading.Event()
    monkeypatch.setattr(TorchBackend, "activation_backward", short_of_memory)
    gpu.each(step)


def test_a_fault_that_comes_once_a_backward_has_settled_leaves_its_gradients_right(monkeypatch):
    (gpu, shares, _), compute, turns = ranks(), TorchBackend.weight_gradient, threading.Barrier(2, timeout=60)
    expected = gpu.each(lambda rank: shares[rank].run(gpu.layer(rank)))[0]

    def short_of_memory(backend, *operands):
        rank = int(backend.experts.down.values.data_ptr() == shares[1].tensors["down"].data_ptr())
        monkeypatch.setattr(backend, "weight_gradient", partial(compute, backend))  # Only the first one waits.
        gpu.pools[rank].side.run_through(gpu.pools[rank].side.record_event().end)
        turns.wait()
        if rank:
            raise torch.OutOfMemoryError
        turns.wait()
        return compute(backend, *operands)

    def step(rank):
        if rank == 0:
            return shares[0].run(gpu.layer(0))
        with pytest.raises(torch.OutOfMemoryError):
            shares[1].run(gpu.layer(1))
        return turns.wait()

    monkeypatch.setattr(TorchBackend, "weight_gradient", short_of_memory)
    torch.testing.assert_close(gpu.each(step)[0], expected, rtol=0, atol=0)
    assert gpu.pools[0].faults.any()


def test_forward_never_waits_and_a_backward_of_many_layers_twice():
    gpu, shares, waits = ranks()

    def step(rank):
        share, layer, leaves = shares[rank], gpu.layer(rank), shares[rank].leaves()
        out = two_layers(share, layer, leaves | {"x": two_layers(share, layer, leaves)})
        in_forward = len(waits[rank])
        out.backward(share.upstream)
        return in_forward, len(waits[rank])

    assert gpu.each(step) == [(0, 2)] * 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_backwards_raise_only_if_they_cross(reentrant):
    gpu, shares, _ = ranks()

    def step(rank):
        share, leaves = shares[rank], shares[rank].leaves()
        block = partial(checkpoint, lambda x: share.call(gpu.layer(rank), leaves | {"x": x}), use_reentrant=reentrant)
        outs = [block(leaves["x"]) for _ in range(4)]
        for out in outs[:2]:
            out.backward(share.upstream)
        with pytest.raises(RuntimeError, match="was in another call"):
            outs[2 + rank].backward(share.upstream)

    gpu.each(step)


@pytest.fixture
def parallel(monkeypatch):
    """A group of one, with room for half of its slots."""
    monkeypatch.setattr(memory, "why_unmappable", lambda group: None)
    monkeypatch.setattr(memory, "own_device", lambda group: CPU)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield (made := ExpertParallel(2, max_tokens=20, capacity_factor=0.5))
    made.close()
    dist.destroy_process_group()


def test_the_first_calls_pool_has_room_for_narrow_rows_in_fp8(parallel):
    layer = MoE(64, 32, 2, 2, parallel=parallel, dtype=torch.bfloat16).quantize("fp8")
    plain = layer(x := torch.randn(4, 64, dtype=torch.bfloat16))
    layer.fp8 = True
    assert 0 < (layer(x) - plain).norm() < 0.2 * plain.norm()


def capturing(monkeypatch, *modules):
    for module in modules:
        monkeypatch.setattr(module, "is_capturing", lambda device: True)


def model_of(parallel):
    parallel.reserve(40, 2, torch.bfloat16)
    run_ahead(parallel._symmetric.pool)
    return MoE(40, 16, 2, 2, parallel=parallel, dtype=torch.bfloat16)


def changes_weights(model, optimizer, tokens):
    before = model.down.to_local().clone()
    optimizer.zero_grad()
    model(torch.randn(tokens, 40, dtype=torch.bfloat16)).sum().backward()
    optimizer.step()
    assert model.down.to_local().isfinite().all()
    return not torch.equal(model.down.to_local(), before)


@pytest.mark.parametrize("fused", [False, True])
def test_the_overflow_of_a_frozen_layer_does_not_reach_the_weights_behind_it(parallel, fused):
    trunk, head = model_of(parallel).requires_grad_(False), torch.nn.Linear(40, 1, dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW(head.parameters(), fused=fused)
    head(trunk(torch.randn(5, 40, dtype=torch.bfloat16))).sum().backward()
    optimizer.step()
    head(trunk(torch.randn(20, 40, dtype=torch.bfloat16))).sum().backward()
    with pytest.raises(RuntimeError, match="raise capacity_factor"):
        optimizer.step()
    assert head.weight.isfinite().all()


def test_after_a_backward_the_step_does_not_wait(parallel, monkeypatch):
    model = model_of(parallel)
    monkeypatch.setattr(pool.Pool, "check", lambda _: pytest.fail("the step waited"))
    assert changes_weights(model, torch.optim.SGD(model.parameters(), lr=0.1, foreach=False), 5)


@pytest.mark.parametrize(
    "modules", [(passes, transport), (passes, transport, optimizers)], ids=["outside the graph", "in it"]
)
def test_a_fused_optimizer_skips_the_step_of_a_graph_that_failed(parallel, monkeypatch, modules):
    model = model_of(parallel)
    optimizer = torch.optim.AdamW([{"params": [each]} for each in model.parameters()], lr=0.1, fused=True)
    capturing(monkeypatch, *modules)
    assert [changes_weights(model, optimizer, tokens) for tokens in (5, 20, 5)] == [True, False, False]
    assert (parallel.found_inf.item(), hasattr(optimizer, "found_inf")) == (1, False)
    parallel.clear(capacity_factor=1)
    assert changes_weights(model, optimizer, 20)


def test_any_other_optimizer_raises_outside_the_graph_and_is_refused_in_it(parallel, monkeypatch):
    model = model_of(parallel)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    capturing(monkeypatch, passes, transport)
    assert changes_weights(model, optimizer, 5)
    with pytest.raises(RuntimeError, match="raise capacity_factor"):
        changes_weights(model, optimizer, 20)
    assert model.down.to_local().isfinite().all()
    optimizer.zero_grad()
    capturing(monkeypatch, optimizers)
    with pytest.raises(RuntimeError, match=r"SGD cannot skip a step in a CUDA graph.* fused=True"):
        optimizer.step()


@pytest.mark.parametrize("is_captured", [False, True])
def test_closing_frees_a_pool_unless_a_graph_may_replay_on_it(parallel, monkeypatch, is_captured):
    model = model_of(parallel)
    capturing(monkeypatch, *[pool] * is_captured)
    model(torch.randn(5, 40, dtype=torch.bfloat16))
    closed = weakref.ref(parallel._symmetric.pool)
    parallel.close()
    gc.collect()
    assert (closed() is not None) == is_captured


def test_a_pass_on_another_stream_waits_for_the_last(parallel, monkeypatch):
    model, streams, waited = model_of(parallel), parallel._symmetric.pool.streams, []
    first, streams.main = streams.main, type(streams.main)(streams)
    monkeypatch.setattr(streams.main, "wait_stream", waited.append)
    for _ in range(2):
        model(torch.randn(5, 40, dtype=torch.bfloat16))
    assert waited == [first]


def test_export_and_collectives_in_a_graph_are_refused(parallel, monkeypatch):
    share = SMALL.spread(1, CPU).share(0)

    class Model(torch.nn.Module):
        def forward(self, x):
            return share.call(parallel, share.tensors | {"x": x})

    with pytest.raises(NotImplementedError, match="ExpertParallel cannot be exported"):
        torch.export.export(Model(), (share.tensors["x"],))
    capturing(monkeypatch, collectives)
    with pytest.raises(RuntimeError, match="which a CUDA graph cannot"):
        share.run(ExpertParallel(2))
