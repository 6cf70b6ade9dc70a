"""What `sparsemesh check select` runs."""

from dataclasses import replace

import torch

from sparsemesh.core.devices import GPU, INTERPRETER
from sparsemesh.selection.configs import SelectShape
from sparsemesh.selection.menu import ONE_BLOCK, SELECT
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
]
# The interpreter takes tens of milliseconds for each block of each launch.
_SMALL = [DECODE[0], SelectProbe(SelectShape(2, 1001, 77), 1, torch.bfloat16)]
_FEWEST_BLOCKS, _MOST_BLOCKS = "spread-8", "spread-128"


def plan_select(gpu: GPU) -> Plan:
    """The one-block kernel first, as the anchor. Then every other config, also on sizes that it is never chosen for."""
    not_checked = ["other sizes, and other scores than the hard planes'"]
    if gpu == INTERPRETER:
        probes, names = _SMALL, [ONE_BLOCK, _FEWEST_BLOCKS]
        faulty, multi_block = _SMALL[0], [_FEWEST_BLOCKS]
        not_checked.append("the Hopper configs and the larger `spread-` ones, the larger sizes, and any time")
    else:
        probes, names = DECODE + _RAGGED, list(dict.fromkeys([ONE_BLOCK, *SELECT.menu(gpu)]))
        faulty = DECODE[-2]  # One row of the most pools.
        multi_block = [SELECT.heuristic(faulty.shape, gpu)]
        if SELECT.configs[multi_block[0]].hopper:  # The GPU may have no room for it.
            multi_block.append(_MOST_BLOCKS)
    red_arms = [
        (LOST_WINNER._replace(fault=f"{name}: {LOST_WINNER.fault}"), replace(faulty, red_arm=True), name)
        for name in multi_block
    ]
    return Plan(red_arms, [(probe, name) for probe in probes for name in names], not_checked + blind_spots(gpu))
