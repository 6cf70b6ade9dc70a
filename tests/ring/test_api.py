"""The plan's helpers, what is refused, and how the op sits in torch."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import sparsemesh
from sparsemesh import SequencePlan, ring_attention, ring_attention_by_head, ring_decode
from sparsemesh.core import graphs
from sparsemesh.ring import operators, reference
from sparsemesh.ring.blocks import OPEN
from sparsemesh.tools.check.accuracy import kept_bytes

pytestmark = pytest.mark.usefixtures("plain_cpu")


def _on(ranks, program):
    return sparsemesh.simulate(program, "h100-8", ranks=ranks)


def _x(tokens=4, heads=2, dim=8, **options):
    return torch.randn(1, tokens, heads, dim, **options)


def test_shards_are_a_zigzag_and_positions_start_anew_in_each_document():
    def program():
        plain, packed = SequencePlan(9), SequencePlan(9, cu_seqlens=torch.tensor([0, 4, 4, 9], dtype=torch.int32))
        x, step = torch.arange(18).view(2, 9), packed.extend(2)
        assert torch.equal(packed.unshard(packed.shard(x, -1), -1), x)
        assert packed.unshard(packed.positions, 0).tolist() == [0, 1, 2, 3, 0, 1, 2, 3, 4]
        assert step.unshard(step.positions, 0).tolist() == [5, 6]
        return plain.shard(x, 1)[0].tolist(), plain.positions.tolist(), plain.sizes

    assert _on(2, program).returns == [([0, 1, 6, 7, 8],) * 2 + ((5, 4),), ([2, 3, 4, 5],) * 2 + ((5, 4),)]


def test_the_gradient_of_unshard_is_the_sum_over_ranks():
    def program():
        plan, weights = SequencePlan(7), torch.arange(14.0).view(2, 7)
        own = plan.shard(torch.zeros(2, 7), 1).requires_grad_()
        (plan.unshard(own, 1) * weights * (1 + dist.get_rank())).sum().backward()
        return torch.equal(own.grad, plan.shard(weights * 6, 1))

    assert all(_on(3, program).returns)


def test_unshard_refuses_plans_that_differ_and_a_second_derivative():
    def program():
        with pytest.raises(ValueError, match="disagree on the hash of the plan's length and cu_seqlens"):
            SequencePlan(8, cu_seqlens=[0, 1 + 4 * dist.get_rank(), 8]).unshard(_x(), 1)
        x = _x(requires_grad=True)
        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.autograd.grad(SequencePlan(8).unshard(x, 1).square().sum(), x, create_graph=True)

    _on(2, program)


def test_a_first_call_in_a_graph_says_to_call_once_before(monkeypatch):
    def refused(work):
        with monkeypatch.context() as patch:
            patch.setattr(graphs, "is_capturing", lambda device: True)
            with pytest.raises(RuntimeError, match="for the first time in a CUDA graph; run it once before"):
                work()
        return work()

    def program():
        plan, x = SequencePlan(4), _x(requires_grad=True)
        refused(lambda: plan.positions)
        refused(lambda: plan.unshard(x, 1))
        out = refused(lambda: ring_attention(x, x, x, plan))
        refused(out.sum().backward)
        monkeypatch.setattr(graphs, "is_capturing", lambda device: True)
        return torch.autograd.grad(ring_attention(x, x, x, plan).sum(), x)[0], x.grad

    torch.testing.assert_close(*_on(1, program).returns[0])


def test_two_rings_of_a_mesh_with_a_scale_and_checkpointing(monkeypatch):
    monkeypatch.setattr("sparsemesh.ring.backends.torch._SCORES_AT_ONCE", 20)

    def program():
        mesh = init_device_mesh("cpu", (3, 2), mesh_dim_names=("cp", "dp"))
        torch.manual_seed(mesh["dp"].get_local_rank())
        plan, x = SequencePlan(23, group=mesh["cp"]), _x(23, dtype=torch.float64, requires_grad=True)
        truth = reference.attention(x, x, x, reference.visible(torch.arange(23), 23, window=9), scale=0.7)
        own = plan.shard(x, 1)
        out = checkpoint(ring_attention, own, own, own, plan, window=9, scale=0.7, use_reentrant=False)
        ours = [plan.unshard(each, 1) for each in (out, *torch.autograd.grad(out.sum(), own))]
        torch.testing.assert_close(ours, [truth, *torch.autograd.grad(truth.sum(), x)])
        return float(truth.detach().sum())

    assert len(set(_on(6, program).returns)) == 2


def test_a_blocks_gradients_are_accurate_where_the_logits_are_in_the_thousands():
    """As in pretrained Granite's first layer. All keys share a large part, which cancels in the gradient of q."""
    torch.manual_seed(0)
    shared = 12 * torch.randn(1, 1, 2, 64)
    q, k, v, upstream = (torch.randn(1, 48, 2, 64) for _ in range(4))
    q, k = 4 * shared + q / 8, shared + k / 4

    def gradient(attend, *inputs):
        leaves = [each.clone().requires_grad_() for each in inputs[:3]]
        return torch.autograd.grad(attend(*leaves), leaves[0], inputs[3])[0]

    def plain(q, k, v):
        scores = (q.transpose(1, 2) @ k.permute(0, 2, 3, 1) / 8).masked_fill(torch.ones(48, 48).triu(1) > 0, -torch.inf)
        return (scores.softmax(-1) @ v.transpose(1, 2)).transpose(1, 2)

    def program():
        plan = SequencePlan(48)
        shards = (plan.shard(each, 1) for each in (q, k, v, upstream))
        return plan.unshard(gradient(lambda *qkv: ring_attention(*qkv, plan, causal=True), *shards), 1)

    exact = gradient(plain, *(each.double() for each in (q, k, v, upstream)))
    ours, theirs = _on(1, program).returns[0], gradient(plain, q, k, v, upstream)
    assert (ours - exact).norm() <= 2 * (theirs - exact).norm()


def test_autocast_what_is_kept_and_no_second_derivative():
    def program():
        plan, x = SequencePlan(8), _x(requires_grad=True)
        assert kept_bytes(lambda x: ring_attention(x, x, x, plan), [x]) == x.nbytes + 4 * 2 * 4
        with torch.autocast("cpu", torch.bfloat16):
            out = ring_attention(x, x.half(), x, plan)
        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.autograd.grad(out.sum(), x, create_graph=True)
        return out.dtype

    assert _on(2, program).returns == [torch.bfloat16] * 2


def test_a_compiled_function_runs_it_between_two_graphs():
    traced, x = [], _x(requires_grad=True)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        plan = SequencePlan(4)

        def layer(x):
            return ring_attention(x.sin(), x, x, plan, causal=True).cos()

        compiled = torch.compile(layer, backend=lambda graph, _: traced.append(graph) or graph)
        torch.testing.assert_close(*([(y := f(x)), *torch.autograd.grad(y.sum(), x)] for f in (compiled, layer)))
    finally:
        dist.destroy_process_group()
    assert len(traced) == 2


def test_the_operators_fakes_match_their_results():
    block = _x(5, 4), _x(6), _x(6, dim=3), 2, OPEN, [], False, 0.5
    out, lse = operators.block_forward(*block)
    calls = {
        operators.block_forward: block,
        operators.block_backward: (out, out, lse, *block),
        operators.merge: ([out, out], [lse, lse], [0, 1], out.clone(), lse.clone(), 1, 3),
    }
    for op, call in calls.items():
        assert set(torch.library.opcheck(op, call, test_utils=("test_schema", "test_faketensor")).values()) == {
            "SUCCESS"
        }


MISTAKES = {
    "length must be from 1": lambda plan: SequencePlan(0),
    "length must be an int": lambda plan: SequencePlan(8.0),
    "cu_seqlens must rise from 0 to length=8": lambda plan: SequencePlan(8, cu_seqlens=[0, 5, 3, 8]),
    r"got \[3, 5\]": lambda plan: SequencePlan(8, cu_seqlens=[3, 5]),
    "cu_seqlens must be integers": lambda plan: SequencePlan(8, cu_seqlens=torch.tensor([[0, 8]])),
    "x has 4 tokens along dim 1, but the plan covers 8": lambda plan: plan.shard(_x(), 1),
    "x has 8 tokens along dim 1, but this rank's shard has 4": lambda plan: plan.unshard(_x(8), 1),
    "dim must be from -4 to 3": lambda plan: plan.shard(_x(8), 4),
    "count must be from 1": lambda plan: plan.extend(0),
    "q has 8 tokens, but the plan gives rank . 4": lambda plan: ring_attention(_x(8), _x(), _x(), plan),
    "k has 3 tokens": lambda plan: ring_attention(_x(), _x(3), _x(3), plan),
    r"v must be \[batch=1, tokens=4": lambda plan: ring_attention(_x(), _x(), _x(3), plan),
    "k must be .*dim=8": lambda plan: ring_attention(_x(), _x(dim=4), _x(), plan),
    "no multiple of k's 2": lambda plan: ring_attention(_x(heads=3), _x(), _x(), plan),
    "may be empty": lambda plan: ring_attention(_x(), _x(heads=0), _x(heads=0), plan),
    "v must be torch.float32 like q": lambda plan: ring_attention(_x(), _x(), _x().half(), plan),
    "plan must be a SequencePlan": lambda plan: ring_attention(_x(), _x(), _x(), None),
    "causal must be True or False": lambda plan: ring_attention(_x(), _x(), _x(), plan, causal=1),
    "window must be from 1": lambda plan: ring_attention(_x(), _x(), _x(), plan, window=0),
    "scale must be positive": lambda plan: ring_attention(_x(), _x(), _x(), plan, scale=-1),
    r"sinks must be \[heads=2\]": lambda plan: ring_attention(_x(), _x(), _x(), plan, sinks=torch.zeros(1)),
    "give the last 1 to 8": lambda plan: ring_attention_by_head(_x(9), _x(), _x(), plan),
    "ring_decode has no gradient": lambda plan: ring_decode(_x(requires_grad=True), _x(), _x(), plan),
}


def test_a_mistake_is_refused_before_anything_is_sent():
    def program():
        for message, mistake in MISTAKES.items():
            with pytest.raises((TypeError, ValueError), match=message):
                mistake(SequencePlan(8))

    assert not [op for op in _on(2, program).op_log if op.kind == "communication"]


def test_ranks_that_disagree_all_say_so_and_ranks_that_agree_ask_once():
    def program():
        rank, x, plan = dist.get_rank(), _x(), SequencePlan(12)
        with pytest.raises(ValueError, match="disagree on window: rank 0 of the group has 3, and rank 2 has 4"):
            ring_attention(x, x, x, plan, window=3 + (rank == 2))
        with pytest.raises(ValueError, match="disagree on the hash of the plan's length and cu_seqlens"):
            ring_attention(x, x, x, SequencePlan(12, cu_seqlens=[0, 1 + rank, 12]))
        for _ in range(3):
            ring_attention(x, x, x, plan)

    assert sum(op.op == "all_gather" and op.rank == 0 for op in _on(3, program).op_log) == 3
