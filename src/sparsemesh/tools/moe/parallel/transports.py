"""The part of `sparsemesh check moe` that holds `ExpertParallel`, on each transport, to one device's result."""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from sparsemesh.core.groups import process_group
from sparsemesh.core.launch import Rank
from sparsemesh.moe import reference
from sparsemesh.moe.activation import Activation
from sparsemesh.moe.parallel.api import ExpertParallel
from sparsemesh.moe.parallel.symmetric.memory import why_unmappable
from sparsemesh.tools.check.findings import INACCURATE, NOT_REPEATED, Tensors, change, flaw
from sparsemesh.tools.check.gate import Outcome, Planted
from sparsemesh.tools.check.repeats import REPEATS, RedArm, Run, attempt, flip_a_bit
from sparsemesh.tools.moe.cases import Case, Layer
from sparsemesh.tools.moe.check import RANKS
from sparsemesh.tools.moe.parallel.spread import Scenario, Spread, joined
from sparsemesh.tools.moe.probe import DROPPED_SCALE

OP = "ExpertParallel"
_WAVES = 3


def scenarios(on_gpu: bool) -> list[Scenario]:
    """No size is a multiple of a tile. The first layer is the widest, and has the most tokens. The last has LoRA."""
    layer, tokens = (Layer(1032, 520, 3, 4), 1001) if on_gpu else (Layer(72, 40, 3, 4), 150)
    other = replace(layer, activation=Activation("gpt_oss"), interleaved=True, transposed=True, bias=True)
    return [
        Scenario(layer, tokens),
        Scenario(other, tokens, is_ragged=True),
        Scenario(layer, tokens, hosts="the last"),
        Scenario(layer, tokens, is_ragged=True, hosts="all but the first"),
        Scenario(replace(other, ranks=RANKS, fp8=True).quantize("fp8"), tokens, is_ragged=True),
        Scenario(replace(layer, ranks=RANKS), tokens, is_ragged=True),
    ]


def _lose_a_token(run: Run, local: Case, repeat: int) -> Tensors:
    indices = local.indices.clone()
    if dist.get_rank() == dist.get_world_size() - 1:
        indices[-1] = -1
    return run(replace(local, indices=indices))


def _flip_a_bit(run: Run, local: Case, repeat: int) -> Tensors:
    results = run(local)
    if (dist.get_rank(), repeat) == (dist.get_world_size() - 1, REPEATS - 1):
        flip_a_bit(results["x"][-1])
    return results


_RED_ARMS = (
    RedArm("one token of the last rank is never dispatched", INACCURATE, _lose_a_token),
    RedArm("one bit of x's gradient differs on the last rank, in the last repeat", NOT_REPEATED, _flip_a_bit),
    DROPPED_SCALE,
)


def _gathered(value: Any) -> list[Any]:
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, value)
    return everyones


def examine(spread: Spread, parallel: ExpertParallel, arm: RedArm | None = None) -> str | None:
    """Whether the group's results are finite, accurate, and the same each time. Only rank 0 judges the accuracy."""
    local = spread.share(parallel.rank)
    first, *others = [attempt(lambda case: case.run(parallel), local, arm, repeat) for repeat in range(REPEATS)]
    parallel.check()
    changes = (change(own, first, repeat) for repeat, own in enumerate(others, start=1))
    on_host = {name: each.cpu() for name, each in first.items()}
    parts, changed = zip(*_gathered((on_host, next(filter(None, changes), None))), strict=True)
    if parallel.rank:
        return None
    plain, exact = (case.run(reference.fused_moe) for case in (spread.whole, spread.whole.double()))
    flaws = (flaw(name, each.to(plain[name].device), plain[name], exact[name]) for name, each in joined(parts).items())
    return next(filter(None, (*flaws, *changed)), None)


def examine_overflow(spread: Spread, parallel: ExpertParallel) -> str | None:
    """With half the room that even routing needs, every rank must get NaN, and the cure from its backward."""
    parallel.clear(capacity_factor=0.5)
    share = spread.share(parallel.rank)
    out = share.call(parallel, share.leaves())
    finding: str | None = "no error was raised"
    try:
        torch.autograd.backward(out, share.upstream)
    except RuntimeError as error:
        finding = None if "capacity_factor" in str(error) else str(error)
    finding = finding if out.isnan().all() else "the output is not NaN"
    parallel.clear(capacity_factor=parallel.size)
    return next((f"rank {rank}: {found}" for rank, found in enumerate(_gathered(finding)) if found), None)


def count_steps(on_gpu: bool) -> int:
    """The most that `check_transports` begins."""
    return 2 * (1 + len(_RED_ARMS) + len(scenarios(on_gpu))) + 1


def check_transports(seconds: float, rank: Rank) -> None:
    """A rank's body. Rank 0 tells a `Planted`, an `Outcome`, or in words what could not be checked."""
    ranks, cases = dist.get_world_size(), scenarios(rank.device.type == "cuda")
    spreads = [scenario.spread(ranks, rank.device) for scenario in cases]
    tell = rank.tell if dist.get_rank() == 0 else lambda _: None
    settings = {"max_tokens": cases[0].most_tokens, "capacity_factor": ranks, "timeout": seconds / 2, "waves": _WAVES}
    for transport in ("collectives", "symmetric"):
        rank.begin(f"{transport}: joining")
        if transport == "symmetric" and (absence := why_unmappable(process_group(None))):
            tell(f"the transport on symmetric memory ({absence})")
            continue
        parallel = ExpertParallel(cases[0].layer.experts * ranks, transport=transport, **settings)  # type: ignore[arg-type]
        for arm in _RED_ARMS:
            rank.begin(f"{transport}: a planted fault")
            finding = examine(spreads[-1 if arm is DROPPED_SCALE else 0], parallel, arm)
            tell(Planted(f"{transport}: {arm.fault}", (finding or "").startswith(arm.finding), finding))
        if transport == "symmetric":  # First, so that the others also show that it recovers.
            rank.begin(f"{transport}: an overflow")
            tell(Outcome(OP, transport, f"{ranks} ranks, with too little room", examine_overflow(spreads[0], parallel)))
        for scenario, spread in zip(cases, spreads, strict=True):
            rank.begin(f"{transport}: {scenario}")
            tell(Outcome(OP, transport, f"{ranks} ranks, {scenario}", examine(spread, parallel)))
        parallel.close()
