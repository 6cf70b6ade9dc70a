"""The Hopper kernels of scoring and attention: on an sm_90 GPU, or else their source on the CPU."""

from functools import cache, partial
from itertools import count

import cuda_on_cpu
import pytest
import torch
from sparse_cases import (
    assert_attention_right,
    assert_right_at_large_logits,
    assert_scores_right,
    attention_results,
    in_pages,
    lists,
    normal,
)

from sparsemesh import index_scores, sparse_attention
from sparsemesh.hopper import launch
from sparsemesh.sparse import dispatch, reference
from sparsemesh.sparse.backends.hopper import attention as attention_plans
from sparsemesh.sparse.backends.hopper import backward as backward_plans
from sparsemesh.sparse.backends.hopper import scoring as scoring_plans
from sparsemesh.sparse.menu import ATTEND, GRADIENT, SCORE
from sparsemesh.sparse.problem import Scales
from sparsemesh.tools.sparse.cases import ScoreProblem
from sparsemesh.tools.sparse.fp8_cases import FP8ScoreProblem

ON_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
DEVICE = "cuda" if ON_HOPPER else "cpu"
WHOLE, SPLIT = {"hopper": True, "resident": 0}, {"hopper": True, "resident": 1}
FUSED, PAIRED = ["fused_gradients", "unshuffle"], ["probabilities", "gradients"]


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """The plans that were launched. On the CPU the GPU has three SMs."""
    if not ON_HOPPER and (reason := "needs sm_90" if torch.cuda.is_available() else cuda_on_cpu.why_missing()):
        pytest.skip(reason)
    seeds, seen, on_gpu = count(), [], launch.run

    def run(plan, device, *arguments):
        seen.extend(plan(*arguments))
        on_gpu(plan, device, *arguments) if ON_HOPPER else cuda_on_cpu.run(next(seeds), plan, device, *arguments)

    monkeypatch.setattr(launch, "run", run)
    monkeypatch.setattr("sparsemesh.core.backends.path_on", lambda device: cuda_on_cpu.PATH)
    monkeypatch.setattr(dispatch, "hopper_runs", lambda op, gpu: True)
    return seen


def attention(batch, queries, heads, dim, tokens, k, dtype):
    q, kv = (
        normal(*shape, dtype=dtype, device=DEVICE) for shape in ((batch, queries, heads, dim), (batch, tokens, dim))
    )
    return q, kv, lists(batch, queries, k, tokens, DEVICE)


def scoring(batch, queries, heads, dim, keys, dtype):
    q, rows = (
        normal(*shape, dtype=dtype, device=DEVICE) for shape in ((batch, queries, heads, dim), (batch, keys, dim))
    )
    return q, rows, normal(batch, queries, heads, dtype=torch.float32, device=DEVICE)


def test_attention_of_more_items_than_blocks_with_ragged_heads_and_empty_tiles(force, launches):
    force(ATTEND, WHOLE)
    q, kv, indices = attention(2, 2, 70, 576, 90, 150, torch.bfloat16)
    indices[1, 0, 48:96] = indices[1, 1, :140] = -1
    kv[:, 7] = torch.nan
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    found = assert_attention_right(q, kv, torch.where(indices == 7, -1, indices), backward=False, value_dim=512)
    assert [found[name][0, 1].unique().tolist() for name in ("out", "lse")] == [[0], [-99]]
    assert len(launches) == 1


def test_attention_of_a_split_list_in_pages(force, launches):
    force(ATTEND, SPLIT)
    q, kv, indices = attention(1, 1, 16, 512, 120, 530, torch.float16)
    pages, table = in_pages(kv, 12)
    table[0, 1], table[0, 5] = -1, len(pages)
    indices = indices.long()
    indices[0, 0, :2] = torch.tensor([2**32 + 3, -(2**32) + 3])
    assert_attention_right(q, pages, indices, backward=False, value_dim=512, page_table=table.long())
    assert launches[0].blocks >= 3
    assert sparse_attention(8e3 * q, 8e3 * kv, indices, value_dim=512, scale=0.3).isfinite().all()


@pytest.mark.parametrize(("heads", "kernels"), [(70, PAIRED * 2), (40, FUSED)], ids=["in chunks", "fused"])
def test_gradients_of_more_items_than_sms_with_ragged_heads_and_empty_tiles(
    force, launches, monkeypatch, heads, kernels
):
    force(ATTEND, WHOLE)
    force(GRADIENT, "hopper")
    monkeypatch.setattr(backward_plans, "SCRATCH_BYTES", 3 * 4 * 2**15)
    q, kv, indices = attention(2, 2, heads, 576, 90, 200, torch.bfloat16)
    indices[1, 0, 64:128] = indices[1, 1, :190] = -1
    kv[:, 7] = torch.nan
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    found = assert_attention_right(q, kv, torch.where(indices == 7, -1, indices), value_dim=512)
    assert not found["dq"][0, 1].any()
    assert not found["dkv"][:, 7].any()
    assert [each.source.path.stem for each in launches] == ["attend", *kernels]


def test_a_last_wave_splits_its_lists_and_dq_repeats(force, launches, monkeypatch):
    """Of the first query's four splits, the second has no key at all."""
    force(ATTEND, WHOLE)
    force(GRADIENT, "hopper")
    real = backward_plans.attend_backward
    monkeypatch.setattr(backward_plans, "attend_backward", lambda *given: real(*given[:2], given[2]._replace(sms=8)))
    q, kv, indices = attention(1, 2, 40, 576, 700, 520, torch.bfloat16)
    indices[0, 0, 64:128] = indices[0, 0, 320:384] = -1
    found = assert_attention_right(q, kv + 2, indices, value_dim=512)
    assert launches[1].blocks == 8
    assert torch.equal(assert_attention_right(q, kv + 2, indices, value_dim=512)["dq"], found["dq"])


@pytest.mark.parametrize("heads", [128, 130])
def test_gradients_in_pages(force, launches, heads):
    force(ATTEND, WHOLE)
    force(GRADIENT, "hopper")
    q, kv, indices = attention(1, 1, heads, 512, 120, 200, torch.float16)
    pages, table = in_pages(kv, 12)
    table[0, 1], table[0, 5] = -1, len(pages)
    assert_attention_right(q, pages, indices.long(), value_dim=512, page_table=table.long())
    assert len(launches) == 3

    def grad_q(attend, q, kv):
        out = attend(q.requires_grad_(), kv.requires_grad_(), indices, value_dim=512, scale=2**-10)
        return torch.autograd.grad(out, q, torch.full_like(out, 2**-7))[0]

    # Scaled before they are rounded, the gradients of the logits would be subnormal.
    exact = grad_q(reference.sparse_attention, q.double(), kv.double())
    assert (grad_q(sparse_attention, q, kv) - exact).norm() < 0.004 * exact.norm()


@pytest.mark.parametrize(
    ("heads", "dtype", "size"), [(40, torch.bfloat16, 1e5), (70, torch.bfloat16, 1e5), (8, torch.float16, 1e3)], ids=str
)
def test_gradients_at_huge_logits(force, launches, heads, dtype, size):
    force(ATTEND, WHOLE)
    force(GRADIENT, "hopper")
    q, kv, indices = attention(1, 1, heads, 576, 90, 150, dtype)
    indices[0, 0, :64] = -1
    assert_right_at_large_logits(size * q, size * kv, indices, 0.04, value_dim=512)
    assert [each.source.path.stem for each in launches] == ["attend", *(PAIRED if heads > 64 else FUSED)]


@pytest.mark.parametrize("heads", [40, 70])
def test_one_head_with_large_logits_leaves_the_other_heads_and_items_accurate(force, heads):
    force(ATTEND, WHOLE)
    force(GRADIENT, "hopper")
    q, kv, indices = attention(1, 4, heads, 576, 90, 70, torch.bfloat16)
    q[0, 0, 35] *= 300
    found, truth = (
        attention_results(attend, *both, indices, True, value_dim=512, scale=0.04)["dq"]
        for attend, both in ((sparse_attention, (q, kv)), (reference.sparse_attention, (q.double(), kv.double())))
    )
    assert ((found - truth).norm(dim=3) <= 0.02 * truth.norm(dim=3)).all()


@pytest.mark.parametrize("heads", [40, 70])
def test_a_gradient_that_is_not_finite_spoils_only_its_own_head_of_dq(force, heads):
    force(ATTEND, WHOLE)
    force(GRADIENT, "hopper")
    q, kv, indices = attention(1, 1, heads, 576, 90, 70, torch.bfloat16)
    out = sparse_attention(q.requires_grad_(), kv.requires_grad_(), indices, value_dim=512, scale=0.04)
    grad_out = torch.ones_like(out)
    grad_out[0, 0, 3, 0] = torch.inf
    grad_q, _ = torch.autograd.grad(out, (q, kv), grad_out)
    assert (~grad_q[0, 0].isfinite().all(1)).nonzero().tolist() == [[3]]


def test_scores_of_a_causal_prefill_with_ragged_ends(force, launches):
    force(SCORE, "hopper-4")
    q, keys, weights = scoring(2, 6, 64, 128, 200, torch.bfloat16)
    keys[0, 131:] = torch.nan
    overlapping = normal(17 + 64, device=DEVICE).double().unfold(0, 64, 1)[:12].unflatten(0, (2, 6))
    assert_scores_right(q, keys, overlapping, first_pos=125)
    assert_scores_right(q, keys, weights, first_pos=torch.tensor([-5, 2**31 - 1], dtype=torch.int32, device=DEVICE))
    assert len(launches) == 2


def test_scores_of_a_decode_step_in_pages(force, launches):
    force(SCORE, "hopper-1")
    q, keys, weights = scoring(1, 1, 8, 64, 128 * 60, torch.float16)
    pages, table = in_pages(keys, 128)
    table[0, 3], table[0, 52] = -1, len(pages)
    position = torch.tensor([3 * 7000], device=DEVICE)
    assert_scores_right(q, pages, weights.half(), first_pos=position, pool=3, page_table=table)
    assert launches[0].blocks >= 3


FP8_CALLS = {
    "a model's cache": ("hopper-4", ScoreProblem(2, 5, 200, 64, (130, -2)), True),
    "pools in pages": ("hopper-8", ScoreProblem(1, 9, 384, 8, (1100,), dim=64, pool=3, page=128), False),
    "more queries than fit": ("hopper-8", ScoreProblem(1, 3, 1, 72, 0, dim=64), False),
}


@pytest.mark.parametrize(("config", "sizes", "packed"), FP8_CALLS.values(), ids=FP8_CALLS)
def test_scores_in_fp8(force, launches, config, sizes, packed):
    force(SCORE, config)
    problem = FP8ScoreProblem(sizes, packed)
    inputs = problem.inputs(torch.device(DEVICE))
    (q, (keys, table), weights, positions, first_pos, pool, scale), truth = inputs.call, problem.truth(inputs)
    scales = inputs.scales if packed else Scales(*(each.mT.contiguous().mT for each in inputs.scales))
    if packed:
        keys.view(torch.uint8)[0, 135:], scales.keys[0, 135:] = 127, torch.nan
    options = {"first_pos": first_pos if positions is None else positions, "pool": pool, "page_table": table}
    found = index_scores(q, keys, weights, scale=scale, q_scales=scales.q, key_scales=scales.keys, **options)
    # The CPU sums without loss.
    assert (truth if ON_HOPPER else truth._replace(ulps=4)).objection({"scores": found}) is None
    assert len(launches) == 1


def test_nan_in_fp8_spoils_only_its_own_key_or_query(force, launches):
    force(SCORE, "hopper-4")
    (q, (keys, _), weights, *_), scales = FP8ScoreProblem(ScoreProblem(2, 3, 20, 64, 0)).inputs(torch.device(DEVICE))
    keys.view(torch.uint8)[0, 3, 100] = q.view(torch.uint8)[1, 0, 63, 5] = 127
    scales.keys[0, 12] = scales.q[1, 2, 40] = torch.nan
    first_pos = torch.tensor([10, 10], device=DEVICE)
    found = index_scores(q, keys, weights, first_pos=first_pos, q_scales=scales.q, key_scales=scales.keys)
    assert (found.isnan().sum(2).tolist(), len(launches)) == ([[1, 1, 2], [11, 0, 13]], 1)


def test_what_the_kernels_cannot_take_goes_to_triton(force, launches):
    force(ATTEND, "hopper")
    force(SCORE, "hopper-1")
    q, kv, indices = attention(1, 1, 2, 513, 20, 9, torch.float16)
    assert_attention_right(q[..., 1:], kv[..., 1:], indices, backward=False, value_dim=512)
    q, keys, weights = scoring(1, 1, 8, 64, 48, torch.float16)
    pages, table = in_pages(keys, 16)
    assert_scores_right(q, pages, weights, first_pos=40, page_table=table)
    assert launches == []


def _attend():
    """The logits are so far apart that what was summed is often rescaled."""
    assert_attention_right(*attention(1, 1, 64, 576, 90, 200, torch.float16), backward=False, value_dim=512, scale=0.3)


def _differentiate(heads=8):
    """The keys have much in common."""
    q, kv, indices = attention(1, 1, heads, 576, 200, 200, torch.float16)
    assert_attention_right(q, kv + 3 * kv[:, :1], indices, value_dim=512)


_differentiate_pair = partial(_differentiate, 70)


def _score():
    assert_scores_right(*scoring(3, 1, 8, 64, 1500, torch.bfloat16), first_pos=1500)


OMISSIONS = {
    "the wait for an empty stage": ("ATTEND_KERNEL", _attend, "shared.empty[stage].wait(state.phase - 1);"),
    "the wait for a query's second half": (
        "ATTEND_KERNEL", _attend, "shared.full[second.stage].wait<NoTimeout>(second.phase);",
    ),
    "rescaling": ("ATTEND_KERNEL", _attend, "rescale(), "),
    "the wait for q and dout": ("GRADIENTS_KERNEL", _differentiate_pair, "\n  shared.q_dout_full.wait<NoTimeout>(0);"),
    "the mean of RoPE": ("GRADIENTS_KERNEL", _differentiate_pair, "if (has_rope) rope.publish(shared);"),
    "the correction of dq": ("FUSED_KERNEL", _differentiate, "correct(part, means[panel], misses);"),
    "the wait for the KV role": ("FUSED_KERNEL", _differentiate, "    outbox.wait_until_ready();\n"),
    "the wait for free keys": ("FUSED_KERNEL", _differentiate, "sync_two_warpgroups();  // The keys are free."),
    "the wait for half the keys": ("FUSED_KERNEL", _differentiate, "    wgmma_wait<1>();\n"),
    "the wait for an empty stage of keys": ("KERNEL", _score, "shared.empty[stage].wait(step / STAGES - 1);"),
}  # fmt: skip


@pytest.mark.skipif(ON_HOPPER, reason="on a GPU, a missing wait may hang")
@pytest.mark.parametrize(("kernel", "check", "omitted"), OMISSIONS.values(), ids=OMISSIONS)
def test_hostile_orders_catch_what_is_omitted(force, monkeypatch, tmp_path, kernel, check, omitted):
    force(ATTEND, WHOLE)
    force(GRADIENT, "hopper")
    force(SCORE, "hopper-1")
    _passes(check)
    plans = next(each for each in (attention_plans, backward_plans, scoring_plans) if hasattr(each, kernel))
    cuda_on_cpu.edit(monkeypatch, plans, kernel, tmp_path / "hopper", (omitted, ""))
    with pytest.raises((AssertionError, cuda_on_cpu.KernelError), match=r"is off by|mbarrier|arrivals|deadlock"):
        [check() for _ in range(8)]


@cache
def _passes(check):
    check()


@pytest.mark.skipif(not ON_HOPPER, reason="on the CPU, the test above runs it")
def test_logits_that_are_far_apart_and_keys_that_are_alike(force):
    force(ATTEND, WHOLE)
    force(GRADIENT, "hopper")
    _attend()
    _differentiate()
    _differentiate_pair()
