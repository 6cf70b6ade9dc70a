"""What only a GPU can show of the selector: graphs, streams, the compiler, the largest sizes and the sanitizer."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from sparsemesh import select_pools, select_topk
from sparsemesh.selection import reference
from sparsemesh.tools.selection.planes import HARD_PLANES, plane

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda")
each_path = pytest.mark.parametrize(
    "config", ["", "block", "spread-32", "tile-16384"], ids=["chosen", "block", "spread", "levels"]
)


@each_path
def test_one_graph_serves_every_step(force, config):
    force(config)
    scores, first = torch.zeros(2, 1, 65536, device=GPU), torch.zeros(2, dtype=torch.int64, device=GPU)
    select_pools(scores, 512, pool=4, first_pos=first)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tokens = select_pools(scores * 1, 512, pool=4, first_pos=first + 1)
    for name in HARD_PLANES:
        scores.copy_(plane(name, 2, 65536, 512, GPU)[:, None])
        first += torch.tensor([1, 6], device=GPU)
        graph.replay()
        assert torch.equal(tokens, reference.select_pools(scores, 512, pool=4, first_pos=first + 1))


@each_path
def test_nothing_waits_for_the_host(force, config):
    force(config)
    scores, lengths = plane("causal", 4, 40_000, 64, GPU), torch.tensor([0, 9, 30_000, 50_000], device=GPU)
    torch.cuda.set_sync_debug_mode("error")
    try:
        chosen = select_topk(scores, 64, lengths=lengths)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(chosen, reference.select_topk(scores, 64, lengths=lengths))


@each_path
def test_two_streams_share_nothing(force, config):
    force(config)
    inputs = {torch.cuda.Stream(): plane(name, 4, 2**18, 512, GPU) for name in ("causal", "crowded")}
    results = {stream: [] for stream in inputs}
    torch.cuda.synchronize()
    for stream in inputs:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)  # The launches pile up behind this, and then overlap.
    for _ in range(200):
        for stream, scores in inputs.items():
            with torch.cuda.stream(stream):
                results[stream].append(select_topk(scores, 512))
    torch.cuda.synchronize()
    for stream, scores in inputs.items():
        assert (torch.stack(results[stream]) == reference.select_topk(scores, 512)).all()


def test_under_the_compiler_and_its_graphs():
    compiled = torch.compile(lambda scores: select_topk(scores.relu(), 99) + 1, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        scores = torch.randn(3, 20_000, device=GPU)
        assert torch.equal(compiled(scores), reference.select_topk(scores.relu(), 99) + 1)


@each_path
@pytest.mark.parametrize("k", [4096, 2**20])
def test_a_row_of_sixteen_million(force, config, k):
    force(config)
    for name in HARD_PLANES:
        scores = plane(name, 1, 2**24, k, GPU)
        assert torch.equal(select_topk(scores, k), reference.select_topk(scores, k))


@each_path
def test_rows_past_two_to_the_31_scores(force, config):
    force(config)
    scores = torch.zeros(2**14 + 2, 2**17, dtype=torch.bfloat16, device=GPU)
    scores[-2:].normal_()
    assert torch.equal(select_topk(scores, 8)[-3:], reference.select_topk(scores[-3:], 8))


SANITIZED = """
import os, torch, sparsemesh
from sparsemesh.tools.selection.planes import HARD_PLANES, plane
clusters = ("hopper-1x1024", 3001), ("hopper-8x4096", 32768), ("hopper-16x8192", 140_001)
for config, count in *clusters, ("spread-8", 9001), ("tile-1024", 9001), ("tile-8192", 20_000):
    os.environ["SPARSEMESH_SELECT_CONFIG"] = config
    for name in HARD_PLANES:
        scores = plane(name, 2, count, 512, torch.device("cpu")).cuda()
        sparsemesh.select_pools(scores, 512, pool=4, first_pos=4 * count).cpu()
"""


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer on PATH")
@pytest.mark.parametrize("tool", ["racecheck", "memcheck", "synccheck"])
def test_the_sanitizer_finds_nothing(tool):
    options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    command = ["compute-sanitizer", *options, sys.executable, "-c", SANITIZED]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # Each tensor is an allocation of its own.
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert (result.returncode, "SUMMARY: 0 " in result.stdout) == (0, True), result.stdout[-3000:] + result.stderr
