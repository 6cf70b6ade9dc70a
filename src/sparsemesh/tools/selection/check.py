"""What `sparsemesh check select` runs."""

from dataclasses import replace

import torch

from sparsemesh.core.devices import GPU, INTERPRETER
from sparsemesh.selection.configs import SelectShape
from sparsemesh.selection.menu import ONE_BLOCK, SELECT, portable_rule
from sparsemesh.tools.check.gate import Plan, blind_spots
from sparsemesh.tools.selection.probe import LOST_WINNER, SelectProbe

DECODE = [
    SelectProbe(SelectShape(rows, pools, 512), pool=4)
    for pools in (4096, 8192, 32768, 65536, 262144)
    for rows in (1, 4)
]
_RAGGED = [
    SelectProbe(SelectShape(3, 70_001, 4096), 1, torch.bfloat16),
    SelectProbe(SelectShape(3, 600_001, 77), 3, torch.float16),
    SelectProbe(SelectShape(3, 40_000, 255), 1),  # Rows that start on 16 bytes, with lengths that end anywhere.
]
# The interpreter takes tens of milliseconds for each block of each launch.
_SMALL = [DECODE[0], SelectProbe(SelectShape(2, 1001, 77), 1, torch.bfloat16)]
_FEWEST_BLOCKS, _MOST_BLOCKS = "spread-8", "spread-128"
_SMALLEST_TILE = "tile-1024"


def plan_select(gpu: GPU) -> Plan:
    """The one-block kernel first, as the anchor. Then every other config, also on sizes that it is never chosen for."""
    not_checked = ["other sizes, and other scores than the hard planes'"]
    if gpu == INTERPRETER:
        probes, names = _SMALL, [ONE_BLOCK, _FEWEST_BLOCKS, _SMALLEST_TILE]
        faulty, multi_block = _SMALL[0], names[1:]
        not_checked.append("the Hopper configs, the larger `spread-` and `tile-` ones, the larger sizes, and any time")
    else:
        probes, names = DECODE + _RAGGED, list(dict.fromkeys([ONE_BLOCK, *SELECT.menu(gpu)]))
        faulty = DECODE[-2]  # One row of the most pools.
        # One for each family of kernels.
        chosen = SELECT.heuristic(faulty.shape, gpu), portable_rule(faulty.shape, gpu.sms)
        multi_block = list(dict.fromkeys([*chosen, _MOST_BLOCKS]))
    red_arms = [
        (LOST_WINNER._replace(fault=f"{name}: {LOST_WINNER.fault}"), replace(faulty, red_arm=True), name)
        for name in multi_block
    ]
    return Plan(red_arms, [(probe, name) for probe in probes for name in names], not_checked + blind_spots(gpu))
