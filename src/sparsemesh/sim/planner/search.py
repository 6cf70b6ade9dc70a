"""Every sensible split of a machine, each with the fewest passes that fit, in order of speed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch

from sparsemesh.sim.errors import NoValueError, RankError
from sparsemesh.sim.mesh.topology import Topology
from sparsemesh.sim.planner.depth import Depths, depths_of
from sparsemesh.sim.planner.step import Prediction, Recipe, predict
from sparsemesh.trial.split import Split

USABLE = 0.95
"""The share of a device's memory that tensors may take. NCCL, the context and fragments need the rest."""
LEAST_SHARD = 512
"""A sequence is not split into fewer tokens for each rank."""
MOST_TOKENS = 2**17
"""Of one rank in one pass. Their routing is really worked out."""


@dataclass(frozen=True)
class Candidate:
    """One split, as it is best run."""

    split: Split
    passes: int
    prediction: Prediction
    fits: bool


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def find_splits(
    model: Any, ranks: int, recipe: Recipe, ep: int | None, cp: int | None
) -> tuple[list[Split], list[str]]:
    """The splits to try, by `ep` and then by `cp`, and why others are left out. Raises ValueError if none is left."""
    Split.of(ranks, ep or 1, cp or 1)
    splits, reasons = [], dict[str, None]()
    for experts in [ep] if ep else _divisors(ranks // (cp or 1)):
        for context in [cp] if cp else _divisors(ranks // experts):
            split = Split.of(ranks, experts, context)
            if context > 1 and not cp and recipe.seq_len < context * LEAST_SHARD:
                reasons[f"a cp that gives a rank fewer than {LEAST_SHARD} tokens of a sequence"] = None
            elif recipe.seq_len > context * MOST_TOKENS:
                reasons[f"a cp that gives a rank more than {MOST_TOKENS:,} tokens, which is the limit"] = None
            else:
                try:
                    split.check(model, recipe.batch_size, recipe.seq_len)
                    splits.append(split)
                except ValueError as error:
                    reasons[str(error)] = None
    if not splits:
        raise ValueError("\nLeft out: ".join([f"no split of {ranks} ranks is left to try", *reasons]))
    return splits, list(reasons)


def _fewest_passes(
    depths: Depths, topology: Topology, splits: list[Split], recipe: Recipe
) -> Iterator[Candidate | str]:
    """For splits with one `ep`, whose memory differs little if a pass has as many tokens. A string says what failed."""
    room, most_tokens = USABLE * topology.device.memory, float(MOST_TOKENS)
    for split in splits:
        choices = _divisors(recipe.batch_size // split.readers)
        try:
            while True:
                passes = next((n for n in choices if recipe.tokens_at_once(split, n) <= most_tokens), choices[-1])
                found, tokens = predict(depths, topology, split, recipe, passes), recipe.tokens_at_once(split, passes)
                if not (fits := found.peak_bytes <= room):
                    # As if all that a pass takes were for its tokens. So no number that would fit is passed over.
                    share = (room - found.resting_bytes) / (found.peak_bytes - found.resting_bytes)
                    most_tokens = min(most_tokens, tokens * share)
                if fits or passes == choices[-1]:
                    break
        except NoValueError:
            hint = "; under ep, the router must choose with topk" * (split.ep > 1)
            yield f"{split}, whose step cannot run on shapes alone{hint}"
        except RankError as error:
            yield f"{split}, whose step failed ({error.__cause__})"
        else:
            yield Candidate(split, passes, found, fits)


def rank_splits(
    model: Any, topology: Topology, splits: list[Split], recipe: Recipe, on_done: Callable[[], object]
) -> tuple[list[Candidate], list[str]]:
    """Those that fit come first, and among them the quickest. With them come the reasons why others are left out.

    Raises:
        ValueError: The model's own code runs on no split.
    """
    depths, outcomes = depths_of(model), []
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # The ops that have values are small, and on a busy machine threads wait for each other.
    try:
        for _, alike in groupby(splits, lambda split: split.ep):
            for outcome in _fewest_passes(depths, topology, list(alike), recipe):
                outcomes.append(outcome)
                on_done()
    finally:
        torch.set_num_threads(threads)
    candidates = [each for each in outcomes if isinstance(each, Candidate)]
    reasons = [each for each in outcomes if isinstance(each, str)]
    if not candidates:
        raise ValueError("\nLeft out: ".join(["--model ran on no split; give another, or other sizes", *reasons]))
    return sorted(candidates, key=lambda each: (not each.fits, each.prediction.seconds)), reasons
