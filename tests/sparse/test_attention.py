"""`sparse_attention`, forward and backward, on the Triton kernels and in plain PyTorch."""

import pytest
import torch
from moe_cases import KERNEL_DEVICE
from sparse_cases import (
    assert_attention_right,
    assert_right_at_large_logits,
    attention_results,
    in_pages,
    lists,
    normal,
)
from torch.nn.functional import scaled_dot_product_attention

from sparsemesh import sparse_attention
from sparsemesh.core.devices import gpu_of
from sparsemesh.sparse import operators, reference
from sparsemesh.sparse.backends.triton import backward
from sparsemesh.sparse.configs import count_splits
from sparsemesh.sparse.menu import ATTEND, GRADIENT
from sparsemesh.tools.check.accuracy import inaccuracy


def attention(batch, queries, heads, dim, tokens, k, device, dtype=torch.float16):
    q, kv = (
        normal(*shape, dtype=dtype, device=device) for shape in ((batch, queries, heads, dim), (batch, tokens, dim))
    )
    return q, kv, lists(batch, queries, k, tokens, device)


def test_the_reference_is_dense_attention_with_each_key_weighted_by_its_count():
    q, kv, indices = attention(2, 1, 3, 12, 10, 14, "cpu", torch.float64)
    counts = (indices[..., None] == torch.arange(10)).sum(2)
    assert (counts.max() > 1, counts.min(), counts.sum() < indices.numel()) == (True, 0, True)
    keys = kv[:, None].expand(-1, 3, -1, -1)
    dense = scaled_dot_product_attention(
        q.transpose(1, 2), keys, keys[..., :8], counts.double().log()[:, None], scale=0.4
    )
    torch.testing.assert_close(
        reference.sparse_attention(q, kv, indices, value_dim=8, scale=0.4), dense.transpose(1, 2)
    )


@pytest.mark.parametrize(
    ("sizes", "value_dim", "dtype"),
    [
        ((1, 3, 16, 576, 64, 70), 512, torch.float16),
        ((2, 2, 20, 64, 40, 33), 64, torch.float16),
        ((2, 3, 3, 27, 24, 20), 21, torch.float32),
    ],
)
def test_outputs_and_gradients(device, sizes, value_dim, dtype):
    found = assert_attention_right(*attention(*sizes, device, dtype), value_dim=value_dim)
    assert [found[name][0, 1].unique().tolist() for name in ("out", "dq", "lse")] == [[0], [0], [-99]]


def test_what_the_keys_have_in_common_does_not_spoil_dq(device):
    q, kv, indices = attention(1, 1, 8, 48, 300, 200, device)
    assert_attention_right(q, kv + 3 * kv[:, :1], indices, value_dim=32)


@pytest.mark.parametrize("name", [name for name, config in ATTEND.configs.items() if not config.hopper])
def test_every_forward_config(force, name):
    force(ATTEND, name)
    assert_attention_right(*attention(1, 2, 40, 48, 50, 70, KERNEL_DEVICE), backward=False, value_dim=32)


@pytest.mark.parametrize("name", [name for name, config in GRADIENT.configs.items() if not config.hopper])
def test_every_backward_config(force, name):
    force(ATTEND, {"heads": 64, "keys": 64, "resident": 0})
    force(GRADIENT, name)
    config = GRADIENT.configs[name]
    sizes = config.heads + 8, config.columns + 24, 200, config.keys + 5
    assert_attention_right(*attention(1, 1, *sizes, KERNEL_DEVICE), value_dim=config.columns + 8)


def test_a_list_is_split_when_there_are_few_and_a_part_may_be_empty(force):
    force(ATTEND, {"keys": 16, "resident": 4})
    assert count_splits(2, 12, 12, 64) > 2
    q, kv, indices = attention(1, 2, 4, 32, 300, 190, KERNEL_DEVICE)
    indices[..., 32:] = -1
    assert_attention_right(q, kv, indices, backward=False, value_dim=16)


def test_under_deterministic_algorithms_a_query_has_the_same_bits_in_any_batch(monkeypatch):
    q, kv, indices = attention(1, 6, 4, 32, 600, 512, KERNEL_DEVICE)
    many = 1 if KERNEL_DEVICE == "cpu" else 500

    def differs():
        batches = (q[:, :1], indices[:, :1]), (q.repeat(1, many, 1, 1), indices.repeat(1, many, 1))
        outs = [sparse_attention(own, kv, listed, value_dim=32, scale=0.2)[:, 0] for own, listed in batches]
        return not torch.equal(*outs)

    assert differs()
    monkeypatch.setattr(operators, "are_deterministic_algorithms_enabled", lambda: True)
    assert not differs()


def test_splits_fill_the_gpu_and_no_more():
    assert [count_splits(blocks, 32, 132, 64) for blocks in (1, 33, 66, 128, 8192)] == [32, 4, 2, 1, 1]
    assert count_splits(1, 32, 0, 64) == 1


@pytest.mark.parametrize("in_order", [False, True], ids=["atomics", "deterministic"])
def test_pages_strides_wide_indices_and_chunks(device, monkeypatch, in_order):
    monkeypatch.setattr(backward, "are_deterministic_algorithms_enabled", lambda: in_order)
    monkeypatch.setattr(backward, "SCRATCH_BYTES", 5000)
    monkeypatch.setattr("sparsemesh.sparse.backends.torch._BUDGET", 30_000)
    q, kv, indices = attention(2, 3, 4, 40, 36, 20, device)
    pages, table = in_pages(kv, 6)
    table[0, 1], table[1, 2], table[1, 0] = -1, len(pages), table[0, 0]  # The sequences share a page.
    indices = indices.long()
    indices[1, 0, :2] = torch.tensor([2**32 + 3, -(2**32) + 3])
    wide = torch.cat([pages, pages], -1)[..., 3:43]
    found = assert_attention_right(q.mT.contiguous().mT, wide, indices, value_dim=32, page_table=table)
    assert found["dkv"][0].unique().tolist() == [0]
    assert_attention_right(q, kv, indices, value_dim=32)


def test_rows_that_are_not_listed_are_not_read_and_get_no_gradient(device):
    q, kv, indices = attention(1, 2, 2, 16, 8, 6, device)
    indices[0, 0] = torch.tensor([-1, 3, 8, -1, 5, 3])
    kv[0, [0, 1, 2, 4, 6, 7]] = torch.nan
    found = assert_attention_right(q, kv, indices, value_dim=16)
    assert found["dkv"][0].abs().sum(1).nonzero().flatten().tolist() == [3, 5]


def test_large_logits_do_not_overflow(device):
    q, kv, indices = attention(1, 1, 16, 32, 50, 100, device, torch.float32)
    found = attention_results(sparse_attention, 40 * q, kv, indices, True, value_dim=32, scale=3.0)
    truth = attention_results(reference.sparse_attention, 40 * q, kv, indices, True, value_dim=32, scale=3.0)
    assert truth["lse"].min() > 500
    torch.testing.assert_close(found, truth, atol=0.1, rtol=0.01)


@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float32, 2**10), (torch.float32, 2**16), (torch.float16, 2**13)], ids=str
)
def test_nor_do_huge_ones_spoil_the_gradients(device, force, dtype, size):
    """The logits are about `size` squared. A key that is listed twice shares the attention with itself.

    Past these sizes, the float64 reference's own dq is further from zero than float32 may be.
    """
    force(GRADIENT, "32x32x32")
    q, kv, indices = attention(1, 3, 40, 32, 90, 70, device, dtype)
    indices[0, 2, :32] = -1
    if device == "cpu":  # Its matmuls round by their place in the tile, and would tell the two apart. These are exact.
        q, kv = (q * 128).round() / 128, (kv * 128).round() / 128
    assert_right_at_large_logits(size * q, size * kv, indices, 0.2, value_dim=24)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name, config in GRADIENT.configs.items() if not config.hopper])
def test_every_backward_config_takes_huge_logits(force, name):
    """On tensor cores, the kernel that takes the softmax anew must get the same bits as the one that uses it."""
    if name not in GRADIENT.menu(gpu_of(torch.device("cuda", 0))):
        pytest.skip("not in this GPU's menu")
    force(GRADIENT, name)
    q, kv, indices = attention(1, 3, 128, 576, 400, 300, "cuda", torch.bfloat16)
    assert_right_at_large_logits(1e5 * q, 1e5 * kv, indices, 0.04, value_dim=512)


def test_heads_with_large_logits_leave_the_others_accurate(device):
    q, kv, indices = attention(1, 3, 8, 48, 90, 70, device)
    q[0, 0, 3] *= 300
    assert_attention_right(q, kv, indices, value_dim=32)


def test_a_scale_over_one_costs_float16_no_range(device):
    q, kv, indices = attention(1, 1, 16, 48, 90, 60, device)
    upstream = normal(1, 1, 16, 32, device=device, seed=1) / 1024

    def grad_kv(attend, q, kv):
        out = attend(q, kv.requires_grad_(), indices, value_dim=32, scale=8)
        return torch.autograd.grad(out, kv, upstream.to(out.dtype))[0]

    kv /= 100
    truth = grad_kv(reference.sparse_attention, q.double(), kv.double())
    assert (
        inaccuracy("dkv", *(grad_kv(f, q, kv) for f in (sparse_attention, reference.sparse_attention)), truth) is None
    )
    assert_attention_right(q, kv, indices, value_dim=32, scale=8)


@pytest.mark.parametrize("learner", [0, 1], ids=["q", "kv"])
def test_one_gradient_alone(device, learner):
    *both, indices = attention(1, 2, 4, 24, 20, 10, device, torch.float32)
    both[learner].requires_grad_()
    found, truth = (
        torch.autograd.grad(attend(*both, indices, value_dim=16, scale=0.2).square().sum(), both[learner])
        for attend in (sparse_attention, reference.sparse_attention)
    )
    torch.testing.assert_close(found, truth)


def test_float64_passes_gradcheck():
    q, kv, indices = attention(2, 1, 2, 4, 5, 6, "cpu", torch.float64)

    def attend(q, kv):
        return sparse_attention(q, kv, indices, value_dim=3, scale=0.5, return_lse=True)

    assert torch.autograd.gradcheck(attend, (q.requires_grad_(), kv.requires_grad_()))
