"""`indexer_loss`, on its kernels and in plain PyTorch."""

import math
from pathlib import Path

import pytest
import torch
from menus import printed_by
from sparse_cases import lists, normal

from sparsemesh import index_scores, indexer_loss, sparse_attention
from sparsemesh.sparse import reference
from sparsemesh.sparse.loss import passes
from sparsemesh.sparse.loss.backends import torch as in_torch
from sparsemesh.sparse.loss.backends.triton import steps as in_triton
from sparsemesh.sparse.loss.menu import LOSS
from sparsemesh.tools.check.accuracy import inaccuracy, kept_bytes

SCALE = 0.1


def call(device="cpu", dtype=torch.float16, sizes=(2, 3, 40, 70), heads=(5, 40), index=(20, 24)):
    """The sizes are batch, queries, tokens and k. The indexer's products are exact, so no rounding flips a relu."""
    batch, queries, tokens, k = sizes
    shapes = (batch, queries, *index), (batch, tokens, index[1]), (batch, queries, *heads), (batch, tokens, heads[1])
    index_q, keys, q, kv = (normal(*each, dtype=dtype, device=device, seed=n) for n, each in enumerate(shapes))
    indices, weights = lists(batch, queries, k, tokens, device), normal(*index_q.shape[:3], device=device).float() / 4
    _, lse = reference.sparse_attention(q.double(), kv.double(), indices, value_dim=1, scale=SCALE, return_lse=True)
    return [(index_q * 8).round() / 8, (keys * 8).round() / 8, weights, q, kv, lse.float(), indices]


def results(op, inputs, size=1.0):
    leaves = [each.detach().requires_grad_() for each in inputs[:3]]
    loss = op(*leaves, *inputs[3:], scale=SCALE)
    upstream = torch.linspace(-size, 2 * size, loss.numel(), device=loss.device).view_as(loss).to(loss.dtype)
    return dict(
        zip(("loss", "dq", "dkeys", "dweights"), (loss, *torch.autograd.grad(loss, leaves, upstream)), strict=True)
    )


def assert_right(inputs, size=1.0):
    found, plain = (results(op, inputs, size) for op in (indexer_loss, reference.indexer_loss))
    truth = results(reference.indexer_loss, [*(each.double() for each in inputs[:-1]), inputs[-1]], size)
    assert [each.dtype for each in found.values()] == [each.dtype for each in plain.values()]
    ulps = 4 * (inputs[0].dtype == torch.float32)
    assert not [off for name in truth if (off := inaccuracy(name, found[name], plain[name], truth[name], ulps))]
    return found


@pytest.fixture
def atomics(monkeypatch):
    monkeypatch.setattr(in_triton, "are_deterministic_algorithms_enabled", lambda: False)


def test_the_reference_is_the_divergence_of_dense_attention_from_the_scores():
    index_q, keys, weights, q, kv, _, _ = (each.double() for each in call(sizes=(1, 1, 9, 9)))
    chosen = [7, 2, 2, 5]
    logits = q[0, 0] @ kv[0, chosen].T * SCALE
    target = logits.softmax(1).mean(0)
    guess = reference.index_scores(index_q, keys, weights, first_pos=9)[0, 0, chosen].softmax(0)
    expected = sum(p * math.log(p / other) for p, other in zip(target.tolist(), guess.tolist(), strict=True))
    given = index_q, keys, weights, q, kv, logits.logsumexp(1)[None, None], torch.tensor([[[-1, *chosen, 9]]])
    assert reference.indexer_loss(*given, scale=SCALE).item() == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_the_loss_and_its_gradients_are_accurate(device, dtype, atomics):
    found = assert_right(call(device, dtype))
    assert not any(found[name][0, 1].any() for name in ("loss", "dq", "dweights"))  # That query has no token.


def test_so_they_are_in_chunks_in_order_and_from_strided_inputs(device, monkeypatch):
    for module, name in ((passes, "SCRATCH_BYTES"), (in_triton, "SCRATCH_BYTES"), (in_torch, "_BUDGET")):
        monkeypatch.setattr(module, name, 5000)
    monkeypatch.setenv(LOSS.variable, "32x32")
    inputs = call(device, heads=(35, 24))
    assert_right([each.mT.contiguous().mT for each in (*inputs[:-1], inputs[-1].long())])


def test_float16_keeps_small_weights_and_a_large_loss_scale(device, atomics):
    inputs = call(device, sizes=(1, 3, 40, 70))
    inputs[2] *= 2.0**-20
    found = results(indexer_loss, inputs, 2.0**20)
    truth = results(reference.indexer_loss, [*(each.double() for each in inputs[:-1]), inputs[-1]], 2.0**20)
    assert all((found[name] - truth[name]).norm() < 2e-3 * truth[name].norm() for name in truth)


@pytest.mark.usefixtures("plain_cpu")
def test_it_is_zero_for_an_indexer_that_agrees_and_teaches_only_the_indexer():
    q, kv, indices = normal(1, 4, 1, 16).abs().float(), normal(1, 9, 16).abs().float(), lists(1, 4, 6, 9)
    leaves = [each.clone().requires_grad_() for each in (q, kv, torch.ones(1, 4, 1), q, kv)]
    _, lse = sparse_attention(*leaves[3:], indices, value_dim=16, scale=0.25, return_lse=True)
    assert index_scores(*leaves[:3], first_pos=9).min() > 0  # So the relu passes the attention's own logits.
    assert indexer_loss(*leaves, lse, indices, scale=0.25).abs().max() < 1e-6
    indexer_loss(*leaves, lse, indices, scale=0.25, index_scale=1.0).sum().backward()
    assert [each.grad is not None and bool(each.grad.any()) for each in leaves] == [True] * 3 + [False] * 2


@pytest.mark.usefixtures("plain_cpu")
def test_backward_keeps_one_number_a_slot():
    inputs = [each.requires_grad_(each.is_floating_point()) for each in call()]
    assert kept_bytes(lambda *given: indexer_loss(*given, scale=SCALE), inputs) == 4 * inputs[-1].numel()


@pytest.mark.parametrize("emptied", ["batch", "queries", "tokens", "k"])
def test_nothing_to_compare_gives_zeros(device, emptied):
    batch, queries, tokens, k = (2 * (name != emptied) for name in ("batch", "queries", "tokens", "k"))
    shapes = [(batch, queries, 2, 8), (batch, tokens, 8), (batch, queries, 2)] * 2
    indices = torch.zeros(batch, queries, k, dtype=torch.int32, device=device)
    found = results(indexer_loss, [*(torch.ones(each, device=device) for each in shapes), indices])
    assert (found["loss"].shape, any(each.any() for each in found.values())) == ((batch, queries), False)


@pytest.mark.parametrize(
    ("at", "spoil", "error", "message"),
    [
        (0, torch.Tensor.float, TypeError, "index_q must be torch.float16 like q"),
        (0, lambda x: x[:, :1], ValueError, "index_q must be .*t_q=3"),
        (1, lambda x: x[:, :9], ValueError, "index_keys must be .*tokens=40"),
        (2, lambda x: x[..., :1], ValueError, "weights must be .*index_heads=20"),
        (4, lambda x: x.to("meta"), ValueError, "kv is on meta"),
        (5, torch.Tensor.half, TypeError, "lse must be float32"),
        (6, torch.Tensor.float, TypeError, "indices must be int32 or int64"),
    ],
)
def test_a_wrong_argument_is_named(at, spoil, error, message):
    inputs = call()
    inputs[at] = spoil(inputs[at])
    with pytest.raises(error, match=message):
        indexer_loss(*inputs, scale=SCALE)


@pytest.mark.parametrize(("menu", "triton"), [("sm_90", "3.6"), ("sm_100", "3.9"), ("portable", "")])
def test_the_kernels_compile_for_tensor_cores_and_do_not_spill(menu, triton):
    kernels = printed_by(Path(__file__).with_name("compile_loss.py"), menu, triton=triton)
    assert [kernel for kernel in kernels if kernel["misfit"] or kernel["spilled"]] == []
    expected = {"sm_90": "wgmma.mma", "sm_100": "tcgen05.mma", "portable": "mma.sync"}[menu]
    assert [kernel["tensor_cores"] for kernel in kernels[:3]] == [[expected]] * 3


@pytest.mark.gpu
def test_at_the_real_widths_it_is_accurate_never_waits_and_repeats_in_order(monkeypatch):
    inputs = call("cuda", torch.bfloat16, (2, 70, 4096, 2048), heads=(128, 576), index=(64, 128))
    for in_order in (False, True):
        monkeypatch.setattr(in_triton, "are_deterministic_algorithms_enabled", lambda in_order=in_order: in_order)
        first = assert_right(inputs)
        torch.cuda.set_sync_debug_mode("error")
        try:
            again = [results(indexer_loss, inputs) for _ in range(3)]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        steady = [name for name in first if in_order or name != "dkeys"]
        assert all(torch.equal(each[name], first[name]) for each in again for name in steady)
