"""Compile the menus of grouped-query sparse attention, as `compile_menu.py` does the others."""

import json
import sys
from functools import partial

import torch
import triton

from sparsemesh.core.devices import TYPICAL_GPUS
from sparsemesh.sparse import dispatch
from sparsemesh.sparse.grouped.menu import GROUPED_BACKWARD, GROUPED_FORWARD
from sparsemesh.sparse.grouped.operators import shape_of
from sparsemesh.sparse.grouped.problem import Grouped, GroupedGradients
from sparsemesh.tools.check.compile_only import compile_only

gpu = TYPICAL_GPUS[sys.argv[1]]
new = partial(torch.empty, device="meta")


def call_of(dtype, group, dim, block):
    kv, lists = new(1, 4096, 4, dim, dtype=dtype), new(1, 4096, 4 if block > 1 else 1, 16, dtype=torch.int32)
    bounds = new(1, 4096, 3, dtype=torch.int64) if block > 1 else None
    return Grouped(new(1, 4096, 4 * group, dim, dtype=dtype), kv, kv, lists, bounds, block, 0.1)


# Each config gets the widest heads that it suits.
calls = [call_of(torch.float32, 8, 256, 1), call_of(torch.bfloat16, 8, 256, 1), call_of(torch.bfloat16, 12, 128, 128)]
for op in (GROUPED_FORWARD, GROUPED_BACKWARD):
    for name, option in op.menu(gpu).items():
        call = next(each for each in calls if option.suits(shape_of(each)))
        results = call.q, new(call.q.shape[:3])
        work = results if op is GROUPED_FORWARD else [GroupedGradients(*results * 2, call.q, new(2, *call.k.shape))]
        if name in sys.argv[2:] or not sys.argv[2:]:
            for binary in compile_only(partial(getattr(dispatch, op.name), call, *work, option.config, gpu), gpu):
                more = {"config": name, "triton": triton.__version__, "misfit": binary.misfit(gpu)}
                print(json.dumps(more | binary._asdict()))
