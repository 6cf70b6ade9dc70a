"""Quantized experts under `ExpertParallel`: on gloo, in the simulator, and on symmetric memory's kernels on the CPU."""

from dataclasses import replace

import cuda_on_cpu
import pytest
import symmetric_on_cpu
import torch
import torch.distributed as dist
from forked import needs_fork, torchrun
from moe_cases import assert_accurate
from racing import race
from torch.distributed.tensor import DTensor, Replicate, Shard

from sparsemesh import Activation, ExpertParallel, QuantizedWeight, simulate
from sparsemesh.moe import reference
from sparsemesh.sim import RankError
from sparsemesh.tools.moe.cases import Layer
from sparsemesh.tools.moe.parallel.spread import Scenario, joined

CPU = torch.device("cpu")
EXACT = Layer(70, 37, 2, 3, torch.float64)
GPT_OSS = replace(EXACT, activation=Activation("gpt_oss"), interleaved=True, bias=True, ranks=(3, 20))
SCENARIOS = [
    Scenario(replace(EXACT, pair=True).quantize("fp8", 32), 9),
    Scenario(GPT_OSS.quantize("mxfp4"), 9, is_ragged=True),
    Scenario(EXACT.quantize("int4"), 9, hosts="the last"),
    Scenario(replace(EXACT, ranks=(0, 4)).quantize("nf4"), 9, is_ragged=True, hosts="all but the first"),
]


def with_dtensors(share, mesh, placement=None):
    def spread(weight):
        data, scales = (
            DTensor.from_local(each, mesh, [placement or Shard(0)]) for each in (weight.data, weight.scales)
        )
        return QuantizedWeight(data, scales, weight.format, (len(data), *weight.shape[1:]))

    return replace(share, quantized={name: spread(each) for name, each in share.quantized.items()})


def on_gloo():
    dist.init_process_group("gloo")
    parallel = ExpertParallel(EXACT.experts * dist.get_world_size(), waves=2)
    shares = [scenario.spread(parallel.size, CPU).share(parallel.rank) for scenario in SCENARIOS]
    found = [case.run(parallel) for share in shares for case in (share, with_dtensors(share, parallel.mesh))]
    dist.destroy_process_group()
    return [{name: each.numpy() for name, each in results.items()} for results in found]


@needs_fork
@pytest.mark.usefixtures("plain_cpu")
def test_local_tensors_and_dtensors_give_one_devices_values_on_gloo():
    by_rank = torchrun(3, on_gloo)
    for number in range(2 * len(SCENARIOS)):
        found = joined(
            [{name: torch.tensor(each) for name, each in by_rank[rank][number].items()} for rank in range(3)]
        )
        expected = SCENARIOS[number // 2].spread(3, CPU).whole.run(reference.fused_moe)
        torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-10)


def simulated(scenario, ranks, change=lambda share, parallel: share):
    spread = scenario.spread(ranks, CPU)

    def program():
        parallel = ExpertParallel(scenario.layer.experts * ranks, waves=2)
        return change(spread.share(parallel.rank), parallel).run(parallel)

    return spread.whole, simulate(program, "h100-8", ranks=ranks).returns


@pytest.mark.usefixtures("plain_cpu")
def test_a_replicated_matrix_is_named():
    with pytest.raises(RankError, match=r"gate_up.* is a DTensor .* must be Shard\(0\)"):
        simulated(SCENARIOS[2], 2, lambda share, parallel: with_dtensors(share, parallel.mesh, Replicate()))


@pytest.mark.skipif(torch.cuda.is_available(), reason="the simulator reaches kernels only through the interpreter")
@pytest.mark.usefixtures("dirty_memory")
def test_the_triton_kernels_compute_the_chunks():
    whole, found = simulated(Scenario(Layer(64, 32, 2, 2, torch.float16, format="mxfp4"), 32, is_ragged=True), 2)
    assert_accurate(joined(found), whole.run(reference.fused_moe), whole.double().run(reference.fused_moe))


@pytest.mark.skipif(bool(cuda_on_cpu.why_missing()), reason=str(cuda_on_cpu.why_missing()))
@pytest.mark.usefixtures("plain_cpu", "dirty_memory")
def test_on_symmetric_memory_delayed_ragged_ranks_are_accurate_and_keep_their_bits(monkeypatch):
    class Threads(symmetric_on_cpu.Threads):
        def rehearse(self, work):
            """Threads need none."""

    symmetric_on_cpu.emulate(monkeypatch.setattr)
    layer = replace(symmetric_on_cpu.LAYER, ranks=(16, 5), bias=True).quantize("int4")
    assert race(Scenario(layer, 60, is_ragged=True), 3, 1, 2, CPU, Threads) is None
