"""Convolutions and recurrences over a sharded sequence, against each document alone on one device."""

from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import conv1d, pad

import sparsemesh
from sparsemesh import SequencePlan
from sparsemesh.ring.convolution import with_halo
from sparsemesh.ring.recurrence import by_heads

pytestmark = pytest.mark.usefixtures("plain_cpu")
LAYOUTS = [(0, 7), (0, 40), (0, 1, 2, 31, 33, 40)]
"""The first has spans that are shorter than the convolution's reach."""


def _draw(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes]


def _with_gradients(function, tensors, upstream):
    leaves = [each.clone().requires_grad_() for each in tensors]
    out = function(*leaves)
    return [out.detach(), *torch.autograd.grad((out * upstream).sum(), leaves)]


def _assert_as_on_one_device(ranks, whole, sharded, *widths):
    """Tensors are `[2, tokens, *width]`, and the result is like the first."""

    def program():
        for bounds in LAYOUTS:
            upstream, *tensors = _draw(*((2, bounds[-1], *width) for width in (widths[0], *widths)))
            plan = SequencePlan(bounds[-1], cu_seqlens=bounds if len(bounds) > 2 else None)

            def alone(*given, bounds=bounds):
                return torch.cat([whole(*(x[:, start:stop] for x in given)) for start, stop in pairwise(bounds)], 1)

            shards = [plan.shard(each, 1) for each in tensors]
            found = _with_gradients(lambda *x, plan=plan: sharded(plan, *x), shards, plan.shard(upstream, 1))
            expected = [plan.shard(each, 1) for each in _with_gradients(alone, tensors, upstream)]
            torch.testing.assert_close(found, expected)
        return dist.get_rank()

    assert sparsemesh.simulate(program, "h100-8", ranks=ranks).returns == list(range(ranks))


@pytest.mark.parametrize("ranks", [1, 5])
def test_a_convolution(ranks):
    def convolve(x):
        return conv1d(pad(x.mT, (3, 0)), *_draw((3, 1, 4)), groups=3).mT.tanh()

    _assert_as_on_one_device(ranks, convolve, lambda plan, x: with_halo(convolve, plan, x, 3), (3,))


@pytest.mark.parametrize(
    ("ranks", "heads", "shared"),
    [(2, 4, 2), (2, 4, 1), (3, 4, 2), (3, 2, 2)],
    ids=["groups stay whole", "one group goes to all", "heads that do not divide", "more ranks than heads"],
)
def test_a_recurrence(ranks, heads, shared):
    def recur(own, values, keys, gates):
        keys = keys.repeat_interleave(values.shape[2] // keys.shape[2], 2)
        return (values * keys * gates[..., None]).cumsum(1).tanh() * torch.arange(1, heads + 1)[own, None]

    widths = (heads, 3), (shared, 3), (heads,)
    _assert_as_on_one_device(
        ranks, lambda *x: recur(slice(None), *x), lambda plan, *x: by_heads(recur, plan, *x, like=0), *widths
    )
