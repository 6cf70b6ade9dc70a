"""The symmetric-memory transport's protocol, with its kernels' own source on the CPU and a thread for each rank."""

import gc
import weakref
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import cuda_on_cpu
import numpy as np
import pytest
import symmetric_on_cpu
import torch
from racing import race
from symmetric_on_cpu import CPU, LAYER, SMALL, Threads
from torch.utils.checkpoint import checkpoint

from sparsemesh.moe.api import as_experts
from sparsemesh.moe.backends.torch import TorchBackend
from sparsemesh.moe.operators import moe_forward
from sparsemesh.moe.parallel.symmetric.transport import Symmetric
from sparsemesh.moe.problem import Call, gradients_of
from sparsemesh.tools.moe import workloads
from sparsemesh.tools.moe.parallel.spread import Scenario

pytestmark = pytest.mark.skipif(bool(cuda_on_cpu.why_missing()), reason=str(cuda_on_cpu.why_missing()))


@pytest.fixture(autouse=True)
def _emulated(monkeypatch, plain_cpu):
    symmetric_on_cpu.emulate(monkeypatch.setattr)


class Unrehearsed(Threads):
    def rehearse(self, work):
        """Threads need none."""


def pair(**options):
    gpu, spread = Threads(2, LAYER, 20, CPU, waves=2, **options), SMALL.spread(2, CPU)
    return gpu, [spread.share(rank) for rank in range(2)]


def assert_all_raise(gpu, message):
    for pool in gpu.pools:
        assert pool.alarm.any(), "the next call would not know"
        with pytest.raises(RuntimeError, match=message):
            pool.check()


@pytest.mark.usefixtures("dirty_memory")
@pytest.mark.parametrize(
    ("ranks", "waves", "scenario", "kind"),
    [
        (1, None, Scenario(LAYER, 130, is_ragged=True), Unrehearsed),
        (2, None, Scenario(replace(LAYER, model_width=2056), 40), Threads),
        (4, 4, Scenario(replace(LAYER, bias=True), 260, is_ragged=True), Unrehearsed),
        (8, 3, Scenario(LAYER, 40, is_ragged=True, hosts="the last"), Unrehearsed),
    ],
)
def test_delayed_ranks_are_accurate_and_keep_their_bits(ranks, waves, scenario, kind):
    assert race(scenario, ranks, 3, waves, CPU, kind) is None


@pytest.mark.parametrize("kernel", ["fetch", "collect"])
def test_a_missing_wait_is_caught(kernel, monkeypatch, tmp_path):
    symmetric_on_cpu.remove_wait(monkeypatch.setattr, kernel, tmp_path / "kernels")
    assert race(Scenario(LAYER, 60), 3, 10, 3, CPU, Unrehearsed) is not None


def test_layers_in_flight_in_any_order_with_checkpointing_leak_nothing():
    gpu, shares = pair()
    expected = gpu.each(lambda rank: shares[rank].run(gpu.layer(rank)))

    def tangled(rank):
        share, layer, kept = shares[rank], gpu.layer(rank), []
        recomputed = partial(checkpoint, layer, use_reentrant=False)
        first, second = share.leaves(), share.leaves(frozen=["x", "gate_up"])
        outs = [share.call(layer, first), share.call(recomputed, second)]
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(weakref.ref(t)) or t, lambda t: t):
            share.call(layer, share.leaves() | {"x": 2 * share.tensors["x"]})  # Its backward never runs.
        for out in outs:
            out.backward(share.upstream)
        for leaves in (first, second):
            for name in (name for name, leaf in leaves.items() if leaf.requires_grad):
                assert torch.equal(leaves[name].grad, expected[rank][name]), name
        return kept

    kept = [reference for references in gpu.each(tangled) for reference in references]
    gpu.check()
    gc.collect()
    assert len(kept) > 10
    assert not any(reference() is not None for reference in kept)


def test_an_overflow_spoils_every_ranks_results_and_names_the_cure():
    gpu, spread = Threads(3, LAYER, 20, CPU, capacity_factor=2), replace(SMALL, hosts="the last").spread(3, CPU)
    for results in gpu.each(lambda rank: spread.share(rank).run(gpu.layer(rank))):
        assert all(results[name].isnan().all() for name in ("out", "x", "weights"))
        assert all(results[name].isnan().any() for name in ("gate_up", "down"))
    assert_all_raise(gpu, "rank 2 of the group got 180 rows.* raise capacity_factor above 3.00")


@pytest.mark.parametrize("absent_from", ["forward", "backward"])
def test_a_dead_peer_ends_in_an_error(absent_from):
    gpu, shares = pair()
    gpu.each(lambda rank: shares[rank].run(gpu.layer(rank)))  # No kernel is built while a short timeout runs.
    gpu = pair(seconds=0.3 if absent_from == "forward" else 3)[0]
    if absent_from == "forward":
        assert shares[0].run(gpu.layer(0))["out"].isnan().all()
    else:
        leaves = [share.leaves() for share in shares]
        gpu.each(lambda rank: shares[rank].call(gpu.layer(rank), leaves[rank]))[0].backward(shares[0].upstream)
        assert leaves[0]["x"].grad.isnan().all()
    shares[1].run(gpu.layer(1))  # It was only late.
    assert_all_raise(gpu, "rank 1 of the group did not answer .* raise timeout")


@pytest.mark.parametrize(("step", "spoilt"), [("up", "out"), ("activation_backward", "x")])
def test_a_rank_that_raises_in_a_pass_releases_the_others_and_joins_its_side_stream(step, spoilt, monkeypatch):
    (gpu, shares), compute = pair(), getattr(TorchBackend, step)

    def short_of_memory(backend, *operands):
        if backend.experts.down.values.data_ptr() == shares[1].tensors["down"].data_ptr():
            raise torch.OutOfMemoryError
        return compute(backend, *operands)

    def call(rank):
        with pytest.raises(torch.OutOfMemoryError) if rank else nullcontext():
            return shares[rank].run(gpu.layer(rank))

    monkeypatch.setattr(TorchBackend, step, short_of_memory)
    assert gpu.each(call)[0][spoilt].isnan().all()
    for pool in gpu.pools:
        assert not pool.side.queue
        with pytest.raises(RuntimeError, match="rank 1 of the group raised in the middle of a call"):
            pool.check()


def test_ranks_that_disagree():
    gpu, shares = pair()
    shares[1] = Scenario(replace(LAYER, model_width=32), 20).spread(2, CPU).share(1)
    assert all(found["out"].isnan().all() for found in gpu.each(lambda rank: shares[rank].run(gpu.layer(rank))))
    assert_all_raise(gpu, "the ranks disagree")


def test_backwards_in_different_orders():
    gpu, shares = pair()

    def crossed(rank):
        leaves = shares[rank].leaves()
        [shares[rank].call(gpu.layer(rank), leaves) for _ in range(2)][rank].backward(shares[rank].upstream)
        return leaves["x"].grad

    assert all(grad.isnan().all() for grad in gpu.each(crossed))
    assert_all_raise(gpu, "was in another call")


@pytest.mark.parametrize("culprits", [[1], [0, 1]])
def test_too_many_tokens(culprits):
    gpu, shares = pair()
    large = replace(SMALL, most_tokens=21).spread(2, CPU)

    def call(rank):
        if rank in culprits:
            with pytest.raises(ValueError, match="21 tokens, and max_tokens is 20"):
                large.share(rank).run(gpu.layer(rank))
        return shares[rank].run(gpu.layer(rank))["out"]

    outs = gpu.each(call)
    if culprits == [1]:
        assert all(out.isnan().all() for out in outs)
        assert_all_raise(gpu, "rank 1 of the group had more tokens than max_tokens")
    else:  # All have raised, so all can go on.
        assert all(out.isfinite().all() for out in outs)
        gpu.check()


def test_the_default_capacity_holds_real_routing():
    layers = np.load(workloads.__file__.replace("workloads.py", "granite_routing.npz"))["expert_indices"]
    for ranks in (2, 4, 8, 16, 32):
        capacity = Symmetric(None, ranks, CPU, 8192 // ranks, None, None, 1).capacity(8, 32 // ranks)
        assert max(np.bincount(layer.ravel() // (32 // ranks)).max() for layer in layers) <= capacity.rows


def test_eight_ranks_keep_little_more_than_one_device():
    empty = partial(torch.empty, device="meta", dtype=torch.bfloat16)
    tokens = empty(8192, 2048), empty(8192, 8, dtype=torch.int64), empty(8192, 8)
    local, whole = (as_experts(empty(count, 1536, 2048), empty(count, 2048, 768)) for count in (16, 128))
    call = Call([], [], *[torch.bfloat16] * 3, gradients_of(local, True, True, *(t is not None for t in local.tensors)))
    kept = Symmetric(None, 8, CPU, 8192, None, None, 1).forward(*tokens, local, call)[1].flatten()
    _, *alone = moe_forward(*tokens, [], [], torch.bfloat16, True, *whole.flatten())
    assert 1 < sum(each.nbytes for each in kept) / sum(each.nbytes for each in alone) <= 3.5
