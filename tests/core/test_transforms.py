"""Under torch's transforms, each op on one device is right or raises. None loses a derivative in silence."""

from typing import NamedTuple

import pytest
import torch
from sparse_cases import lists, normal
from torch.autograd import forward_ad

import sparsemesh
from sparsemesh.moe import reference as moe_reference
from sparsemesh.sparse import reference as sparse_reference
from sparsemesh.sparse.grouped import reference as grouped_reference
from sparsemesh.tools.check.accuracy import kept_bytes

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")  # vmap loops over an operator


class Call(NamedTuple):
    ours: object
    reference: object
    inputs: list
    """The floating ones, which the two functions take."""


def call_of(name, device):
    def floats(*shapes):
        return [normal(*shape, dtype=torch.float32, device=device, seed=n) / 2 for n, shape in enumerate(shapes)]

    chosen, rows = lists(1, 6, 2, 3, device)[0], lists(1, 3, 5, 9, device)
    teacher = floats((1, 3, 2, 8), (1, 9, 8), (1, 3, 2))
    reference, function, inputs = {
        "fused_moe": (
            moe_reference,
            lambda op, x, *rest: op(x, chosen, *rest),
            floats((6, 16), (6, 2), (3, 16, 16), (3, 16, 8)),
        ),
        "sparse_attention": (
            sparse_reference,
            lambda op, *both: op(*both, rows, value_dim=8, scale=0.3),
            floats((1, 3, 2, 16), (1, 9, 16)),
        ),
        "grouped_sparse_attention": (
            grouped_reference,
            lambda op, *qkv: op(*qkv, rows[:, :, None]),
            floats((1, 3, 2, 16), (1, 9, 1, 16), (1, 9, 1, 16)),
        ),
        "index_scores": (
            sparse_reference,
            lambda op, *given: op(*given, first_pos=9),
            floats((1, 3, 2, 16), (1, 9, 16), (1, 3, 2)),
        ),
        "indexer_loss": (
            sparse_reference,
            lambda op, *given: op(*given, *teacher, rows, scale=0.3),
            floats((1, 3, 2, 16), (1, 9, 16), (1, 3, 2)),
        ),
        "pool_keys": (sparse_reference, lambda op, *given: op(*given), floats((1, 8, 16), (1, 8, 16), (2, 16))),
    }[name]
    ours, theirs = getattr(sparsemesh, name), getattr(reference, name)
    return Call(lambda *given: function(ours, *given), lambda *given: function(theirs, *given), inputs)


WITH_GRADIENT = ["fused_moe", "sparse_attention", "indexer_loss", "grouped_sparse_attention"]
WITHOUT_GRADIENT = ["index_scores", "pool_keys"]


def gradients(function, inputs):
    leaves = [each.detach().requires_grad_() for each in inputs]
    out = function(*leaves)
    return out, *torch.autograd.grad(out.square().sum(), leaves)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@pytest.mark.parametrize("name", WITH_GRADIENT + WITHOUT_GRADIENT)
def test_forward_mode_is_refused_for_a_tangent_on_any_input(device, name):
    ours, _, inputs = call_of(name, device)
    for at, primal in enumerate(inputs):

        def of_one(value, at=at):
            return ours(*inputs[:at], value, *inputs[at + 1 :])

        refused = pytest.raises(NotImplementedError, match=f"{name} has no forward-mode.*reference.{name}")
        with refused:
            torch.func.jvp(of_one, (primal,), (primal,))
        for learns in (False, True):
            with forward_ad.dual_level(), torch.set_grad_enabled(learns), refused:
                of_one(forward_ad.make_dual(primal.detach().requires_grad_(learns), primal))


@pytest.mark.parametrize("name", WITH_GRADIENT)
def test_so_is_a_tangent_that_is_nested_or_that_arrives_in_backward(device, name):
    ours, _, (first, *rest) = call_of(name, device)
    one = first.new_ones(())

    def inner(value):
        return torch.func.jvp(lambda factor: factor * ours(value, *rest), (one,), (one,))[1]

    refused = pytest.raises(NotImplementedError, match="no forward-mode")
    with refused:
        torch.func.jvp(inner, (first,), (first,))
    with refused:
        torch.func.jvp(torch.vmap(lambda value: ours(value, *rest)), (first[None],), (first[None],))
    out = ours(first.requires_grad_(), *rest)
    with forward_ad.dual_level(), refused:
        torch.autograd.grad(out, first, forward_ad.make_dual(out.detach(), out.detach()))


@pytest.mark.parametrize("name", WITH_GRADIENT + WITHOUT_GRADIENT)
def test_forward_mode_passes_by_an_op_that_no_tangent_reaches(device, name):
    ours, reference, inputs = call_of(name, device)
    one = inputs[0].new_ones(())
    assert_close(torch.func.jvp(lambda factor: factor * ours(*inputs), (one,), (one,))[1], reference(*inputs))


@pytest.mark.parametrize("name", WITH_GRADIENT + WITHOUT_GRADIENT)
def test_func_grad_is_refused(device, name):
    ours, _, inputs = call_of(name, device)
    with pytest.raises(NotImplementedError, match=f"{name} has no derivative under torch.func.grad"):
        torch.func.grad(lambda *given: ours(*given).sum())(*inputs)


@pytest.mark.parametrize("name", WITH_GRADIENT)
@pytest.mark.parametrize("mapped", [0, -1], ids=["first", "last"])
def test_vmap_then_backward(device, name, mapped):
    ours, reference, inputs = call_of(name, device)
    inputs[mapped], dims = torch.stack([inputs[mapped], -2 * inputs[mapped]]), [None] * len(inputs)
    dims[mapped] = 0

    def looped(*given):
        slices = ([each if dim is None else each[n] for each, dim in zip(given, dims, strict=True)] for n in range(2))
        return torch.stack([reference(*each) for each in slices])

    assert_close(gradients(torch.vmap(ours, tuple(dims)), inputs), gradients(looped, inputs))


@pytest.mark.parametrize("name", WITH_GRADIENT)
def test_an_exported_op_trains(device, name):
    ours, reference, inputs = call_of(name, device)
    program = torch.export.export(Wrapped(ours), tuple(inputs))
    for each in (program, program.run_decompositions({})):
        assert_close(gradients(each.module(), inputs), gradients(reference, inputs))


@pytest.mark.parametrize("name", WITHOUT_GRADIENT)
def test_the_indexer_carries_no_gradient_however_it_is_called(device, name):
    ours, reference, inputs = call_of(name, device)
    exported = torch.export.export(Wrapped(ours), tuple(inputs)).module()
    leaves = [each.detach().requires_grad_() for each in inputs]
    for found in ours(*leaves), exported(*leaves), torch.vmap(ours)(*(each[None] for each in leaves))[0]:
        assert not found.requires_grad
        assert_close(found, reference(*inputs))


@pytest.mark.parametrize("learns", [False, True], ids=["under-no_grad", "with-grad"])
def test_an_exported_layer_trains_as_the_layer_does_and_keeps_no_more(device, learns):
    layer = sparsemesh.MoE(16, 8, 4, 2, bias=True, device=device)
    x = normal(2, 5, 16, dtype=torch.float32, device=device)
    with torch.set_grad_enabled(learns):
        exported = torch.export.export(layer, (x,)).module()

    def step(module):
        named = dict(module.named_parameters())
        grads = torch.autograd.grad(module(x).square().sum(), list(named.values()))
        return dict(zip(named, grads, strict=True)), kept_bytes(lambda *_: module(x), [x, *named.values()])

    assert_close(step(exported), step(layer))


def test_selection_gives_the_same_indices_under_each_transform(device):
    q, keys, weights = call_of("index_scores", device).inputs

    def choose(q):
        scores = q.flatten(2)
        return torch.cat(
            [
                sparsemesh.select_keys(q, keys, weights, 2, first_pos=9),
                sparsemesh.select_topk(scores, 3),
                sparsemesh.select_pools(scores, 2, pool=2, first_pos=70),
            ],
            -1,
        )

    expected, both = choose(q), torch.stack([q, -q]).requires_grad_()
    assert torch.equal(torch.vmap(choose)(both), torch.stack([expected, choose(-q)]))
    assert torch.equal(torch.export.export(Wrapped(choose), (q,)).module()(both[0]), expected)
    assert torch.equal(torch.func.jvp(lambda q: (q, choose(q)), (q,), (q,), has_aux=True)[2], expected)
