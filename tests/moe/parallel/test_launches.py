"""What an H100 would be given, planned and compiled without one."""

import pytest
import torch
from symmetric_on_cpu import LateStreams

from sparsemesh.core.backends import why_missing
from sparsemesh.core.devices import TYPICAL_GPUS
from sparsemesh.hopper import launch
from sparsemesh.hopper.compiler import compile_source
from sparsemesh.moe import dispatch
from sparsemesh.moe.api import as_experts
from sparsemesh.moe.configs import to_numbers
from sparsemesh.moe.menu import BACKWARD, FORWARD
from sparsemesh.moe.parallel.symmetric import passes, pool
from sparsemesh.moe.parallel.symmetric.memory import Mapping
from sparsemesh.moe.parallel.symmetric.transport import Symmetric
from sparsemesh.moe.problem import Call, gradients_of, new_routing

pytestmark = pytest.mark.skipif(bool(why_missing()), reason=str(why_missing()))

TRANSFERS = {"announce", "meet", "admit", "stage", "fetch", "send_back", "settle", "collect"}


@pytest.fixture
def planned(monkeypatch):
    """From the ranks and the chunks, rank 0's launches in forward and in backward."""
    found = []
    for module in (dispatch, pool):
        monkeypatch.setattr(module, "gpu_of", lambda device: TYPICAL_GPUS["sm_90"])
    monkeypatch.setattr(dispatch, "kernels_run", lambda *_: True)
    monkeypatch.setattr(passes, "sort_slots", lambda *sizes: [each.zero_() for each in new_routing(*sizes)])
    monkeypatch.setattr(launch, "run", lambda plan, device, *arguments: found.extend(plan(*arguments)))
    monkeypatch.setattr("sparsemesh.moe.backends.hopper.steps.routing_gradient", lambda *_: None)  # It is Triton's.
    monkeypatch.setattr(pool, "streams_of", lambda device: LateStreams())

    def plan(ranks, chunks):
        layout, rows = pool.Layout(ranks, 256, 512, 4), torch.empty(256, 256, dtype=torch.bfloat16)
        own = torch.zeros(layout.places[-1], dtype=torch.uint8)
        transport = Symmetric(None, ranks, own.device, 256, None, chunks, 1)
        transport.pool = pool.Pool(Mapping(own, (own.data_ptr(),) * ranks), layout, 0, 1, transport.found_inf)
        configs = (to_numbers(op.configs["hopper-2x128"]) for op in (FORWARD, BACKWARD))
        experts = as_experts(rows.new_empty(5, 256, 256), rows.new_empty(5, 256, 128))
        needed = gradients_of(experts, True, True, *(each is not None for each in experts.tensors))
        call = Call(*configs, *[rows.dtype] * 3, needed)
        _, kept, note = transport.forward(rows, torch.zeros(256, 4, dtype=torch.int64), rows[:, :4], experts, call)
        forward = len(found)
        transport.backward(rows, kept, note, experts, call)
        return found[:forward], found[forward:], kept.routing.offsets.data_ptr()

    return plan


def outline(launches):
    return " ".join(f"{each.source.path.stem}:{each.blocks}" for each in launches)


def test_gemms_leave_room_for_the_transfers_and_take_their_own_chunk(planned):
    forward, backward, offsets = planned(8, 3)
    assert outline(forward) == (
        "announce:2 meet:1 admit:16 stage:16 fetch:16 fetch:16 up:116 project:116 "
        "up:116 project:116 send_back:16 up:116 project:116 send_back:132 collect:132"
    )
    assert outline(backward).endswith("send_back:16 settle:1 weight_gradient:116 weight_gradient:132 collect:132")
    assert not any(each.early for each in forward + backward)
    gemms = [
        (each.words[0] - offsets, each.words[2], dict(each.source.constants)["CHUNKS"]) for each in forward if each.maps
    ]
    assert gemms == [(4 * chunk, 5, 3) for chunk in (0, 0, 1, 1, 2, 2)]

    sources = {each.source for each in forward + backward if each.source.path.stem in {*TRANSFERS, "project"}}
    assert {source.path.stem for source in sources} > TRANSFERS
    for source in {source.path.stem: source for source in sorted(sources, key=str)}.values():
        assert (compile_source(source).spilled, compile_source(source).serialized) == (0, False), source.path.stem


def test_a_group_of_one_gives_the_gemms_the_whole_gpu(planned):
    forward, backward, _ = planned(1, 3)
    assert "settle" not in outline(backward)
    assert outline(forward) == "announce:2 meet:1 admit:2 up:132 project:132 collect:132"
    assert [each.early for each in forward] == [False, False, False, True, True, False]
