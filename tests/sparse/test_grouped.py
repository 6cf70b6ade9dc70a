"""`grouped_sparse_attention` against float64, on the kernels and in plain PyTorch."""

from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from menus import printed_by
from moe_cases import KERNEL_DEVICE

from sparsemesh import grouped_sparse_attention
from sparsemesh.sparse.grouped import operators, reference
from sparsemesh.sparse.grouped.backends import torch as plain
from sparsemesh.sparse.grouped.backends.triton import by_key, by_query, inverting
from sparsemesh.sparse.grouped.menu import GROUPED_BACKWARD, GROUPED_FORWARD
from sparsemesh.tools.sparse.grouped.cases import GROUPED_MODELS, GroupedBackward, grouped_truth, options_of

CPU, HALF = torch.device("cpu"), torch.float16
TOKENS = GroupedBackward(2, 4, 70, 6, 2, 24, 40, dtype=HALF, offset=2)
BLOCKS = GroupedBackward(1, 7, 150, 4, 2, 16, 4, block=40, lists=2, dtype=torch.float32)


def results(inputs):
    call = inputs.call
    leaves = [each.detach().requires_grad_() for each in call[:3]]
    found = grouped_sparse_attention(*leaves, call.lists, return_lse=True, **options_of(call))
    grads = torch.autograd.grad(found, leaves, inputs.upstream)
    return dict(zip(("out", "lse", "dq", "dk", "dv"), (each.detach() for each in (*found, *grads)), strict=True))


def assert_accurate(inputs, found=None):
    found = found or results(inputs)
    for truth in grouped_truth(inputs._replace(upstream=())), grouped_truth(inputs):
        assert truth.objection({name: found[name] for name in truth.exact}) is None


@pytest.mark.parametrize("block", [1, 3])
def test_the_reference_is_torchs_attention_under_the_mask_that_the_arguments_describe(block):
    call = replace(BLOCKS, tokens=20, block=block, dtype=torch.float64).call(CPU)
    mask = torch.zeros(1, 2, 7, 20, dtype=torch.bool)
    for query, lists in enumerate(call.lists[0].tolist()):
        origin, start, end = (0, 0, 20) if call.bounds is None else call.bounds[0, query].tolist()
        for head, indices in enumerate(lists):
            seen = {origin + index * block + each for index in indices if index >= 0 for each in range(block)}
            mask[0, head, query, sorted(seen & set(range(max(start, 0), min(end, 20))))] = True
    by_head = (each.transpose(1, 2) for each in call[:3])
    expected = torch.nn.functional.scaled_dot_product_attention(*by_head, mask.repeat_interleave(2, 1), enable_gqa=True)
    assert 0 < mask.any(3).sum() < 14
    torch.testing.assert_close(
        reference.grouped_sparse_attention(*call[:4], **options_of(call)), expected.transpose(1, 2)
    )


@pytest.mark.parametrize("problem", [
    TOKENS, BLOCKS, GroupedBackward(1, 1, 300, 20, 1, 16, 600, dtype=HALF, spread=6),
], ids=["tokens", "blocks", "a large group"])  # fmt: skip
def test_outputs_and_gradients_are_accurate(problem, device):
    assert_accurate(problem.inputs(torch.device(device)))


def test_a_split_list_is_accurate(monkeypatch):
    monkeypatch.setattr(by_query, "in_splits", in_splits := Mock(wraps=by_query.in_splits))
    problem = GroupedBackward(1, 1, 1200, 20, 1, 16, 1000, dtype=HALF, spread=6)
    assert_accurate(problem.inputs(torch.device(KERNEL_DEVICE)))
    assert in_splits.call_args.args[2] > 1


def test_float32_stays_accurate_at_large_logits(device, monkeypatch):
    """The kernels must see the same logits. A GPU sums them in order, and NumPy in an order that follows the shapes."""
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: (a.astype(float) @ b.astype(float)).astype(dtype))
    assert_accurate(
        GroupedBackward(1, 7, 200, 12, 1, 64, 50, dtype=torch.float32, spread=30).inputs(torch.device(device))
    )


def test_in_chunks_of_queries_and_on_wide_tiles(device, monkeypatch, force):
    for module, budget in (operators, "SCRATCH_BYTES"), (by_key, "SCRATCH_BYTES"), (plain, "_BUDGET"):
        monkeypatch.setattr(module, budget, 250)
    monkeypatch.setattr(inverting, "_STEP", 2)
    force(GROUPED_BACKWARD, {"keys": 128, "heads": 16, "gathered": 128})
    assert_accurate(replace(BLOCKS, batch=2, queries=5, dtype=HALF).inputs(torch.device(device)))


def test_a_row_that_no_query_sees_may_hold_nan(device):
    inputs = replace(TOKENS, batch=1).inputs(torch.device(device))
    inputs.call.lists[inputs.call.lists == 5] = -1
    inputs.call.k[:, 5] = inputs.call.v[:, 5] = torch.nan
    assert_accurate(inputs)


def test_under_deterministic_algorithms_a_query_has_the_same_bits_in_any_batch_and_order(device, force, monkeypatch):
    monkeypatch.setattr("sparsemesh.sparse.operators.are_deterministic_algorithms_enabled", lambda: True)
    force(GROUPED_FORWARD, {"keys": 16, "resident": 4})
    q, k, v, lists = replace(TOKENS, batch=1, queries=6, tokens=900, n=300, dtype=torch.float32, hard=False).call(
        torch.device(device)
    )[:4]
    together = grouped_sparse_attention(q, k, v, lists)
    assert torch.equal(grouped_sparse_attention(q[:, -1:], k, v, lists[:, -1:].flip(3)), together[:, -1:])


def test_only_q_needs_a_gradient(device):
    inputs = replace(TOKENS, batch=1, queries=1).inputs(torch.device(device))
    q = inputs.call.q.clone().requires_grad_()
    torch.autograd.backward(grouped_sparse_attention(q, *inputs.call[1:4], return_lse=True), inputs.upstream)
    assert grouped_truth(inputs).objection({"dq": q.grad}) is None


@pytest.mark.parametrize(("queries", "tokens", "n"), [(0, 5, 2), (3, 0, 2), (3, 5, 0)])
def test_nothing_to_attend_to(queries, tokens, n):
    q, k = torch.ones(1, queries, 2, 4, requires_grad=True), torch.ones(1, tokens, 1, 4, requires_grad=True)
    out, lse = grouped_sparse_attention(q, k, k, torch.zeros(1, queries, 1, n, dtype=torch.int32), return_lse=True)
    out.sum().backward()
    assert (out.shape, lse.isneginf().all(), out.any(), q.grad.any(), k.grad.any()) == (q.shape, True, 0, 0, 0)


@pytest.mark.usefixtures("plain_cpu")
def test_it_compiles_whole_and_follows_autocast():
    call = BLOCKS.call(CPU)
    leaves, options = (
        [each.requires_grad_() for each in map(torch.clone, call[:3])],
        {"block": 40, "end": torch.tensor([[99]])},
    )
    found, expected = (
        torch.autograd.grad(function(*leaves, call.lists, **options).square().sum(), leaves)
        for function in (
            torch.compile(grouped_sparse_attention, backend="aot_eager", fullgraph=True),
            reference.grouped_sparse_attention,
        )
    )
    torch.testing.assert_close(found, expected)
    with torch.autocast("cpu"):
        assert grouped_sparse_attention(*leaves, call.lists).dtype == torch.bfloat16


@pytest.mark.parametrize(("change", "cause"), [
    ({"k": torch.ones(1, 5, 3, 8), "v": torch.ones(1, 5, 3, 8)}, "q has 4 heads of 8, and k has 3"),
    ({"v": torch.ones(1, 6, 2, 8)}, "v must be"),
    ({"v": torch.ones(1, 5, 2, 8).half()}, "v "),
    ({"indices": torch.zeros(1, 3, 4, 2).int()}, "indices has 4 lists"),
    ({"indices": torch.zeros(1, 3, 2).int()}, "indices must be"),
    ({"indices": torch.zeros(1, 3, 1, 2)}, "indices must"),
    ({"block": 0}, "block must"),
    ({"scale": 0.0}, "scale must"),
    ({"end": torch.arange(3)}, r"end must be \[1, 3\]"),
])  # fmt: skip
def test_a_bad_argument_is_named(change, cause):
    kv = torch.ones(1, 5, 2, 8)
    good = {"q": torch.ones(1, 3, 4, 8), "k": kv, "v": kv, "indices": torch.zeros(1, 3, 1, 2).int()}
    with pytest.raises((TypeError, ValueError), match=cause):
        grouped_sparse_attention(**good | change)


@pytest.mark.parametrize(("menu", "triton", "configs"), [
    ("sm_90", "3.6", ["64", "128x32", "128x64", "128x32-apart"]),
    ("sm_100", "3.9", ["32", "64x32"]),
    ("portable", "", ["16", "32x32", "32x16-apart"]),
])  # fmt: skip
def test_each_config_compiles_fits_and_uses_the_tensor_cores(menu, triton, configs):
    kernels = printed_by(Path(__file__).with_name("compile_grouped.py"), menu, *configs, triton=triton)
    assert {kernel["config"] for kernel in kernels} == set(configs)
    # A few registers are spilled, for one more program on an SM or around the last store.
    assert [kernel for kernel in kernels if kernel["misfit"] or kernel["spilled"] > 256] == []
    gemms = (each for each in kernels if "grouped" in each["kernel"] and each["config"] not in ("16", "32x16-apart"))
    assert all(kernel["tensor_cores"] for kernel in gemms)


@pytest.mark.gpu
@pytest.mark.parametrize("model", GROUPED_MODELS)
def test_on_a_gpu_at_a_models_widths_it_is_accurate_repeats_and_never_waits(model, monkeypatch):
    monkeypatch.setattr(by_key, "SCRATCH_BYTES", 2**18)
    sizes = vars(GROUPED_MODELS[model]) | {"batch": 2, "queries": 601, "tokens": 4099, "hard": True}
    inputs = GroupedBackward(**sizes).inputs(torch.device("cuda"))
    assert_accurate(inputs, first := results(inputs))
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = results(inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(torch.equal(first[name], second[name]) for name in first)
