"""Backwards in different orders, and transforms that cannot cross ranks, for every op that talks to other ranks."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import sparsemesh
from sparsemesh import ExpertParallel, SequencePlan, ring_attention, ring_attention_by_head, ring_decode

pytestmark = pytest.mark.usefixtures("plain_cpu")
SAME_ORDER = "in the backward of .* every rank must run the same forwards and backwards"


def _experts(tokens):
    parallel, matrices = ExpertParallel(2 * dist.get_world_size()), (torch.randn(2, 16, 8), torch.randn(2, 8, 8))
    indices = torch.randn(tokens, parallel.num_experts).topk(2).indices
    return lambda x: parallel(x, indices, torch.ones(tokens, 2), *matrices), torch.randn(tokens, 8)


def _ring(attention, tokens):
    plan = SequencePlan(tokens * dist.get_world_size())
    return lambda x: attention(x, x, x, plan, causal=True), torch.randn(1, tokens, 2, 8)


def _unshard(tokens):
    return partial(SequencePlan(tokens * dist.get_world_size()).unshard, dim=0), torch.randn(tokens, 3)


OPS = {
    "experts": _experts,
    "ring": partial(_ring, ring_attention),
    "by head": partial(_ring, ring_attention_by_head),
    "unshard": _unshard,
}
_SELECTIVE = partial(create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.PREFER_RECOMPUTE)


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, f, x):
        ctx.f, ctx.x = f, x.detach().requires_grad_()
        return f(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            return None, *torch.autograd.grad(ctx.f(ctx.x), ctx.x, grad)


WRAPPERS = {
    "the user's own": _Recompute.apply,
    "plain": lambda f, x: f(x),
    "checkpoint": partial(checkpoint, use_reentrant=False),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "selective": partial(checkpoint, use_reentrant=False, context_fn=_SELECTIVE),
}


def _losses(calls, wrap=WRAPPERS["plain"]):
    """Rank 1 makes more autograd nodes than rank 0, as a rank with other work would."""
    leaves = [x.clone().requires_grad_() for _, x in calls]
    inputs = [leaf * 1 if dist.get_rank() else leaf for leaf in leaves]
    return leaves, [wrap(lambda x, f=f: f(x).square(), x).sum() for (f, _), x in zip(calls, inputs, strict=True)]


def _gradients(calls, order, wrap=WRAPPERS["plain"]):
    leaves, losses = _losses(calls, wrap)
    for number in order:
        losses[number].backward()
    return [leaf.grad for leaf in leaves]


def _cross(calls, wrap=WRAPPERS["plain"], message=SAME_ORDER):
    leaves, losses = _losses(calls, wrap)
    with pytest.raises(RuntimeError, match=message):
        losses[dist.get_rank()].backward()
    assert [leaf.grad for leaf in leaves] == [None, None]


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("op", OPS)
def test_crossed_backwards_raise_on_every_rank_and_any_common_order_is_right(op, wrap):
    def program():
        first = OPS[op](4)
        expected = _gradients(calls := [first, OPS[op](6)], (0, 1))
        _cross([first, first], WRAPPERS[wrap])
        # These send different sizes. If the experts' recomputation gets other rows, torch is the first to notice.
        _cross(calls, WRAPPERS[wrap], SAME_ORDER + "|Recomputed values" * (op == "experts"))
        for order in ((0, 1), (1, 0)):
            torch.testing.assert_close(_gradients(calls, order, WRAPPERS[wrap]), expected, rtol=0, atol=0)

    sparsemesh.simulate(program, "h100-8", ranks=2)


@pytest.mark.parametrize("values", [True, False])
def test_the_backwards_of_different_ops_on_one_group(values):
    sparsemesh.simulate(lambda: _cross([OPS["experts"](4), OPS["ring"](4)]), "h100-8", ranks=2, values=values)


def test_a_reentrant_checkpoint_within_another():
    def nested(f, x):
        return checkpoint(partial(WRAPPERS["reentrant"], f), x, use_reentrant=True)

    def program():
        calls = [OPS["ring"](4), OPS["experts"](4)]
        torch.testing.assert_close(_gradients(calls, (1, 0), nested), _gradients(calls, (1, 0)))
        _cross([calls[0]] * 2, WRAPPERS["reentrant"])  # Later steps are checked as before.

    sparsemesh.simulate(program, "h100-8", ranks=2)


class _Module(torch.nn.Module):
    def __init__(self, f):
        super().__init__()
        self.f = f

    def forward(self, x):
        return self.f(x)


def _dual(f, x):
    with forward_ad.dual_level():
        return f(forward_ad.make_dual(x, x))


def _batched(f, x):
    out = f(x := x.clone().requires_grad_())
    return torch.autograd.grad(out, x, out.detach()[None], is_grads_batched=True)


TRANSFORMS = {
    "torch.func's": [
        lambda f, x: torch.func.jvp(f, (x,), (x,)),
        lambda f, x: torch.vmap(f)(x[None]),
        lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
    ],
    "no forward-mode derivative": [_dual],
    "cannot be exported": [lambda f, x: torch.export.export(_Module(f), (x,))],
}


@pytest.mark.parametrize("make", [*OPS.values(), partial(_ring, ring_decode)], ids=[*OPS, "decode"])
def test_transforms_are_refused(make):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        f, x = make(4)
        for message, transforms in TRANSFORMS.items():
            for transform in transforms:
                with pytest.raises(NotImplementedError, match=message):
                    transform(f, x)
        if make in OPS.values():
            with pytest.raises(NotImplementedError, match="no batch of gradients"):
                _batched(f, x)
    finally:
        dist.destroy_process_group()
