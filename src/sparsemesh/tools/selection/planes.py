"""Rows of float32 scores that have broken other selectors, for the gate, the benchmark and the tuner."""

from collections.abc import Callable

import torch
from torch import Tensor

_LEVELS, _ZEROS = 100_000, 0.4
_BITS_OF_ONE = 0x3F800000


def _levels(noise: Tensor, k: int) -> Tensor:
    """As an indexer's ReLU leaves them: 40% exact zeros, and the rest on 100,000 levels."""
    return noise.sub_(_ZEROS).mul_(_LEVELS / (1 - _ZEROS)).ceil_().clamp_(min=0).div_(_LEVELS)


def _causal(noise: Tensor, k: int) -> Tensor:
    """The same with a tail of -inf. Each row sees one score more than the row before, and the last 15 in 16."""
    rows, count = noise.shape
    visible = torch.arange(1 - rows, 1, device=noise.device)[:, None] + count * 15 // 16
    return _levels(noise, k).masked_fill_(torch.arange(count, device=noise.device) >= visible, -torch.inf)


def _few(noise: Tensor, k: int) -> Tensor:
    """Half as many finite scores as are wanted, all over the row."""
    kept = noise.topk(min(k // 2, noise.shape[1]))
    return noise.fill_(-torch.inf).scatter_(1, kept.indices, kept.values)


def _crowded(noise: Tensor, k: int) -> Tensor:
    """The floats that follow 1.0, each once and in any order, so that only their last bits tell them apart."""
    return noise.argsort().add_(_BITS_OF_ONE).int().view(torch.float32)


def _special(noise: Tensor, k: int) -> Tensor:
    """Negative scores, among which stand about k/2 each of six special values. So the last winners are zeros."""
    # +inf, a NaN, both zeros and the least subnormals, by their bits.
    specials = torch.tensor([0x7F800000, 0x7F800001, 0, -(2**31), 1, 1 - 2**31], dtype=torch.int32, device=noise.device)
    places = noise.topk(min(3 * k, noise.shape[1])).indices
    return noise.neg_().scatter_(1, places, specials.view(torch.float32)[places % len(specials)])


_PLANES: dict[str, Callable[[Tensor, int], Tensor]] = {
    "levels": _levels,
    "causal": _causal,
    "tied": lambda noise, k: noise.fill_(0.5),
    "few": _few,
    "masked": lambda noise, k: noise.fill_(-torch.inf),
    "crowded": _crowded,
    "special": _special,
}
HARD_PLANES = ("causal", "tied", "few", "masked", "crowded", "special")


def plane(name: str, rows: int, count: int, k: int, device: torch.device) -> Tensor:
    """Scores `[rows, count]` from which `k` are to be chosen, the same every time."""
    noise = torch.rand(rows, count, generator=torch.Generator(device).manual_seed(count), device=device)
    return _PLANES[name](noise, k)
