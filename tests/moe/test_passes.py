"""The one sequence of steps: when its temporaries go, and on tokens that come already sorted."""

import weakref

import pytest
import torch
from moe_cases import assert_accurate, make_case

from sparsemesh.moe import dispatch, passes, reference
from sparsemesh.moe.backends.interface import Backend
from sparsemesh.moe.menu import BACKWARD, FORWARD
from sparsemesh.moe.problem import WHOLE, Routing, gradients_of, new_routing
from sparsemesh.moe.weights import ARGUMENTS, new_gradient, unflatten


def everything(case):
    """Buffers for all the gradients, and that they are needed."""
    x, weights, experts = case.arguments()
    tensors = x, weights, *experts.tensors
    grads = gradients_of(experts, *(each if each is None else new_gradient(each) for each in tensors))
    return grads, gradients_of(experts, *(each is not None for each in tensors))


@pytest.mark.parametrize("layout", [{}, {"pair": True, "bias": True}, {"activation": "gpt_oss", "interleaved": True}])
def test_experts_pass_through_an_operator_whole(layout):
    experts = make_case(device="meta", **layout).arguments()[2]
    flat = experts.flatten()
    assert len(flat) == len(ARGUMENTS)
    again = unflatten(*flat)
    assert all(one is other for one, other in zip(again.tensors, experts.tensors, strict=True))
    assert (again.activation, again.interleaved) == (experts.activation, experts.interleaved)


@pytest.mark.usefixtures("dirty_memory")
def test_tokens_that_come_sorted_need_no_sort_and_no_sum(device):
    case = make_case(top_k=1, device=device, bias=True)
    case.indices = case.indices.sort(0).values
    case.tensors["weights"].fill_(1)
    (x, weights, experts), rows = case.arguments(), torch.arange(len(case.indices), dtype=torch.int32, device=device)
    counts = case.indices.flatten().bincount(minlength=experts.sizes[0])
    routing = Routing(torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int(), rows, rows[:, None])

    pre, (grads, needed) = x.new_empty(len(x), experts.pre_width), everything(case)
    out = dispatch.run(FORWARD, lambda on: passes.forward(on, x, pre), experts, routing, [])
    by_row, grads = passes.new_row_gradients(pre, experts, needed, with_x=True), grads._replace(x=None, weights=None)
    arguments = case.upstream, x, weights, pre, grads, by_row
    dispatch.run(BACKWARD, lambda on: passes.backward(on, *arguments), experts, routing, [])

    ours = {"out": out, "x": by_row.x}
    for name in ("gate_up", "down"):
        matrix = getattr(grads.experts, name)
        ours |= {name: matrix.values, f"{name}_bias": matrix.bias}
    assert_accurate(ours, case.run(reference.fused_moe), case.double().run(reference.fused_moe))


class Watcher(Backend):
    """It copies what it gathers, computes nothing, and notes at each step the widths of the rows that are alive."""

    def __init__(self, case):
        experts = case.arguments()[2]
        super().__init__(experts, new_routing(case.indices, experts.sizes[0], case.indices.numel()), WHOLE)
        self.seen, self.alive = weakref.WeakValueDictionary(), []

    def gather(self, tokens, **options):
        return tokens.new_empty(len(self.routing.slot_of_row), tokens.shape[1])

    def _note(self, *operands):
        rows = (each for each in operands if each is not None and len(each) == len(self.routing.slot_of_row))
        self.seen |= {id(each): each for each in rows}
        self.alive.append(sorted(each.shape[1] for each in self.seen.values()))

    sort = up = down = combine = activation_backward = input_gradient = weight_gradient = bias_gradient = _note
    shrink = factor_gradient = _note


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_each_temporary_goes_before_the_next_large_one_comes(dtype):
    case = make_case(width=64, inner=48, device="meta", dtype=dtype)
    (x, weights, _), forward, backward = case.arguments(), Watcher(case), Watcher(case)
    passes.sorted_forward(forward, x, case.indices, weights, None)
    assert forward.alive == [[], [48, 64], [48, 64], [64]]
    passes.backward(backward, case.upstream, x, weights, x.new_empty(case.indices.numel(), 96), *everything(case))
    assert backward.alive == [[48, 64, 96, 96]] * 2 + [[64, 96, 96]] * 3
