"""Measure what tuning costs, and what not tuning does. Run it on a GPU as `python benchmarks/tuning.py FILE`."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import typer

from sparsemesh import MoEConfig
from sparsemesh.core.devices import gpu_of
from sparsemesh.hopper.compiler import CACHE_VARIABLE
from sparsemesh.moe.configs import SKEW
from sparsemesh.moe.menu import BACKWARD, FORWARD
from sparsemesh.tools.bench.command import new_result, save
from sparsemesh.tools.bench.report import Record
from sparsemesh.tools.bench.timing import captured, measure
from sparsemesh.tools.check.worker import usable_cores
from sparsemesh.tools.moe.cases import Layer
from sparsemesh.tools.moe.layers import NAMED, parse_shape
from sparsemesh.tuning.table import FOLDER_VARIABLE, SHIPPED

# H,I,E,K. The shipped table has none of these layers, and none of these token counts.
UNSEEN = ("2560,1536,64,6", "1536,512,40,8", "3072,1536,256,8", "4096,6400,16,2", "5120,8192,16,1", "2048,1792,32,4")
TOKENS = (3, 100, 1500, 12000)
GPU = torch.device("cuda", 0)

FIRST_STEP = """
import time, torch, sparsemesh
from sparsemesh.tools.moe.workloads import WORKLOADS

case = WORKLOADS["qwen3-30b"].case(torch.device("cuda"))
leaves = case.leaves()
torch.cuda.synchronize()
began = time.perf_counter()
(case.call(sparsemesh.fused_moe, leaves) * case.upstream).sum().backward()
torch.cuda.synchronize()
print(time.perf_counter() - began)

# Given an explicit gradient, torch first imports SymPy, whatever is differentiated.
began = time.perf_counter()
torch.ones(1, requires_grad=True).clone().backward(torch.ones(1))
print(time.perf_counter() - began)
"""


def _python(*arguments: object, cache: Path | None = None) -> str:
    environment = os.environ | (dict.fromkeys(("TRITON_CACHE_DIR", CACHE_VARIABLE), str(cache)) if cache else {})
    return subprocess.check_output([sys.executable, *map(str, arguments)], env=environment, text=True)


def _compare(layer: Layer, tokens: int, tuned: Path) -> Record:
    """Time three ways to choose with the benchmarks' harness, on routing that the tuner has not seen."""
    shape, gpu, ops = layer.shape(tokens), gpu_of(GPU), (FORWARD, BACKWARD)
    choices = [op.choose(shape, gpu) for op in ops]
    assert all(Path(choice.source).parent == SHIPPED for choice in choices)
    rows = (op.table_file(tuned, gpu).read().rows() for op in ops)
    names = {
        "tuned": [next(row["config"] for row in table if row["shape"] == shape._asdict()) for table in rows],
        "lookup": [choice.name for choice in choices],
        "rule": [op.heuristic(shape, gpu) for op in ops],
    }
    case = layer.case(layer.parameters(GPU), layer.route(tokens, SKEW / 2, GPU, seed=1))
    works = {
        way: captured(partial(case.run, config=MoEConfig(FORWARD.configs[forward], BACKWARD.configs[backward])))
        for way, (forward, backward) in names.items()
    }
    return {way: {"configs": names[way], **timing} for way, timing in measure(works, GPU).items()}


def _measure(scratch: Path) -> Record:
    assert not set(map(parse_shape, UNSEEN)) & set(NAMED.values())
    os.environ[FOLDER_VARIABLE] = str(scratch)  # It holds no table.
    cold, warm = (_python("-c", FIRST_STEP, cache=scratch / "first").split() for _ in range(2))
    first = {"cold": float(cold[0]), "warm": float(warm[0]), "torch_explicit_gradient": float(warm[1])}
    print("first step:", first, flush=True)

    tune = ("-m", "sparsemesh", "tune", "--output-dir")
    began = time.perf_counter()
    _python(*tune, scratch / "one", "--shape", UNSEEN[0], cache=scratch / "tune")
    tuning = {"shape": UNSEEN[0], "seconds": time.perf_counter() - began}
    print("tuning:", tuning, flush=True)

    _python(*tune, scratch / "six", "--tokens", ",".join(map(str, TOKENS)), *(f"--shape={text}" for text in UNSEEN))
    unseen = {text: {n: _compare(parse_shape(text), n, scratch / "six") for n in TOKENS} for text in UNSEEN}
    return {"cores": usable_cores(), "first_step_seconds": first, "tuning": tuning, "unseen": unseen}


def main(output: Path) -> None:
    """Write the result to `output`."""
    result = new_result("tuning", GPU, output)
    with tempfile.TemporaryDirectory() as scratch:
        save(result | _measure(Path(scratch)), output)


if __name__ == "__main__":
    typer.run(main)
