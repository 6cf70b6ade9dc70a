"""Compile the selector's menu for a GPU, without one. Prints one JSON line a kernel.

Run it as `python compile_menu.py MENU`, in a process of its own: the interpreter and the compiler cannot share one.
"""

import json
import sys
from functools import partial

import torch
import triton

from sparsemesh.core.devices import TYPICAL_GPUS
from sparsemesh.selection import dispatch
from sparsemesh.selection.configs import SelectConfig, SelectShape
from sparsemesh.selection.menu import SELECT
from sparsemesh.selection.problem import Request
from sparsemesh.tools.check.compile_only import compile_only
from sparsemesh.tools.selection.probe import SelectProbe

gpu = TYPICAL_GPUS[sys.argv[1]]
shape = SelectShape(3, 70_001, 512)
probes = SelectProbe(shape, 4), SelectProbe(shape, 1, torch.bfloat16)
works = [partial(probe.trace, name, gpu) for name in SELECT.menu(gpu) for probe in probes]
# Triton makes a constant of an argument that is 1.
ones = Request(torch.empty(1, 1, 1, dtype=torch.float16), 1, 3, first_pos=1)
works += [partial(dispatch.select, ones, ones.new_out(), SelectConfig(blocks), gpu) for blocks in (1, 8)]
for work in works:
    for binary in compile_only(work, gpu):
        print(json.dumps({"misfit": binary.misfit(gpu), "triton": triton.__version__, **binary._asdict()}))
