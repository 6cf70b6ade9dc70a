"""`pool_keys`, `index_scores` and `select_keys`, on the Triton kernels and in plain PyTorch."""

import math
from itertools import product

import pytest
import torch
from moe_cases import KERNEL_DEVICE
from sparse_cases import assert_scores_right, in_pages, normal

from sparsemesh import index_scores, pool_keys, select_keys, select_pools
from sparsemesh.sparse import operators, reference
from sparsemesh.sparse.menu import POOL, SCORE
from sparsemesh.tools.check.accuracy import inaccuracy


def scoring(batch, queries, heads, dim, keys, device, dtype=torch.float16):
    shapes = (batch, queries, heads, dim), (batch, keys, dim), (batch, queries, heads)
    return [normal(*shape, dtype=dtype, device=device) for shape in shapes]


def test_the_references_follow_the_formulas():
    keys, gate, bias = normal(1, 7, 2).double(), normal(1, 7, 2, seed=1).double(), normal(3, 2).double()
    pooled = reference.pool_keys(keys, gate, bias)
    for p, c in product(range(2), range(2)):
        probs = [math.exp(gate[0, 3 * p + m, c] + bias[m, c]) for m in range(3)]
        assert pooled[0, p, c] == pytest.approx(
            sum(s * keys[0, 3 * p + m, c] for m, s in enumerate(probs)) / sum(probs)
        )

    q, keys, weights = scoring(1, 4, 3, 5, 4, "cpu", torch.float64)
    scores = reference.index_scores(q, keys, weights, first_pos=3, pool=2, scale=0.3)
    for t, p in product(range(4), range(4)):
        total = sum(max(0.3 * float(q[0, t, h] @ keys[0, p]), 0) * float(weights[0, t, h]) for h in range(3))
        assert float(scores[0, t, p]) == pytest.approx(total if 2 * p + 1 <= 3 + t else -math.inf)


@pytest.mark.parametrize(("tokens", "pool", "dim", "config"), [(23, 4, 128, "4"), (50, 3, 136, "16"), (16, 16, 5, "4")])
def test_pooled_keys(device, force, tokens, pool, dim, config):
    force(POOL, config)
    packed, bias = normal(2, tokens, 2 * dim + 1, device=device), normal(pool, dim, dtype=torch.float32, device=device)
    keys, gate = packed[..., :dim], packed[..., dim:-1]
    gate[0, 0] = -torch.inf
    found = pool_keys(keys.requires_grad_(), gate, bias)
    assert (found.shape, found.requires_grad) == ((2, tokens // pool, dim), False)
    plain, truth = reference.pool_keys(keys, gate, bias), reference.pool_keys(keys.double(), gate, bias)
    assert inaccuracy("pooled", found, plain, truth) is None


@pytest.mark.parametrize(
    ("sizes", "dtype", "options"),
    [
        ((2, 9, 32, 128, 150), torch.float16, {"first_pos": 125}),
        ((1, 35, 3, 20, 40), torch.float32, {"first_pos": 0, "pool": 3, "scale": 0.7}),
        ((3, 2, 70, 16, 33), torch.float16, {"first_pos": [-1, 40, 2**63 - 1], "pool": 4}),
    ],
)
def test_scores(device, sizes, dtype, options):
    if isinstance(options["first_pos"], list):
        options = options | {"first_pos": torch.tensor(options["first_pos"], device=device)}
    assert_scores_right(*scoring(*sizes, device, dtype), **options)


@pytest.mark.parametrize("name", SCORE.menus["portable"])
def test_scores_from_pages_of_which_some_are_missing(force, name):
    force(SCORE, name)
    q, keys, weights = scoring(2, 3, 16, 32, 144, KERNEL_DEVICE)
    pages, table = in_pages(keys, 12)
    table[0, 1], table[1, 4] = -1, len(pages)
    assert_scores_right(q.transpose(1, 2).contiguous().transpose(1, 2), pages, weights, first_pos=130, page_table=table)
    assert index_scores(q, pages, weights, first_pos=130, page_table=table)[0, :, 12:24].isneginf().all()


def test_keys_that_are_not_seen_may_hold_anything_and_a_nan_that_is_seen_shows(device):
    q, keys, weights = scoring(1, 2, 4, 16, 20, device)
    keys[0, 11:] = keys[0, 3] = torch.nan
    scores = index_scores(q, keys, weights, first_pos=9)[0]
    assert (scores.isnan().nonzero().tolist(), scores.isneginf().sum(1).tolist()) == ([[0, 3], [1, 3]], [10, 9])


@pytest.mark.parametrize(("tensor", "paged", "tail"), [(False, False, True), (False, True, False), (True, True, True)])
def test_selecting_in_chunks_is_selecting_from_all_scores(plain_cpu, monkeypatch, tensor, paged, tail):
    q, keys, weights = (each.round() for each in scoring(2, 50, 4, 8, 24, "cpu"))  # So that all sums are exact.
    keys, table = in_pages(keys, 4) if paged else (keys, None)
    options = {"first_pos": torch.tensor([-7, 20]) if tensor else 20, "pool": 3}
    expected = select_pools(
        index_scores(q, keys, weights, scale=1, page_table=table, **options), 5, tail=tail, **options
    )
    held, score = [], operators._score
    monkeypatch.setattr(operators, "_score", lambda *part: held.append(score(*part)) or held[-1])
    for budget in (2**20, 4 * 24 * 50, 4 * 24 * 7):
        monkeypatch.setattr(operators, "SCORES_AT_ONCE", budget)
        held.clear()
        assert torch.equal(select_keys(q, keys, weights, 5, scale=1, page_table=table, tail=tail, **options), expected)
        assert max(scores.nbytes for scores in held) <= budget
