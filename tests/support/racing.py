"""Ranks that share a GPU as streams, each held up at random, so that a missing wait shows."""

import random
from functools import partial

import torch

from sparsemesh.moe import reference
from sparsemesh.tools.check.findings import NOT_REPEATED, flaw
from sparsemesh.tools.moe.parallel.shared_gpu import SharedGPU
from sparsemesh.tools.moe.parallel.spread import joined

_CYCLES_A_SECOND = 2e9
_LONGEST_DELAY = 3e-4
"""Seconds: longer than any kernel of a small layer runs."""
_QUEUEING = 2e-3
"""About the seconds that the host takes to queue one rank's step."""


class Racing(SharedGPU):
    def pause(self, seconds):
        """Hold up the current stream."""
        torch.cuda._sleep(int(seconds * _CYCLES_A_SECOND))

    def jitter(self, chance):
        """From now on hold up a third of the transport's kernels, each for a random time."""

        def delayed(run, *arguments):
            if chance.random() < 1 / 3:
                self.pause(chance.random() * _LONGEST_DELAY)
            run(*arguments)

        for pool in self.pools:
            pool.run = partial(delayed, pool.run)


def _same_bits(found, first):
    """On the device, so that the host goes on queueing. No result is NaN, unless it is wrong."""
    pairs = ((own[name], other[name]) for own, other in zip(found, first, strict=True) for name in own)
    return torch.stack([(one == other).all() for one, other in pairs]).all()


def race(scenario, ranks, iterations, waves, device, kind=Racing):
    """Whether the ranks' results are accurate, and keep their bits however the ranks are delayed. None if they do.

    Two problems take turns, so that whatever is left in a pool is wrong for the next.
    """
    gpu = kind(ranks, scenario.layer, scenario.most_tokens, device, capacity_factor=ranks, waves=waves)
    spreads = [scenario.spread(ranks, device, seed) for seed in range(2)]
    shares = [[spread.share(rank) for rank in range(ranks)] for spread in spreads]

    def run(problem):
        gpu.pause(ranks * _QUEUEING)  # Or the rank that is queued last would always be the slowest.
        return gpu.each(lambda rank: shares[problem][rank].run(gpu.layer(rank)))

    gpu.rehearse(lambda: _same_bits(*[run(problem) for problem in (0, 1, 0, 1)][::2]))
    firsts = [run(problem) for problem in range(2)]
    gpu.check()
    for spread, first in zip(spreads, firsts, strict=True):
        plain, exact = (case.run(reference.fused_moe) for case in (spread.whole, spread.whole.double()))
        for name, result in joined(first).items():
            if finding := flaw(name, result, plain[name], exact[name]):
                return finding
    gpu.jitter(random.Random(0))
    same = [_same_bits(run(iteration % 2), firsts[iteration % 2]) for iteration in range(iterations)]
    gpu.check()
    differing = iterations - int(torch.stack(same).sum())
    return f"{NOT_REPEATED}: {differing} of {iterations} iterations differ from the first" if differing else None
