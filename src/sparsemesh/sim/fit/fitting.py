"""Choosing a topology's few physical parameters so that its collectives take the measured times."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from scipy.optimize import least_squares

from sparsemesh.sim.fit.samples import Sample
from sparsemesh.sim.mesh.algorithms import candidates
from sparsemesh.sim.mesh.costs import cost_of
from sparsemesh.sim.mesh.fabric import Fabric
from sparsemesh.sim.mesh.topology import Topology

_NOISE = 0.05
"""Errors beyond this count by their size, not their square, so that a few noisy rows do not pull the rest."""
_LOYALTY = 0.02
"""A weak pull to the first guess, which settles whatever the samples say nothing about."""
_STARTS = 24

Floats = NDArray[np.float64]
Address = tuple[str | int, ...]


class Predictor:
    """The simulator's time for each sample's call, under any parameters of one wiring."""

    def __init__(self, topology: Topology, samples: Sequence[Sample]) -> None:
        fabric, sweeps = Fabric(topology), defaultdict(list)
        for place, sample in enumerate(samples):
            sweeps[sample.op, sample.ranks, sample.nodes].append(place)
        self._sweeps = []
        for (op, ranks, nodes), places in sweeps.items():
            devices = [node * topology.spans[1] + at for node in range(nodes) for at in range(ranks // nodes)]
            self._sweeps.append((np.array(places), candidates(fabric, op, devices)))
        self._sizes = np.array([sample.size for sample in samples], dtype=float)
        self._measured = np.array([sample.seconds for sample in samples])

    def ratios(self, topology: Topology) -> Floats:
        """Predicted over measured."""
        seconds = np.empty_like(self._sizes)
        for places, traffic in self._sweeps:
            sizes = self._sizes[places]
            seconds[places] = np.min([cost_of(each, topology).seconds(sizes) for each in traffic], axis=0)
        return np.asarray(seconds / self._measured, dtype=np.float64)


def fit(guess: Topology, samples: Sequence[Sample], *hints: Topology) -> Topology:
    """`guess`, with the parameters that suit the samples best. The search also starts from those of `hints`.

    Its first level is a node, and its second joins them.
    """
    predictor, paths = Predictor(guess, samples), list(parameters(guess, samples))
    first, *others = (np.log([max(_get(each, path), 1e-8) for path in paths]) for each in (guess, *hints))
    highest = np.array([0 if path[-1] == "efficiency" else np.inf for path in paths])

    def with_values(values: Floats) -> Topology:
        topology = guess
        for path, value in zip(paths, values, strict=True):
            topology = with_value(topology, path, float(value))
        return topology

    def residuals(logarithms: Floats) -> Floats:
        misses = np.log(predictor.ratios(with_values(np.exp(logarithms))))
        return np.concatenate([misses, _LOYALTY * (logarithms - first)])

    # The fastest of several algorithms makes a surface with several hollows.
    nudges = np.random.default_rng(0).normal(0, 0.5, (_STARTS, len(paths)))
    nudges[0] = 0
    results = (
        least_squares(
            residuals, np.minimum(start, highest), bounds=(-np.inf, highest), loss="soft_l1", f_scale=_NOISE, ftol=1e-5
        )
        for start in [*(first + nudges), *others]
    )
    best = min(results, key=lambda result: result.cost)
    return with_values(np.array([float(f"{value:.3g}") for value in np.exp(best.x)]))


def parameters(topology: Topology, samples: Sequence[Sample]) -> Iterator[Address]:
    """What these samples can tell."""
    for depth, level in enumerate(topology.levels):
        if any(sample.nodes > 1 if depth else sample.ranks > sample.nodes for sample in samples):
            yield from (("levels", depth, name) for name in ("bandwidth", "latency"))
            if depth:  # That of the first level cannot be told from the library's.
                yield "levels", depth, "chunk"
            if level.reduction:
                yield from (("levels", depth, "reduction", name) for name in ("efficiency", "latency"))
    yield "library", "startup"
    for pace in (("library",), ("library", "direct")):
        yield from ((*pace, name) for name in ("chunk", "copy_bandwidth"))


def _get(part: Any, path: Address) -> Any:
    for step in path:
        part = part[step] if isinstance(step, int) else getattr(part, step)
    return part


def with_value(topology: Topology, path: Address, value: object) -> Topology:
    """A copy with one field changed, and not checked."""
    changed: Topology = _set(topology, path, value)
    return changed


def _set(part: Any, path: Address, value: object) -> Any:
    if not path:
        return value
    step, changed = path[0], _set(_get(part, path[:1]), path[1:], value)
    if isinstance(part, BaseModel):
        return part.model_copy(update={str(step): changed})
    return tuple(changed if place == step else item for place, item in enumerate(part))
