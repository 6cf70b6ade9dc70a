"""Compile the selector's menu for a GPU, without one. Prints one JSON line a kernel.

Run it as `python compile_menu.py MENU`, in a process of its own: the interpreter and the compiler cannot share one.
"""

import json
import sys
from dataclasses import replace
from functools import partial

import torch
import triton

from sparsemesh.core.devices import TYPICAL_GPUS
from sparsemesh.selection import dispatch
from sparsemesh.selection.configs import TILES, SelectConfig, SelectShape
from sparsemesh.selection.menu import SELECT
from sparsemesh.selection.problem import Request
from sparsemesh.tools.check.compile_only import compile_only
from sparsemesh.tools.selection.probe import SelectProbe

gpu = TYPICAL_GPUS[sys.argv[1]]
shape = SelectShape(3, 70_001, 512)
probes = SelectProbe(shape, 4), SelectProbe(shape, 1, torch.bfloat16)
works = []
for name, (config, _) in SELECT.menu(gpu).items():
    if not config.levels:
        # The middle ones of `spread-` differ from the largest only in a loop's count.
        works += [
            partial(probe.trace, name, gpu) for probe in (probes[:1] if name in ("spread-8", "spread-32") else probes)
        ]
    elif sys.argv[1] == "portable" or (gpu.arch, config) == (100, TILES[-1]):  # It has the fewest registers to spare.
        # Two tiles that keep half each, so both kernels get this size. Every second config reads unaligned rows.
        odd = TILES.index(config) % 2
        probe = replace(probes[odd], shape=SelectShape(3, 2 * config.tile - odd, config.tile // 2))
        works.append(partial(probe.trace, name, gpu))
# Triton makes a constant of an argument that is 1.
ones = Request(torch.empty(1, 1, 1, dtype=torch.float16), 1, 3, first_pos=1)
configs = [SelectConfig(), SelectConfig(8), *TILES[:1] * (sys.argv[1] == "portable")]
works += [partial(dispatch.select, ones, ones.new_out(), config, gpu) for config in configs]
for work in works:
    for binary in compile_only(work, gpu):
        print(json.dumps({"misfit": binary.misfit(gpu), "triton": triton.__version__, **binary._asdict()}))
