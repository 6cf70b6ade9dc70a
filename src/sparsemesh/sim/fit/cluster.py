"""From a cluster's measured times to its topology, with the errors that are left."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from sparsemesh.sim.fit.fitting import Predictor, fit, with_value
from sparsemesh.sim.fit.samples import Sample
from sparsemesh.sim.mesh.files import built_in_names, load_topology, resized
from sparsemesh.sim.mesh.topology import Level, Library, Pace, Reduction, Topology

LARGE = 2**20
FEWEST_SAMPLES = 8

_DEFAULT = "h100-8"
_REDUCTION = ("levels", 0, "reduction")
_ADDING = Reduction.model_construct(efficiency=0.7, latency=20e-6)
_WORTH_A_SWITCH = 0.9
"""A switch is taken to add only if that leaves less than this share of the all-reduces' error."""


class Errors(NamedTuple):
    """The size of predicted / measured - 1, over some samples."""

    rows: str
    is_large: bool
    samples: int
    median: float
    ninetieth: float


def choose_hardware(samples: Sequence[Sample], part: str | None) -> list[Sample]:
    """Those whose hardware's name has this in it. Without that, all must be of one machine."""
    names = sorted({sample.hardware for sample in samples if sample.hardware})
    chosen = [sample for sample in samples if (part or "").strip().casefold() in sample.hardware.casefold()]
    if not chosen:
        raise ValueError(f"--hardware: no row has {part!r}; the files name {', '.join(names) or 'no hardware'}")
    if part is None and len({name.casefold() for name in names}) > 1:
        raise ValueError(f"the times are of several machines ({', '.join(names)}); choose one with --hardware")
    return chosen


def fit_cluster(samples: Sequence[Sample], name: str, like: Topology | None = None) -> Topology:
    """The machine that ran the largest sample. `like` gives the device, and all that the samples say nothing of."""
    sizes = [sample.size for sample in samples]
    if len(set(sizes)) < FEWEST_SAMPLES or max(sizes) < LARGE:
        raise ValueError(
            f"the times cover {len(set(sizes))} sizes, up to {max(sizes, default=0)} bytes, which cannot tell latency "
            f"from bandwidth; sweep {FEWEST_SAMPLES} or more, past 1 MiB, as nccl-tests does with `-b 8 -e 1G -f 2`"
        )
    guess = _first_guess(_machine(samples, name, like), samples)
    without = with_value(guess, _REDUCTION, None)
    # Between two ranks, a switch that adds saves nothing.
    telling = [sample for sample in samples if sample.op == "all_reduce" and sample.ranks > 2 * sample.nodes]
    if not telling:
        return with_value(fit(without, samples), _REDUCTION, guess.levels[0].reduction if like else None)
    adding = fit(with_value(guess, _REDUCTION, _ADDING), samples)
    plain = fit(without, samples, adding)
    misses = [abs(np.log(Predictor(each, telling).ratios(each))).mean() for each in (adding, plain)]
    return adding if misses[0] < _WORTH_A_SWITCH * misses[1] - 1e-3 else plain


def error_table(topology: Topology, samples: Sequence[Sample], held_out: Collection[int] = ()) -> list[Errors]:
    """Rows that were held out of the fit, and rows across nodes, are reported apart."""
    groups: dict[str, Callable[[Sample], bool]] = {
        "fitted, in a node": lambda sample: sample.ranks not in held_out and sample.nodes == 1,
        "fitted, across nodes": lambda sample: sample.ranks not in held_out and sample.nodes > 1,
        "held out": lambda sample: sample.ranks in held_out,
    }
    per_node, nodes = _extent(samples)
    levels = topology.levels
    wide = resized(
        topology, "", dict(enumerate(max(a.members, b) for a, b in zip(levels, (per_node, nodes), strict=False)))
    )
    if nodes > 1 and len(levels) == 1:
        raise ValueError("--hold-out leaves no run across nodes to fit; hold out other ranks")
    misses, table = abs(Predictor(wide, samples).ratios(wide) - 1), []
    for rows, belongs in groups.items():
        for is_large in (True, False):
            if len(own := misses[[belongs(each) and (each.size >= LARGE) == is_large for each in samples]]):
                table.append(Errors(rows, is_large, len(own), *map(float, np.quantile(own, [0.5, 0.9]))))
    return table


def _extent(samples: Sequence[Sample]) -> tuple[int, int]:
    """The most devices in a node, and the most nodes."""
    return max(sample.ranks // sample.nodes for sample in samples), max(sample.nodes for sample in samples)


def _machine(samples: Sequence[Sample], name: str, like: Topology | None) -> Topology:
    hardware = " ".join(sorted({sample.hardware.lower() for sample in samples}))
    named = [each for each in built_in_names() if each.split("-")[0] in hardware]
    base, members = like or load_topology(named[0] if named else _DEFAULT), _extent(samples)
    if len(base.levels) > 2 or not all(level.is_switch for level in base.levels):
        raise ValueError(f"--like: only switched nodes and one network can be fitted, and {base.name} is not that")
    if members[1] > 1 and len(base.levels) == 1:
        network = Level.model_construct(name=f"above {base.levels[0].name}", members=1, bandwidth=25e9, latency=10e-6)
        base = base.model_copy(update={"levels": (*base.levels, network)})
    counts = {depth: max(members[depth], level.members if like else 1) for depth, level in enumerate(base.levels)}
    unmeasured = [level.name for level, count in zip(base.levels, members, strict=False) if count == 1]
    note = (
        f"Fitted to {len(samples)} measured times. The figures of the device"
        f"{''.join(f' and of {each}' for each in unmeasured)} are those of {base.name}"
        + ("." if like or named else ", which is not this hardware: edit them.")
    )
    return resized(base, name, counts).model_copy(update={"note": note})


def _first_guess(machine: Topology, samples: Sequence[Sample]) -> Topology:
    """Round figures, scaled to the quickest call and the largest ones. No earlier fit goes into them."""
    quickest, copying = min(sample.seconds for sample in samples), machine.device.memory_bandwidth / 3
    direct = Pace.model_construct(chunk=quickest / 2, copy_bandwidth=copying)
    library = Library.model_construct(startup=quickest * 0.8, direct=direct, **dict(direct))
    guess = machine.model_copy(update={"library": library})
    for depth in range(len(machine.levels)):
        if own := [each for each in samples if (each.nodes > 1 if depth else each.ranks > each.nodes)]:
            own = [each for each in own if (each.nodes > 1) == depth] or own
            largest = sorted(own, key=lambda sample: -sample.size)[: 1 + len(own) // 10]
            guess = with_value(guess, ("levels", depth, "latency"), min(each.seconds for each in own) / 6)
            guess = with_value(guess, ("levels", depth, "chunk"), quickest * bool(depth))
            guess = with_value(guess, ("levels", depth, "bandwidth"), 1e10)
            for _ in range(2):
                slower = float(np.median(Predictor(guess, largest).ratios(guess)))
                guess = with_value(guess, ("levels", depth, "bandwidth"), guess.levels[depth].bandwidth * slower)
    return guess
