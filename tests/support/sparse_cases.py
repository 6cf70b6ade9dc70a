"""Inputs for the ops of sparse attention, and the accuracy rule on their results."""

import torch

from sparsemesh import index_scores, sparse_attention
from sparsemesh.sparse import reference
from sparsemesh.tools.check.accuracy import inaccuracy


def normal(*shape, dtype=torch.float16, device="cpu", seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(device, dtype)


def lists(batch, queries, k, tokens, device="cpu"):
    """Indices with repeats, and -1 and indices past the KV cache anywhere. The second query has no valid one."""
    indices = torch.randint(
        -tokens // 8, tokens * 9 // 8, (batch, queries, k), generator=torch.Generator().manual_seed(k)
    )
    indices[0, 1:2] = -1
    return indices.clamp(min=-1).int().to(device)


def in_pages(cache, size):
    """The same rows in shuffled pages, after one of NaN that no entry names, and the table."""
    batch, tokens, dim = cache.shape
    order = torch.randperm(batch * tokens // size, generator=torch.Generator().manual_seed(size)).to(cache.device)
    pages = cache.new_full((len(order) + 1, size, dim), torch.nan)
    pages[order + 1] = cache.reshape(-1, size, dim)
    return pages, (order + 1).view(batch, -1).int()


def assert_scores_right(q, keys, weights, **options):
    found, plain = (score(q, keys, weights, **options) for score in (index_scores, reference.index_scores))
    truth = reference.index_scores(q.double(), keys.double(), weights, **options)
    assert (found.dtype, found.shape) == (torch.float32, truth.shape)
    assert torch.equal(found.isneginf(), truth.isneginf())
    assert (
        inaccuracy("scores", *(each.nan_to_num(torch.nan, neginf=0) for each in (found, plain, truth)), ulps=4) is None
    )


def attention_results(attend, q, kv, indices, backward, **options):
    q, kv = (each.detach().requires_grad_(backward) for each in (q, kv))
    out, lse = attend(q, kv, indices, return_lse=True, **options)
    results = {"out": out, "lse": lse.nan_to_num(torch.nan, neginf=-99)}
    if backward:
        upstream = [normal(*each.shape, device=q.device, seed=1).bfloat16().to(each.dtype) for each in (out, lse)]
        results["dq"], results["dkv"] = torch.autograd.grad((out, lse), (q, kv), upstream)
    return results


def assert_attention_right(q, kv, indices, backward=True, **options):
    options = {"scale": q.shape[-1] ** -0.5} | options
    found = attention_results(sparse_attention, q, kv, indices, backward, **options)
    plain = attention_results(reference.sparse_attention, q, kv, indices, backward, **options)
    truth = attention_results(reference.sparse_attention, q.double(), kv.double(), indices, backward, **options)
    assert [each.dtype for each in found.values()] == [each.dtype for each in plain.values()]
    ulps = 4 if q.dtype == torch.float32 else 0
    findings = list(filter(None, (inaccuracy(name, found[name], plain[name], truth[name], ulps) for name in truth)))
    assert not findings, findings
    return found


def assert_right_at_large_logits(q, kv, indices, scale, **options):
    """Nearly all of a head's attention goes to one key, so float64 is a sharp oracle, where 16-bit PyTorch is none."""

    def results(attend, q, kv):
        q, kv = (each.detach().requires_grad_() for each in (q, kv))
        out = attend(q, kv, indices, scale=scale, **options)
        upstream = (normal(*out.shape, device=q.device, seed=1) * 16).round().to(out.dtype) / 16
        return out, *torch.autograd.grad(out, (q, kv), upstream)

    found, truth = results(sparse_attention, q, kv), results(reference.sparse_attention, q.double(), kv.double())
    for name, ours, exact in zip(("out", "dq", "dkv"), found, truth, strict=True):
        # dq is all but zero, so its error is held against dkv.
        error, size = (ours - exact).norm(), max(exact.norm(), truth[2].norm())
        assert error <= 4 * torch.finfo(q.dtype).eps * size, f"{name} is off by {error / size:.2g}"
