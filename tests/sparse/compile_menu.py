"""Compile the menus of sparse attention for a GPU, without one. Prints one JSON line a kernel.

Run it as `python compile_menu.py MENU`, in a process of its own: the interpreter and the compiler cannot share one.
"""

import json
import sys
from functools import partial

import torch
import triton

from sparsemesh.core.devices import TYPICAL_GPUS
from sparsemesh.sparse import dispatch
from sparsemesh.sparse.configs import AttendShape, PoolShape, ScoreShape
from sparsemesh.sparse.menu import ATTEND, GRADIENT, POOL, SCORE
from sparsemesh.sparse.problem import Attention, Gradients, KVCache, Scales, Scoring
from sparsemesh.tools.check.compile_only import compile_only

gpu = TYPICAL_GPUS[sys.argv[1]]
floats, integers = (partial(torch.empty, dtype=dtype, device="meta") for dtype in (torch.float32, torch.int32))


def calls(dtype, size):
    """At the models' widths. Triton makes a constant of an argument that is 1, so some sizes are."""
    values = partial(torch.empty, dtype=dtype, device="meta")
    yield POOL, PoolShape(1, 4, 128), (values(1, 4, 128), values(1, 4, 128), values(4, 128), values(1, 1, 128))
    keys = KVCache(values(64, 64, 128), integers(1, 64))
    scoring = Scoring(values(1, 9, 32, 128), keys, floats(1, 9, 32), integers(1), 1, 4, 0.1)
    yield SCORE, ScoreShape(1, 9, 4096, 32, 128, size), (scoring, floats(1, 9, 4096))
    attention = Attention(values(1, 1, 128, 576), KVCache(values(1, 4096, 576)), integers(1, 1, 2051), 512, 0.1)
    shape, results = AttendShape(1, 2051, 128, 576, 512, size), (values(1, 1, 128, 512), floats(1, 1, 128))
    yield ATTEND, shape, (attention, *results)
    yield GRADIENT, shape, (attention, Gradients(*results, *results, values(1, 1, 128, 576), floats(1, 4096, 576)))


def report(op, name, arguments, **more):
    for binary in compile_only(partial(getattr(dispatch, op.name), *arguments, op.configs[name], gpu, **more), gpu):
        facts = {"config": name, "triton": triton.__version__, "misfit": binary.misfit(gpu)}
        print(json.dumps(facts | binary._asdict()))


for dtype in (torch.bfloat16, torch.float32)[: 2 if sys.argv[1] == "portable" else 1]:
    for op, shape, arguments in calls(dtype, dtype.itemsize):
        for name, option in op.menu(gpu).items():
            # The last of a menu is for float32.
            if option.suits(shape) and (dtype == torch.float32 or op is POOL or name != list(op.menu(gpu))[-1]):
                report(op, name, arguments)

shape, arguments = next(call for op, *call in calls(torch.float8_e4m3fn, 1) if op is SCORE)
for name in dict.fromkeys([SCORE.heuristic(shape, gpu), "32x128"]):
    report(SCORE, name, arguments, scales=Scales(floats(1, 9, 32), floats(64, 64)))
