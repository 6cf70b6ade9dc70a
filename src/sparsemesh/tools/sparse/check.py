"""What `sparsemesh check sparse` runs."""

from collections.abc import Collection
from typing import Any

import torch

from sparsemesh.core.devices import GPU, INTERPRETER
from sparsemesh.sparse.grouped.menu import GROUPED_OPS
from sparsemesh.sparse.loss.menu import LOSS
from sparsemesh.sparse.menu import OPS
from sparsemesh.tools.check.gate import Plan, blind_spots, check_names
from sparsemesh.tools.sparse.cases import AttendProblem, GradientProblem, Lists, PoolProblem, Problem, ScoreProblem
from sparsemesh.tools.sparse.fp8_cases import FP8_RED_ARMS, FP8ScoreProblem
from sparsemesh.tools.sparse.grouped.cases import GroupedBackward, GroupedForward, GroupedSizes
from sparsemesh.tools.sparse.loss_cases import LossProblem
from sparsemesh.tools.sparse.probe import RED_ARMS, Gated, SparseProbe
from sparsemesh.tuning.lookup import Op

GATED: tuple[Op[Any, Any], ...] = *OPS, LOSS, *GROUPED_OPS
_HALF = torch.float16


def _both_passes(*calls: Lists) -> list[Problem]:
    return [kind(**vars(call)) for kind in (AttendProblem, GradientProblem) for call in calls]


def _both_grouped(*calls: GroupedSizes) -> list[Problem]:
    return [kind(**vars(call)) for kind in (GroupedForward, GroupedBackward) for call in calls]


# The first problem of each op also takes its planted faults, and the first in FP8 those of the scales.
PROBLEMS: list[Gated] = [
    PoolProblem(3, 20_003, 4, 128),
    PoolProblem(2, 1001, 3, 200, _HALF),
    ScoreProblem(1, 1001, 5003, 64, first_pos=4002),
    ScoreProblem(2, 2048, 2048, 32, first_pos=0),
    ScoreProblem(3, 333, 4096, 32, (16_051, -100, 7001), pool=4, page=64, dtype=_HALF, weights=_HALF),
    ScoreProblem(2, 517, 1000, 40, first_pos=300, dtype=_HALF),
    ScoreProblem(1, 1, 262_144, 32, (1_000_001,), pool=4, weights=torch.bfloat16),
    ScoreProblem(67, 2, 2048, 64, tuple(31 * sequence for sequence in range(67)), page=64),
    FP8ScoreProblem(ScoreProblem(1, 1001, 5003, 64, first_pos=4002)),
    FP8ScoreProblem(ScoreProblem(2, 517, 2001, 32, first_pos=1400), packed=True),
    FP8ScoreProblem(ScoreProblem(3, 333, 4096, 40, (16_051, -100, 7001), dim=64, pool=4, page=64, weights=_HALF)),
    FP8ScoreProblem(ScoreProblem(67, 2, 2048, 32, tuple(31 * sequence for sequence in range(67)), page=64)),
    *_both_passes(
        # Many more queries than SMs.
        Lists(2, 301, 4096, 333, 128),
        Lists(5, 131, 1024, 200, 72, page=64, dtype=_HALF),
        Lists(1, 700, 4096, 2048, 64, dim=512),
        # A later logit is often far above the earlier ones, so that what was summed must be rescaled.
        Lists(1, 150, 1024, 600, 192, dtype=_HALF, spread=6),
        # The keys have a common part, which magnifies in dq the rounding of the output.
        Lists(1, 140, 4096, 2048, 128, offset=1),
        Lists(1, 140, 32768, 2048, 64, offset=1),
        # So few that their lists are split.
        Lists(3, 2, 8192, 2051, 128, page=64),
        Lists(1, 5, 3001, 1100, 20, dim=512, dtype=_HALF),
    ),
    AttendProblem(3, 2, 8192, 2051, 64, dim=512, page=64),
    AttendProblem(2, 170, 512, 40, 8, page=64, indices=torch.int64),
    LossProblem(Lists(2, 150, 4096, 333, 16), 32),
    LossProblem(Lists(1, 140, 4096, 2048, 128), 64),
    LossProblem(Lists(3, 47, 1024, 300, 136, 160, 128, dtype=_HALF, indices=torch.int64, spread=3), 72, 96),
    *_both_grouped(
        GroupedSizes(2, 601, 1500, 64, 4, 128, 6, block=128, lists=4),
        GroupedSizes(1, 700, 4099, 16, 2, 256, 2051, offset=1),
        GroupedSizes(2, 333, 2000, 48, 4, 128, 600, dtype=_HALF, spread=6),
        # So few that their lists are split.
        GroupedSizes(3, 2, 8192, 40, 2, 80, 513, block=4, dtype=_HALF),
    ),
]
# The interpreter takes milliseconds for each step of each tile.
SMALL: list[Gated] = [
    PoolProblem(2, 39, 4, 24, _HALF),
    ScoreProblem(2, 5, 80, 8, (300, -2), dim=64, pool=4, page=16, dtype=_HALF),
    FP8ScoreProblem(ScoreProblem(2, 2, 48, 8, (300, 21), dim=64, page=16, dtype=_HALF)),
    *_both_passes(Lists(1, 5, 64, 70, 3, dim=48, value_dim=32, page=16, dtype=_HALF)),
    AttendProblem(1, 1, 100, 400, 3, dim=32, value_dim=32, dtype=_HALF),
    LossProblem(Lists(2, 3, 40, 40, 3, dim=24, value_dim=16, dtype=_HALF), 20, 24),
    *_both_grouped(GroupedSizes(1, 4, 40, 6, 2, 24, 5, block=12, lists=2, dtype=_HALF)),
]


def plan_sparse(gpu: GPU, ops: Collection[str] = (), only: Collection[str] = ()) -> Plan:
    """Every config of the named `ops`, or `only` those so named, on each problem that it could be chosen for."""
    check_names(ops, [op.name for op in GATED], "--op")
    menus: dict[Any, Any] = {op: op.menu(gpu) for op in GATED if op.name in ops or not ops}
    check_names(only, dict.fromkeys(name for menu in menus.values() for name in menu), "--config")
    problems = SMALL if gpu == INTERPRETER else PROBLEMS
    checks = [
        (SparseProbe((problem,)), name)
        for problem in problems
        for name, option in menus.get(problem.op, {}).items()
        if (name in only or not only) and (gpu == INTERPRETER or option.suits(problem.shape))
    ]
    red_arms = [
        (arm, SparseProbe((problem,), arm), op.heuristic(problem.shape, gpu))
        for op in dict.fromkeys(probe.op for probe, _ in checks)
        for problem in [next(each for each in problems if each.op is op)]
        for arm in RED_ARMS[op]
    ]
    in_fp8 = [(probe, name) for probe, name in checks if isinstance(probe.problems[0], FP8ScoreProblem)]
    red_arms += [(arm, SparseProbe(probe.problems, arm), name) for probe, name in in_fp8[:1] for arm in FP8_RED_ARMS]

    not_checked = ["float32, and other sizes and layouts; `sparsemesh tune --sparse` checks each config on your sizes"]
    checked = {(probe.op, name) for probe, name in checks}
    for op in GATED:
        if rest := [name for name in op.menu(gpu) if (op, name) not in checked]:
            not_checked.append(f"these configs of {op.name}: {', '.join(rest)}")
    if gpu == INTERPRETER:
        not_checked += [
            "bfloat16, which the interpreter computes wrongly: float16 ran instead",
            "the models' widths and head counts, and more than a few queries, which would take hours",
        ]
    return Plan(red_arms, checks, not_checked + blind_spots(gpu))
