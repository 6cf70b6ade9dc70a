"""LoRA under `ExpertParallel`: on collectives in the simulator, and on symmetric memory's kernels on the CPU."""

from dataclasses import replace
from functools import partial

import cuda_on_cpu
import pytest
import symmetric_on_cpu
import torch
from moe_cases import assert_accurate, assert_same_bits
from racing import race
from torch.distributed.tensor import DTensor, Replicate, Shard

from sparsemesh import Activation, ExpertParallel, simulate
from sparsemesh.moe import reference
from sparsemesh.sim import RankError
from sparsemesh.tools.moe.cases import BY_TOKEN, FACTORS, MATRICES, Layer
from sparsemesh.tools.moe.parallel.spread import Scenario, joined

CPU = torch.device("cpu")
EXACT = Layer(16, 8, 2, 3, torch.float64, ranks=(3, 20))
GPT_OSS = {"activation": Activation("gpt_oss"), "interleaved": True, "transposed": True, "bias": True}
emulated = pytest.mark.skipif(bool(cuda_on_cpu.why_missing()), reason=str(cuda_on_cpu.why_missing()))


def simulated(scenario, ranks, call, **options):
    spread = scenario.spread(ranks, CPU)

    def program():
        parallel = ExpertParallel(scenario.layer.experts * ranks, **options)
        return call(spread.share(parallel.rank), parallel)

    return spread.whole, simulate(program, "h100-8", ranks=ranks)


def assert_exact(found, expected):
    torch.testing.assert_close(joined(found), expected, rtol=1e-10, atol=1e-10)


@pytest.mark.usefixtures("plain_cpu", "dirty_memory")
@pytest.mark.parametrize(
    ("ranks", "waves", "scenario", "frozen"),
    [
        (1, None, Scenario(EXACT, 9), MATRICES),
        (4, 3, Scenario(replace(EXACT, pair=True, bias=True), 30, is_ragged=True), ()),
        (4, 5, Scenario(replace(EXACT, ranks=(0, 7), **GPT_OSS), 9, is_ragged=True, hosts="the last"), MATRICES),
        (3, 2, Scenario(replace(EXACT, ranks=(7, 0)), 9, hosts="all but the first"), (*MATRICES, "x", "weights")),
        (2, 2, Scenario(EXACT, 9), (*MATRICES, *FACTORS)),
        (2, 2, Scenario(EXACT, 9), (*MATRICES, "x", "gate_up_a", "gate_up_b", "down_b")),
        (2, 3, Scenario(EXACT, 0), MATRICES),
    ],
    ids=["one-rank", "all-learn", "second-only", "first-only", "no-factor-learns", "one-factor-learns", "no-tokens"],
)
def test_the_values_are_one_devices(ranks, waves, scenario, frozen):
    whole, result = simulated(scenario, ranks, lambda share, parallel: share.run(parallel, frozen), waves=waves)
    assert_exact(result.returns, whole.run(reference.fused_moe, frozen))


def with_dtensors(placement, share, parallel):
    leaves = share.leaves(MATRICES)
    for name in FACTORS:
        local = share.tensors[name].contiguous()
        leaves[name] = DTensor.from_local(local, parallel.mesh, [placement]).requires_grad_()
    out = share.call(parallel, leaves, average=True)
    out.backward(share.upstream)
    grads = {name: leaf.grad for name, leaf in leaves.items() if leaf.requires_grad}
    return {"out": out.detach(), **grads, **{name: grads[name].to_local() for name in FACTORS}}


@pytest.mark.usefixtures("plain_cpu")
def test_dtensor_factors_get_averaged_gradients():
    whole, result = simulated(Scenario(EXACT, 9, is_ragged=True), 4, partial(with_dtensors, Shard(0)), waves=2)
    sums = whole.run(reference.fused_moe, MATRICES)
    assert_exact(result.returns, {name: each if name in BY_TOKEN else each / 4 for name, each in sums.items()})


@pytest.mark.usefixtures("plain_cpu")
def test_a_replicated_factor_is_named():
    with pytest.raises(RankError, match=r"lora.gate_up_a is a DTensor .* must be Shard\(0\)"):
        simulated(Scenario(EXACT, 9), 2, partial(with_dtensors, Replicate()))


@pytest.mark.usefixtures("plain_cpu")
def test_the_simulator_charges_every_chunk_and_the_last_call_for_lora():
    def times(ranks):
        scenario = Scenario(replace(EXACT, ranks=ranks), 9)
        log = simulated(scenario, 2, lambda share, parallel: share.run(parallel), waves=2)[1].op_log
        return [op.end - op.start for op in log if op.op.startswith("chunk_") and op.rank == 0]

    plain, adapted = times((0, 0)), times(EXACT.ranks)
    assert [one < other for one, other in zip(plain, adapted, strict=True)] == [True] * 5


@pytest.mark.skipif(torch.cuda.is_available(), reason="the simulator reaches kernels only through the interpreter")
@pytest.mark.usefixtures("dirty_memory")
def test_the_triton_kernels_compute_the_chunks():
    scenario = Scenario(Layer(32, 32, 2, 2, torch.float16, ranks=(8, 24)), 48, is_ragged=True)
    whole, result = simulated(scenario, 3, lambda share, parallel: share.run(parallel, MATRICES), waves=2)
    assert_accurate(joined(result.returns), whole.run(reference.fused_moe), whole.double().run(reference.fused_moe))


@emulated
@pytest.mark.usefixtures("plain_cpu", "dirty_memory")
class TestSymmetric:
    LAYER = replace(symmetric_on_cpu.LAYER, ranks=(16, 5))

    @pytest.fixture(autouse=True)
    def _emulate(self, monkeypatch):
        symmetric_on_cpu.emulate(monkeypatch.setattr)

    class Threads(symmetric_on_cpu.Threads):
        def rehearse(self, work):
            """Threads need none."""

    def test_delayed_ragged_ranks_are_accurate_and_keep_their_bits(self):
        assert race(Scenario(self.LAYER, 60, is_ragged=True), 3, 1, 3, CPU, self.Threads) is None

    def test_with_b_at_zero_the_output_has_the_frozen_layers_bits(self):
        gpu, spread = self.Threads(2, self.LAYER, 20, CPU, waves=2), Scenario(self.LAYER, 20).spread(2, CPU)
        for name in FACTORS[1::2]:
            spread.whole.tensors[name].zero_()

        def out(left_out, rank):
            share = spread.share(rank)
            tensors = {name: each for name, each in share.leaves(MATRICES).items() if name not in left_out}
            return {"out": share.call(gpu.layer(rank), tensors).detach()}

        assert_same_bits(*(joined(gpu.each(partial(out, left_out))) for left_out in ((), FACTORS)))
        gpu.check()
