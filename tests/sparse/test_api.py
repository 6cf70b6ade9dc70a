"""What the ops of sparse attention refuse, and how they stand with the rest of torch."""

import pytest
import torch
from sparse_cases import lists, normal

from sparsemesh import index_scores, pool_keys, select_keys, sparse_attention
from sparsemesh.sparse import operators, reference
from sparsemesh.sparse.menu import ATTEND
from sparsemesh.tools.check.accuracy import kept_bytes

Q, KV, WEIGHTS = (normal(*shape, dtype=torch.float32) for shape in ((2, 3, 4, 8), (2, 12, 8), (2, 3, 4)))
INDICES, TABLE = lists(2, 3, 5, 12), torch.tensor([[1], [0]])
CALLS = {
    pool_keys: {"keys": KV, "gate": KV, "position_bias": KV[0, :4]},
    index_scores: {"q": Q, "keys": KV, "weights": WEIGHTS, "first_pos": 9},
    select_keys: {"q": Q, "keys": KV, "weights": WEIGHTS, "select_k": 2, "first_pos": 9},
    sparse_attention: {"q": Q, "kv": KV, "indices": INDICES, "value_dim": 6, "scale": 0.5},
}


@pytest.mark.parametrize(
    ("op", "changes", "error", "words"),
    [
        (pool_keys, {"gate": KV[:, 1:]}, ValueError, r"gate must be \[batch=2, tokens=12, dim=8\]"),
        (pool_keys, {"position_bias": torch.zeros(17, 8)}, ValueError, "position_bias .* 1 to 16"),
        (pool_keys, {"keys": KV.int()}, TypeError, "keys must be bfloat16"),
        (index_scores, {"q": Q[0]}, ValueError, r"q must be \[batch, t_q, heads, dim\]"),
        (index_scores, {"q": Q[:, :, :0]}, ValueError, "at least one head"),
        (index_scores, {"keys": KV.half()}, TypeError, "keys must be torch.float32 like q"),
        (index_scores, {"weights": WEIGHTS.mT}, ValueError, "weights must be"),
        (index_scores, {"first_pos": -1}, ValueError, "first_pos must be from 0"),
        (index_scores, {"first_pos": torch.zeros(3).long()}, ValueError, "one entry for each sequence"),
        (index_scores, {"pool": 17}, ValueError, "pool must be from 1 to 16"),
        (index_scores, {"keys": KV[:, :1].expand(-1, 2**27, -1), "pool": 16}, ValueError, r"limit is 2\*\*30"),
        (select_keys, {"select_k": 2.0}, TypeError, "select_k must be an int"),
        (select_keys, {"tail": 1}, TypeError, "tail must be True or False"),
        (sparse_attention, {"kv": KV[:1]}, ValueError, r"kv must be \[batch=2, tokens, dim=8\]"),
        (sparse_attention, {"kv": KV.to("meta")}, ValueError, "kv is on meta"),
        (sparse_attention, {"indices": INDICES.float()}, TypeError, "indices must be int32 or int64"),
        (sparse_attention, {"indices": INDICES.tolist()}, TypeError, "indices must be a torch.Tensor"),
        (sparse_attention, {"indices": INDICES[:, :2]}, ValueError, "indices must be"),
        (sparse_attention, {"page_table": TABLE[0]}, ValueError, r"page_table must be \[batch=2, n_pages\]"),
        (sparse_attention, {"value_dim": 9}, ValueError, "value_dim must be from 1 to 8"),
        (sparse_attention, {"scale": torch.nan}, ValueError, "scale must be positive"),
        (sparse_attention, {"scale": 10**400}, ValueError, "scale must be positive"),
        (sparse_attention, {"scale": None}, TypeError, "scale must be a number"),
    ],
)
def test_bad_input_is_named(op, changes, error, words):
    with pytest.raises(error, match=words):
        op(**CALLS[op] | changes)


def test_a_malformed_config_shows_without_a_gpu(plain_cpu, force):
    force(ATTEND, {"heads": 3})
    with pytest.raises(ValueError, match=f"{ATTEND.variable} is malformed"):
        sparse_attention(**CALLS[sparse_attention])


@pytest.mark.parametrize(("queries", "tokens", "k"), [(0, 12, 5), (3, 0, 5), (3, 12, 0)])
def test_nothing_to_do(queries, tokens, k):
    q, kv = Q[:, :queries].clone().requires_grad_(), KV[:, :tokens].clone().requires_grad_()
    out, lse = sparse_attention(q, kv, INDICES[:, :queries, :k], value_dim=6, scale=1, return_lse=True)
    out.sum().backward()
    assert (out.shape, lse.isneginf().all()) == ((2, queries, 4, 6), True)
    assert not any(each.any() for each in (out, q.grad, kv.grad))
    assert pool_keys(kv, kv, KV[0, :5]).shape == (2, tokens // 5, 8)
    chosen = select_keys(q, kv, WEIGHTS[:, :queries], k, first_pos=0, pool=4)
    assert chosen[0, :, :3].tolist() == [[0, -1, -1], [0, 1, -1], [0, 1, 2]][:queries]


def test_keys_wider_than_the_kernels_take_get_the_plain_path():
    q, kv, options = normal(2, 3, 2, 700).float(), normal(2, 12, 700).float(), {"value_dim": 16, "scale": 0.05}
    expected = reference.sparse_attention(q, kv, INDICES, **options)
    torch.testing.assert_close(sparse_attention(q, kv, INDICES, **options), expected)


def test_so_does_bfloat16_in_the_interpreter():
    arguments, options = (Q.bfloat16(), KV.bfloat16(), INDICES), {"value_dim": 6, "scale": 0.5}
    expected = reference.sparse_attention(*arguments, **options)
    torch.testing.assert_close(sparse_attention(*arguments, **options), expected, rtol=0, atol=0.05)


def test_autocast_casts_the_operands_and_nothing_else(plain_cpu):
    q, kv = Q.bfloat16(), KV.clone().requires_grad_()
    expected = index_scores(q, KV.bfloat16(), WEIGHTS, first_pos=9)
    with torch.autocast("cpu"):
        out = sparse_attention(q, kv, INDICES, value_dim=6, scale=0.5)
        assert torch.equal(index_scores(q, kv, WEIGHTS, first_pos=9), expected)
    assert torch.equal(out, sparse_attention(q, KV.bfloat16(), INDICES, value_dim=6, scale=0.5))
    assert torch.autograd.grad(out.sum(), kv)[0].dtype == torch.float32


def test_only_the_output_and_its_lse_are_kept_and_there_is_no_second_derivative(plain_cpu):
    def attend(q, kv, indices):
        return sparse_attention(q, kv, indices, value_dim=6, scale=0.5)

    inputs = Q.clone().requires_grad_(), KV, INDICES
    assert kept_bytes(attend, inputs) == 2 * 3 * 4 * (6 + 1) * 4
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(attend(*inputs).sum(), inputs[0], create_graph=True)


def test_the_operators_match_their_fakes(plain_cpu):
    scoring, attention = (Q, KV, TABLE, WEIGHTS, None, 9, 2, 0.5), (Q, KV, TABLE, INDICES, 6, 0.5)
    results = operators.sparse_forward(*attention)
    for operator, arguments in [
        (operators.pool_keys, (KV, KV, KV[0, :5])),
        (operators.index_scores, scoring),
        (operators.select_keys, (2, 5, *scoring)),
        (operators.sparse_forward, attention),
        (operators.sparse_backward, (*results, results[0], results[0][..., 0], [False, True], *attention)),
    ]:
        report = torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))
        assert set(report.values()) == {"SUCCESS"}


def test_one_compiled_graph_serves_every_length(plain_cpu):
    def layer(q, kv, weights):
        indices = select_keys(q, pool_keys(kv, kv, kv[0, :2]), weights, 2, first_pos=kv.shape[1] - q.shape[1], pool=2)
        scores = index_scores(q, kv, weights, first_pos=kv.shape[1])
        return sparse_attention(q, kv, indices, value_dim=6, scale=0.5).square().sum() + scores.sum()

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for turn, (queries, tokens) in enumerate([(3, 12), (7, 21)]):
        shapes = (2, queries, 4, 8), (2, tokens, 8), (2, queries, 4)
        inputs = [normal(*shape, dtype=torch.float32).requires_grad_() for shape in shapes]
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            losses = compiled(*inputs), layer(*inputs)
        torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, inputs[:2])) for loss in losses))
