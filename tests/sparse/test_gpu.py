"""What only a GPU can show of sparse attention."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from sparse_cases import assert_attention_right, attention_results, in_pages, lists, normal

from sparsemesh import index_scores, select_keys, select_pools, sparse_attention
from sparsemesh.sparse.backends.triton import backward

pytestmark = pytest.mark.gpu
OPTIONS = {"value_dim": 512, "scale": 0.04}


def values(*shape):
    return normal(*shape, dtype=torch.bfloat16, device="cuda")


def test_one_graph_serves_every_decode_step_and_nothing_waits_for_the_host():
    index_q, weights, q = values(2, 1, 32, 128), values(2, 1, 32), values(2, 1, 64, 576)
    (keys, key_table), (kv, table) = in_pages(values(2, 4096, 128), 64), in_pages(values(2, 16384, 576), 64)
    first_pos = torch.zeros(2, dtype=torch.int32, device="cuda")

    def step():
        indices = select_keys(index_q, keys, weights, 128, first_pos=first_pos, pool=4, page_table=key_table)
        return indices, sparse_attention(q, kv, indices, page_table=table, **OPTIONS)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        indices, out = step()
    for position in (0, 2, 3, 511, 4000, 16_380):
        first_pos.copy_(torch.tensor([position, position + 3]))
        graph.replay()
        scores = index_scores(index_q, keys, weights, first_pos=first_pos, pool=4, page_table=key_table)
        assert torch.equal(indices, select_pools(scores, 128, pool=4, first_pos=first_pos))
        expected = assert_attention_right(q, kv, indices, backward=False, page_table=table, **OPTIONS)
        assert torch.equal(out, expected["out"])


def test_everything_repeats_under_deterministic_algorithms_beside_a_busy_stream(monkeypatch):
    monkeypatch.setattr(backward, "are_deterministic_algorithms_enabled", lambda: True)
    inputs, noise = (
        (values(1, 300, 128, 576), values(1, 1000, 576), lists(1, 300, 500, 1000, "cuda")),
        values(4096, 4096),
    )
    first, stream = attention_results(sparse_attention, *inputs, True, **OPTIONS), torch.cuda.Stream()
    for _ in range(10):
        with torch.cuda.stream(stream):
            [noise.sin() for _ in range(200)]
        torch.testing.assert_close(attention_results(sparse_attention, *inputs, True, **OPTIONS), first, atol=0, rtol=0)


def test_a_cache_past_two_to_the_31_values():
    q, kv, near = (
        values(1, 2, 64, 576),
        torch.zeros(1, 2**22, 576, dtype=torch.bfloat16, device="cuda"),
        values(1, 64, 576),
    )
    kv[:, -64:], indices = near, lists(1, 2, 100, 64, "cuda")
    found = attention_results(
        sparse_attention, q, kv, torch.where(indices < 0, -1, indices + 2**22 - 64), True, **OPTIONS
    )
    found["dkv"] = found["dkv"][:, -64:]
    torch.testing.assert_close(found, attention_results(sparse_attention, q, near, indices, True, **OPTIONS))


SANITIZED = """
import torch, sparsemesh
new = lambda *shape: torch.randn(shape).bfloat16().cuda()
for queries in (1, 150):
    keys = sparsemesh.pool_keys(new(1, 602, 128), new(1, 602, 128), new(4, 128))
    indices = sparsemesh.select_keys(new(1, queries, 32, 128), keys, new(1, queries, 32), 40, first_pos=450, pool=4)
    q, kv = new(1, queries, 70, 576).requires_grad_(), new(1, 602, 576).requires_grad_()
    sparsemesh.sparse_attention(q, kv, indices, value_dim=512, scale=0.04).sum().backward()
torch.cuda.synchronize()
"""


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer on PATH")
def test_the_sanitizer_finds_no_stray_access():
    command = [
        "compute-sanitizer",
        "--error-exitcode",
        "1",
        "--report-api-errors",
        "no",
        sys.executable,
        "-c",
        SANITIZED,
    ]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # Each tensor is an allocation of its own.
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert (result.returncode, "SUMMARY: 0 " in result.stdout) == (0, True), result.stdout[-3000:] + result.stderr
