"""What the simulator charges for quantized experts."""

import pytest
import torch
from tables import row, write

from sparsemesh import ExpertParallel, QuantizedWeight, fused_moe, simulate
from sparsemesh.moe.menu import BACKWARD, FORWARD
from sparsemesh.tools.moe.cases import Layer

pytestmark = pytest.mark.usefixtures("plain_cpu")
WIDTH, INNER, EXPERTS, TOKENS = 2048, 1024, 4, 8
WEIGHTS = 3 * WIDTH * INNER * EXPERTS
BYTES_EACH = {"fp8": 1 + 4 / 128**2, "mxfp4": 1 / 2 + 1 / 32, "int4": 1 / 2 + 2 / 32, "nf4": 1 / 2 + 4 / 64}


def run(format, ranks=1, topology="h100-8", layer=lambda: fused_moe):
    """Every token takes every expert of its rank's, and only x learns."""
    like = Layer(WIDTH, INNER, EXPERTS, EXPERTS, format=format).parameters(torch.device("meta"))

    def new(tensor):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda")

    def program():
        made = {n: QuantizedWeight(new(w.data), new(w.scales), format) if format else new(w) for n, w in like.items()}
        x = torch.empty(TOKENS, WIDTH, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        indices = torch.arange(EXPERTS * ranks, device="cuda").repeat(TOKENS, 1)
        layer()(x, indices, x.new_empty(indices.shape), made["gate_up"], made["down"]).sum().backward()

    return simulate(program, topology, ranks=ranks, values=False)


def passes(result):
    return [op for op in result.op_log if op.rank == 0 and op.op.startswith(("moe_", "chunk_")) and op.bytes]


@pytest.mark.parametrize("format", BYTES_EACH)
def test_both_passes_read_the_packed_bytes_and_make_no_copy(format):
    plain, packed = run(""), run(format)
    spared = WEIGHTS * (2 - BYTES_EACH[format])
    assert [a.bytes - b.bytes for a, b in zip(passes(plain), passes(packed), strict=True)] == [spared] * 2
    assert plain.peak_memory[0] - packed.peak_memory[0] == pytest.approx(spared, abs=2048)


def test_the_chunks_of_expert_parallelism_do_too():
    plain, packed = (run(each, 2, layer=lambda: ExpertParallel(2 * EXPERTS, waves=1)) for each in ("", "int4"))
    spared = WEIGHTS * (2 - BYTES_EACH["int4"])
    assert [a.bytes - b.bytes for a, b in zip(passes(plain), passes(packed), strict=True)] == [spared] * 2
    assert plain.peak_memory[0] - packed.peak_memory[0] == pytest.approx(spared, abs=2048)


def test_a_formats_own_row_gives_its_time(tuning_dir):
    shape = Layer(WIDTH, INNER, EXPERTS, EXPERTS, format="mxfp4").shape(TOKENS)
    for op in (FORWARD, BACKWARD):
        write(tuning_dir, row(shape, "hopper-16"), op=op)
    assert [op.end - op.start for op in passes(run("mxfp4"))] == pytest.approx([1.5e-3] * 2, rel=1e-3)
