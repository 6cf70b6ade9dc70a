"""Compile the kernels of `indexer_loss` for an architecture, in a process of its own. Prints one JSON line a kernel."""

import json
import sys
from dataclasses import replace
from functools import partial

import torch
import triton

from sparsemesh.core.devices import TYPICAL_GPUS
from sparsemesh.sparse.loss.menu import LOSS
from sparsemesh.tools.check.compile_only import compile_only
from sparsemesh.tools.sparse.cases import Lists
from sparsemesh.tools.sparse.loss_cases import LossProblem
from sparsemesh.tools.sparse.probe import SparseProbe

gpu, usual = TYPICAL_GPUS[sys.argv[1]], LossProblem(Lists(1, 1, 4096, 2048, 128), 64)
widest = replace(usual, lists=replace(usual.lists, dtype=torch.float32), dim=256)
for problem in (usual, widest)[: 2 if sys.argv[1] == "portable" else 1]:
    name = LOSS.heuristic(problem.shape, gpu)
    with_atomics = partial(problem.launch, problem.inputs(torch.device("meta")), LOSS.configs[name], gpu)
    in_order_too = partial(SparseProbe((problem,)).trace, name, gpu)
    for binary in compile_only(in_order_too if gpu.arch == 90 else with_atomics, gpu):
        print(
            json.dumps({"config": name, "triton": triton.__version__, "misfit": binary.misfit(gpu), **binary._asdict()})
        )
