"""Finding the fastest of some configs with few calls: they take turns, and those that fall behind leave."""

from collections.abc import Callable, Sequence
from statistics import fmean, median, median_low
from typing import NamedTuple

from sparsemesh.tools.bench.timing import reorder

Times = dict[str, float]
"""The milliseconds of one config on each kind of input. `run_round` may add those that a call takes the HOST."""
HOST = "host"
HOST_SLACK = 1.5
"""The host's time is noisy, so a config is charged for it only beyond this many times the cheapest one's."""

MARGINS = (2, 1.12, 1.08, 1.05, 1.04, 1.03, 1.03)
"""One for each round: how much slower than the leader a config may be, and stay in."""
LEAST_ROUNDS = 3
TIE = 1.015
"""The neighbouring shape's config wins if it is this close, since each change of config costs users a compile."""


class Finish(NamedTuple):
    """The winner, and the median times of all who started."""

    winner: str
    times: dict[str, Times]


def race(names: Sequence[str], run_round: Callable[[list[str]], dict[str, Times]], holder: str | None) -> Finish | None:
    """`run_round` times the given configs in that order, and leaves out any that fail. None if they all do."""
    rounds: list[dict[str, Times]] = []
    running, scores, outrun = list(names), {}, list[str]()
    for margin in MARGINS:
        rounds.append(run_round(running))
        if not rounds[-1]:
            return race(outrun, run_round, holder) if outrun else None
        scores = _scores(rounds)
        running = [name for name, score in scores.items() if score <= margin * min(scores.values())]
        outrun += [name for name in scores if name not in running]
        if len(running) == 1 and len(rounds) >= LEAST_ROUNDS:
            break
        running = reorder(running, len(rounds))
    best = min(scores, key=scores.__getitem__)
    winner = holder if holder in scores and scores[holder] <= TIE * scores[best] else best
    times = {
        name: {kind: median(found[name][kind] for found in rounds if name in found) for kind in kinds if kind != HOST}
        for name, kinds in rounds[0].items()
    }
    return Finish(winner, times)


def _cost(times: Times, least_host: float) -> float:
    """The GPU's time; and outside a graph, the GPU waits for a slower host."""
    device = fmean(ms for kind, ms in times.items() if kind != HOST)
    return device + max(times.get(HOST, 0) - max(device, HOST_SLACK * least_host), 0)


def _scores(rounds: list[dict[str, Times]]) -> dict[str, float]:
    """Each survivor's time against the best of the same round, so that a drifting clock favours none."""
    least_host = min(times.get(HOST, 0) for times in rounds[0].values())
    means = [{name: _cost(found[name], least_host) for name in rounds[-1]} for found in rounds]
    return {name: median_low(mean[name] / min(mean.values()) for mean in means) for name in rounds[-1]}
