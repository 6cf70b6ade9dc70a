"""`ExpertParallel` on collectives, in the simulator: values, mistakes, and what the op log says."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from moe_cases import FLOAT16_SCALES, assert_accurate, assert_same_bits, rescaled
from torch.utils.checkpoint import checkpoint

from sparsemesh import Activation, ExpertParallel, simulate
from sparsemesh.moe import reference
from sparsemesh.moe.parallel.symmetric import memory
from sparsemesh.tools.moe.cases import Layer
from sparsemesh.tools.moe.parallel.predicted import predict
from sparsemesh.tools.moe.parallel.spread import Scenario, joined
from sparsemesh.tools.moe.workloads import WORKLOADS

CPU = torch.device("cpu")
EXACT = Layer(16, 8, 2, 3, torch.float64)


def run(scenario, ranks, call=lambda share, parallel: share.run(parallel), **options):
    spread = scenario.spread(ranks, CPU)

    def program():
        parallel = ExpertParallel(scenario.layer.experts * ranks, **options)
        return call(spread.share(parallel.rank), parallel)

    return spread.whole, simulate(program, "h100-8x8", ranks=ranks).returns


def assert_exact(whole, shares, **options):
    torch.testing.assert_close(joined(shares), whole.run(reference.fused_moe, **options), rtol=1e-10, atol=1e-10)


@pytest.mark.usefixtures("plain_cpu", "dirty_memory")
class TestValues:
    @pytest.mark.parametrize(
        ("ranks", "waves", "scenario"),
        [
            (1, 4, Scenario(EXACT, 9, is_ragged=True)),
            (8, None, Scenario(replace(EXACT, pair=True, bias=True), 30, is_ragged=True)),
            (4, 13, Scenario(replace(EXACT, activation=Activation("relu2")), 7, is_ragged=True, hosts="the last")),
            (3, 2, Scenario(replace(EXACT, experts=256, top_k=1), 20, hosts="all but the first")),
            (2, 3, Scenario(EXACT, 0)),
            (64, None, Scenario(replace(EXACT, experts=1), 6, is_ragged=True)),
        ],
    )
    def test_they_are_one_devices(self, ranks, waves, scenario):
        assert_exact(*run(scenario, ranks, waves=waves))

    @pytest.mark.parametrize("frozen", [("x",), ("weights", "gate_up"), ("gate_up", "down")])
    def test_frozen_tensors(self, frozen):
        assert_exact(*run(Scenario(EXACT, 9), 2, lambda share, layer: share.run(layer, frozen), waves=2), frozen=frozen)

    def test_autocast_meets_the_accuracy_rule_and_repeats(self):
        def twice(share, parallel):
            with torch.autocast("cpu", torch.bfloat16):
                return share.run(parallel), share.run(parallel)

        whole, found = run(Scenario(Layer(64, 32, 2, 4, torch.float32), 100), 4, twice, waves=3)
        first, second = map(joined, zip(*found, strict=True))
        with torch.autocast("cpu", torch.bfloat16):
            plain = whole.run(reference.fused_moe)
        assert_accurate(first, plain, whole.double().run(reference.fused_moe))
        assert_same_bits(first, second)

    def test_leading_dimensions_under_checkpointing(self):
        def folded(parallel, x, indices, weights, *rest, **options):
            tokens = (each.unflatten(0, (2, 5)) for each in (x, indices, weights))
            return checkpoint(partial(parallel, **options), *tokens, *rest, use_reentrant=False).flatten(0, 1)

        assert_exact(*run(Scenario(EXACT, 10), 2, lambda share, parallel: share.run(partial(folded, parallel))))

    def test_a_hook_that_scales_what_is_saved_meets_no_unwritten_padding(self):
        def pack(saved):
            scale = saved.abs().max().log2().ceil().exp2() if saved.is_floating_point() else 1
            return scale, saved / scale if saved.is_floating_point() else saved

        def hooked(share, parallel):
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[0] * packed[1]):
                return share.run(parallel)

        assert_exact(*run(Scenario(EXACT, 101), 2, hooked))

    def test_a_recomputation_that_sends_other_tokens_raises(self):
        def drifting(parallel, x, indices, *rest, **options):
            # In the second call the last token goes to both ranks. No padded size changes with that.
            lasts = iter([[0, 0, 1], [0, 0, 2]])

            def layer():
                return parallel(x, torch.cat([indices[:-1], torch.tensor([next(lasts)])]), *rest, **options)

            return checkpoint(layer, use_reentrant=False, determinism_check="none")

        def raising(share, parallel):
            with pytest.raises(RuntimeError, match="has recomputed another routing"):
                share.run(partial(drifting, parallel))

        run(Scenario(EXACT, 400), 2, raising)


def test_lazy_zeros_and_negations_reach_the_kernels_as_values():
    def lazily(share, parallel):
        leaves = share.leaves()
        out = share.call(parallel, leaves | {name: torch._neg_view(-leaves[name]) for name in ("x", "weights")})
        assert torch.equal(out, share.call(parallel, leaves))
        return torch.autograd.grad(out.sgn().sum(), leaves["x"])[0]

    if torch.cuda.is_available():
        pytest.skip("the simulator reaches kernels only through the interpreter")
    assert not run(Scenario(Layer(16, 16, 2, 2, torch.float32), 4), 1, lazily)[1][0].any()


@pytest.mark.usefixtures("plain_cpu")
def test_on_shapes_alone_the_simulator_follows_a_routing_whose_worst_case_is_large():
    def program():
        x, weights, matrices = torch.empty(17000, 8), torch.empty(17000, 16), torch.empty(8, 8, 8)
        ExpertParallel(16)(x, torch.empty(17000, 16).topk(16).indices, weights, matrices, matrices, activation="silu")

    assert not any("too large" in note for note in simulate(program, "h100-8", ranks=2, values=False).notes)


def test_the_portable_kernels_compute_the_waves():
    layer = Layer(32, 32, 2, 2, torch.float16, bias=True, pair=True)
    if torch.cuda.is_available():
        pytest.skip("the simulator reaches kernels only through the interpreter")
    whole, shares = run(Scenario(layer, 48, hosts="the last"), 2, waves=2)
    assert_accurate(joined(shares), whole.run(reference.fused_moe), whole.double().run(reference.fused_moe))


@pytest.mark.usefixtures("dirty_memory")
def test_float16_keeps_the_gradient_of_down_when_activations_are_small(device):
    if device == "cuda":
        pytest.skip("the simulator reaches kernels only through the interpreter")
    spread = Scenario(Layer(32, 32, 2, 2, torch.float16), 48, is_ragged=True).spread(3, CPU)
    whole = rescaled(spread.whole, **FLOAT16_SCALES[0])
    found = simulate(lambda: spread.share(dist.get_rank()).run(ExpertParallel(6, waves=2)), "h100-8", ranks=3).returns
    assert_accurate(joined(found), whole.run(reference.fused_moe), whole.double().run(reference.fused_moe))


def errors_of(program, ranks=2):
    def catching():
        with pytest.raises((ValueError, TypeError)) as caught:
            program(dist.get_rank())
        dist.barrier()  # The ranks are still in step.
        return str(caught.value)

    return simulate(catching, "h100-8", ranks=ranks).returns


@pytest.mark.parametrize(
    ("make", "messages"),
    [
        (lambda rank: ExpertParallel(7), ["2 ranks do not divide"] * 2),
        (lambda rank: ExpertParallel(4 + 4 * rank), ["num_experts: rank 0 of the group has 4, and rank 1 has 8"] * 2),
        (lambda rank: ExpertParallel(4, capacity_factor=rank), ["capacity_factor must", "the group refused"]),
        (lambda rank: ExpertParallel(4, transport="nvlink"), ["one of auto, collectives, symmetric"] * 2),
        (lambda rank: ExpertParallel(4, transport="symmetric"), ["give max_tokens"] * 2),
        (lambda rank: ExpertParallel(4, transport="symmetric", max_tokens=8), ["there is no GPU"] * 2),
    ],
)  # fmt: skip
def test_a_mistake_in_making_it_raises_on_every_rank(make, messages):
    for error, message in zip(errors_of(make), messages, strict=True):
        assert message in error


@pytest.mark.usefixtures("plain_cpu")
@pytest.mark.parametrize(
    ("odd_layer", "frozen", "messages"),
    [
        (replace(EXACT, model_width=24), (), ["H: rank 0 of the group has 16, and rank 1 has 24"] * 2),
        (replace(EXACT, top_k=2), (), ["disagree on K"] * 2),
        (replace(EXACT, dtype=torch.float32), (), ["has float64, and rank 1 has float32"] * 2),
        (EXACT, ("x",), ["disagree on x.requires_grad"] * 2),
        (replace(EXACT, experts=4), (), ["rank 1 of the group refused", "down has 4 experts"]),
    ],
)
def test_a_mistake_in_a_call_raises_on_every_rank(odd_layer, frozen, messages):
    def program(rank):
        share = Scenario(odd_layer if rank else EXACT, 5).spread(2, CPU).share(rank)
        share.run(ExpertParallel(4, max_tokens=5), frozen if rank else ())

    for error, message in zip(errors_of(program), messages, strict=True):
        assert message in error


@pytest.mark.usefixtures("plain_cpu")
def test_ranks_that_disagree_raise_even_if_auto_gives_them_different_transports(monkeypatch):
    monkeypatch.setattr(memory, "why_unmappable", lambda group: None)
    monkeypatch.setattr(memory, "own_device", lambda group: CPU)

    def program(rank):
        Scenario(Layer(16 + 4 * rank, 8, 2, 3), 5).spread(2, CPU).share(rank).run(ExpertParallel(4, max_tokens=5))

    assert all("H: rank 0 of the group has 16, and rank 1 has 20" in error for error in errors_of(program))


@pytest.mark.usefixtures("plain_cpu")
def test_forward_reads_only_the_counts_and_backward_only_the_tickets():
    class Reads(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.count += func.__name__ in ("tolist", "item", "cpu", "numpy", "nonzero", "__bool__", "__int__")
            return func(*args, **kwargs or {})

    def counted(share, parallel):
        leaves = share.leaves()
        with Reads() as forward:
            out = share.call(parallel, leaves)
        with Reads() as backward, torch.no_grad():  # `backward()` would suspend the mode.
            out.grad_fn.apply(share.upstream)
        return forward.count, backward.count

    assert run(Scenario(EXACT, 9), 2, counted, waves=3)[1] == [(1, 1)] * 2


@pytest.mark.usefixtures("plain_cpu")
def test_on_eight_h100s_it_sends_and_keeps_little_and_hides_most():
    found = predict(WORKLOADS["qwen3-30b"], "h100-8")
    assert found["kept_bytes_alone"] < found["kept_bytes"] <= 2 * found["kept_bytes_alone"]
    for name in ("forward", "backward"):
        assert 1 <= found[name]["sent_bytes"] / found[name]["least_bytes"] <= 1.02
        assert found[name]["hidden"] >= 0.6


@pytest.mark.usefixtures("plain_cpu")
def test_one_wave_hides_little():
    assert predict(replace(WORKLOADS["qwen3-30b"], experts=32), "h100-8", 2, waves=1)["forward"]["hidden"] < 0.3
