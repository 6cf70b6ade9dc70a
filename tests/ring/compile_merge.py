"""Compile, without a GPU, the passes that join blocks' results. Run it in a process of its own."""

import json

import torch
import triton

from sparsemesh.core.devices import TYPICAL_GPUS
from sparsemesh.ring.accumulator import MOST_PARTS
from sparsemesh.ring.backends.triton.merging import merge
from sparsemesh.tools.check.compile_only import compile_only


def work():
    """The deepest merge and a sum, each with rows that Triton would specialise on."""
    for rows, start in ((32, 16), (17, 1), (1, 0)):
        narrow, lse = torch.empty(1, rows, 64, 128, dtype=torch.bfloat16), torch.empty(1, 64, rows)
        wide, others = narrow.float(), [narrow] * (MOST_PARTS - 1)
        merge([wide, *others], [lse] * MOST_PARTS, [start] * MOST_PARTS, wide, lse, start, rows - start)
        merge([wide, narrow], [], [start, 0], narrow, None, start, rows - start)


if __name__ == "__main__":
    binaries = compile_only(work, TYPICAL_GPUS["sm_90"])
    print(json.dumps({"triton": triton.__version__, "spilled": [binary.spilled for binary in binaries]}))
