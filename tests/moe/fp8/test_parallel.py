"""FP8 activations under `ExpertParallel`: in the simulator, and on symmetric memory's kernels on the CPU."""

from dataclasses import replace

import cuda_on_cpu
import pytest
import symmetric_on_cpu
import torch
from moe_cases import assert_accurate_in_fp8

from sparsemesh import ExpertParallel, MoE, simulate
from sparsemesh.moe.parallel.collectives import transport
from sparsemesh.moe.parallel.symmetric import launches
from sparsemesh.moe.quantized.activations import row_bytes
from sparsemesh.sim import RankError
from sparsemesh.tools.moe.cases import Layer
from sparsemesh.tools.moe.parallel.spread import Scenario, joined

CPU = torch.device("cpu")
LAYER = Layer(136, 40, 1, 2, torch.float16, bias=True, ranks=(3, 5), format="fp8", fp8=True)


def simulated(spread, experts, change=lambda share, rank: share):
    def program():
        parallel = ExpertParallel(experts, waves=2)
        return change(spread.share(parallel.rank), parallel.rank).run(parallel)

    return joined(simulate(program, "h100-8", ranks=len(spread.tokens)).returns)


@pytest.mark.usefixtures("plain_cpu", "dirty_memory")
def test_tokens_and_gradients_leave_packed_and_give_one_devices_values(monkeypatch):
    sent, real = set(), transport.transfer

    def noting(inbound, outbound, exchange, group, back=False):
        sent.add((back, outbound.dtype, 0 if back else outbound.shape[1]))
        return real(inbound, outbound, exchange, group, back)

    monkeypatch.setattr(transport, "transfer", noting)
    spread = Scenario(replace(LAYER, dtype=torch.float64, experts=2), 14, is_ragged=True).spread(3, CPU)
    torch.testing.assert_close(simulated(spread, 6), spread.whole.run(), rtol=1e-6, atol=1e-6)
    assert sent == {(False, torch.uint8, row_bytes(136)), (True, torch.float64, 0)}


@pytest.mark.skipif(torch.cuda.is_available(), reason="the simulator reaches kernels only through the interpreter")
@pytest.mark.usefixtures("dirty_memory")
def test_the_triton_kernels_pack_and_compute_the_chunks():
    spread = Scenario(replace(LAYER, ranks=(0, 0), bias=False), 6).spread(2, CPU)
    assert_accurate_in_fp8(simulated(spread, 2), spread.whole)


@pytest.mark.usefixtures("plain_cpu")
def test_ranks_that_disagree_are_told():
    with pytest.raises(RankError, match="fp8"):
        simulated(Scenario(LAYER, 2).spread(2, CPU), 2, lambda share, rank: replace(share, options={"fp8": rank == 0}))


@pytest.mark.usefixtures("plain_cpu")
def test_the_module_quantizes_its_own_experts():
    x = torch.randn(6, 32, generator=torch.Generator().manual_seed(0))

    def program():
        torch.manual_seed(0)
        layer = MoE(32, 32, 4, 2, parallel=ExpertParallel(4)).quantize("mxfp4", fp8=True)
        whole, state = MoE(32, 32, 4, 2).quantize("mxfp4", fp8=True), layer.state_dict()
        whole.load_state_dict({key: each if "router" in key else each.full_tensor() for key, each in state.items()})
        torch.testing.assert_close(layer(x), whole(x))

    simulate(program, "h100-8", ranks=2)


@pytest.mark.skipif(bool(cuda_on_cpu.why_missing()), reason=str(cuda_on_cpu.why_missing()))
@pytest.mark.usefixtures("plain_cpu", "dirty_memory")
def test_on_symmetric_memory_they_travel_packed_too(monkeypatch):
    symmetric_on_cpu.emulate(monkeypatch.setattr)
    widths, real = set(), launches.fetch
    monkeypatch.setattr(launches, "fetch", lambda *given: widths.add(2 * given[2].shape[1]) or real(*given))
    layer = replace(LAYER, dtype=torch.bfloat16, experts=2)
    spread = Scenario(layer, 30, is_ragged=True).spread(3, CPU)
    ranks = symmetric_on_cpu.Threads(3, layer, 30, CPU, capacity_factor=3, waves=2)
    assert_accurate_in_fp8(joined(ranks.each(lambda rank: spread.share(rank).run(ranks.layer(rank)))), spread.whole)
    assert widths == {row_bytes(136)}
