"""The routing sort against `torch.sort`."""

from functools import partial

import cuda_on_cpu
import pytest
import torch
from moe_cases import KERNEL_DEVICE

from sparsemesh.core.devices import gpu_of
from sparsemesh.hopper import launch
from sparsemesh.moe.backends import torch as plain
from sparsemesh.moe.backends.hopper import sort
from sparsemesh.moe.backends.hopper.gemms import Layer
from sparsemesh.moe.backends.triton import routing
from sparsemesh.moe.backends.triton.gemm import schedule_rows
from sparsemesh.moe.problem import Routing, new_routing

pytestmark = pytest.mark.usefixtures("dirty_memory")


def on_hopper(indices, out):
    """sort.cu, on the GPU or on the emulator."""

    def plan(indices, offsets, slot_of_row, row_of_slot, zeros):
        return [sort.sort(Layer(None, slot_of_row, row_of_slot, 0, offsets), indices, zeros)]

    zeros = out.offsets.new_ones(3)
    run = launch.run if indices.is_cuda else partial(cuda_on_cpu.run, 0)
    run(plan, indices.device, *launch.views(indices, *out, zeros[:2]))
    assert zeros.tolist() == [0, 0, 1]


CAN_RUN_HOPPER = (
    gpu_of(torch.device(KERNEL_DEVICE)).arch == 90 if KERNEL_DEVICE != "cpu" else not cuda_on_cpu.why_missing()
)
SIZES = [(1, 1, 1), (129, 2, 32), (3, 7, 300), (512, 2, 7), (513, 2, 127), (210, 5, 128), (150, 7, 300), (66000, 2, 3)]
HOPPER_SIZES = [(1, 1, 1), (3, 7, 300), (129, 2, 32), (4097, 2, 5), (32768, 2, 2)] * CAN_RUN_HOPPER


@pytest.mark.parametrize(
    ("sort_slots", "tokens", "top_k", "experts"),
    [*((routing.sort_slots, *each) for each in SIZES), *((on_hopper, *each) for each in HOPPER_SIZES)],
)
def test_the_sort_is_stable_and_complete(sort_slots, tokens, top_k, experts):
    generator = torch.Generator().manual_seed(0)
    indices = torch.randint(-1, experts + 1, (tokens, top_k), generator=generator).to(KERNEL_DEVICE)
    ours, expected = (new_routing(indices, experts, indices.numel()) for _ in range(2))
    sort_slots(indices, ours)
    plain.sort_slots(indices, expected)
    routed = expected.offsets[-1]
    assert routed == ((indices >= 0) & (indices < experts)).sum()
    assert torch.equal(ours.offsets, expected.offsets)
    assert torch.equal(ours.row_of_slot, expected.row_of_slot)
    assert torch.equal(ours.slot_of_row[:routed], expected.slot_of_row[:routed])


@pytest.mark.parametrize("counts", [[0, 0], [1] * 200, [17] * 5, [0, 16, 0, 2100, 15]], ids=lambda c: str(c[:5]))
def test_the_schedule_covers_each_row_once_and_fits_its_table(counts):
    offsets = torch.tensor([0, *counts]).cumsum(0).tolist()
    on_device = torch.tensor(offsets, dtype=torch.int32, device=KERNEL_DEVICE)
    schedule = schedule_rows(Routing(on_device, torch.empty(offsets[-1]), None), 16)
    expected = [[e, row, offsets[e + 1]] for e in range(len(counts)) for row in range(offsets[e], offsets[e + 1], 16)]
    assert schedule.table[0] == len(expected) <= schedule.most_blocks
    assert schedule.table[1:].view(-1, 3)[: len(expected)].tolist() == expected
