"""The indexers' loss from stock transformers' own dense scores and attention weights, and steps to hold to it."""

import inspect
from functools import partial

import torch
from sparse_models import _Planes, _replacing, build
from torch.distributed.tensor import DTensor

from sparsemesh import hf


def planes(stock, ids):
    """For each layer that has an indexer, its attention weights summed over the heads, and its scores with a graph."""
    weights, scores = [], []

    def scoring(indexer, *args, **kwargs):
        forward = inspect.unwrap(type(indexer).forward)  # Without its `no_grad`.
        with _Planes() as seen:
            chosen = forward(indexer, *args, **kwargs)
        scores.append(seen)
        return chosen

    stock.set_attn_implementation("eager")
    owners = [each for name, each in stock.named_modules() if name.endswith(".self_attn") and indexers_in(each)]
    hooks = [each.register_forward_hook(lambda _, __, out: weights.append(out[1].detach())) for each in owners]
    with _replacing(stock, scoring):
        stock(input_ids=ids, use_cache=False)
    for hook in hooks:
        hook.remove()
    return [_aligned(*indexers_in(owner), *each) for owner, *each in zip(owners, weights, scores, strict=True)]


def indexers_in(layer):
    return [each for name, each in layer.named_modules() if name.endswith("indexer")]


def _aligned(indexer, weights, seen):
    """Both as `[1 or kv_heads, t, n]`, with no weight on what the indexer has not chosen."""
    tokens = weights.shape[2]
    if hasattr(indexer, "block_size"):
        scores = seen.in_blocks[0].flatten(2)[..., :tokens] * indexer.head_dim**-0.5
        return weights[0].unflatten(0, (len(scores), -1)).sum(1), scores
    if hasattr(indexer, "compress_rate"):
        return weights.sum(1)[..., tokens:], seen.scores
    pool, places = getattr(indexer, "index_kpool", getattr(indexer, "compress_ratio", 1)), torch.arange(tokens)
    scores = seen.scores[..., (places // pool).clamp(max=seen.scores.shape[2] - 1)]  # The last pool may not be whole.
    return weights.sum(1) * (places // pool < (places[:, None] + 1) // pool), scores


def by_stock(stock, documents, unlabelled=0):
    """The loss and the indexers' gradients, from each document alone. Its first tokens may have no label."""
    total = count = 0
    for ids in documents:
        layers, counted = planes(stock, ids[None]), slice(max(unlabelled - 1, 0), -1)
        for weights, scores in layers:
            target, unseen = (weights / weights.sum(2, keepdim=True)).nan_to_num(), weights == 0
            logs = scores.masked_fill(unseen, -1e30).log_softmax(2).masked_fill(unseen, 0)
            total = total + (target.xlogy(target) - target * logs).mean(0)[counted].sum() / len(layers)
        count += len(ids[counted])
    named = {name: each for name, each in stock.named_parameters() if ".indexer." in name}
    grads = torch.autograd.grad(total / count, list(named.values()))
    return {"indexer_loss": total.detach() / count} | dict(zip(named, grads, strict=True))


def learner(kind, weight=1.0, **overrides):
    return hf.patch(build(kind, **overrides), indexer_loss=weight).train()


def gradients(model, of_indexers=True):
    found = {
        name: each.grad
        for name, each in model.named_parameters()
        if each.grad is not None and (".indexer." in name) == of_indexers
    }
    return {name: each.full_tensor() if isinstance(each, DTensor) else each.clone() for name, each in found.items()}


def taught(model, **batch):
    """What `by_stock` gives, from one step."""
    model.zero_grad()
    model(**batch).loss.backward()
    return {"indexer_loss": hf.indexer_loss(model).detach()} | gradients(model)


def assert_alike(found, expected):
    assert found.keys() == expected.keys()
    for name, each in expected.items():
        assert each.any(), name
        torch.testing.assert_close(
            found[name], each, rtol=0, atol=2e-4 * each.abs().max().item(), msg=partial("{}: {}".format, name)
        )
