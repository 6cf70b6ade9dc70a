"""What the contract's small tiles do not reach: the menu's own, several levels, and the count of rounds."""

import pytest
import torch
from moe_cases import KERNEL_DEVICE

from sparsemesh import select_pools, select_topk
from sparsemesh.selection import reference
from sparsemesh.selection.backends.triton import tile
from sparsemesh.selection.configs import TILES, SelectConfig, levels_of
from sparsemesh.tools.selection.planes import plane

pytestmark = pytest.mark.usefixtures("dirty_memory")
DEVICE = torch.device(KERNEL_DEVICE)
SMALL = {"warps": 4, "keys": 4, "levels": True}


@pytest.mark.parametrize("size", [config.tile for config in TILES])
def test_each_tile_breaks_ties_in_order_across_its_lanes_steps_and_warps(force, size):
    force(f"tile-{size}")
    scores = torch.randint(3, (1, size), generator=torch.Generator().manual_seed(0)).float().to(DEVICE)
    for k in size // 2, size:  # With all of them, each byte of the scan counts 128.
        assert torch.equal(select_topk(scores, k), reference.select_topk(scores, k))


@pytest.mark.parametrize("count", [3584, 3587], ids=["aligned", "unaligned"])
def test_indices_and_lengths_pass_through_a_middle_level(force, count):
    force(SMALL)
    assert len([*levels_of(SelectConfig(**SMALL), count, 253)]) == 3
    scores = (plane("levels", 3, count, 253, DEVICE) * 20).round()
    lengths = torch.tensor([count - 2, 513, 0], device=DEVICE)
    assert torch.equal(select_topk(scores, 253, lengths=lengths), reference.select_topk(scores, 253, lengths=lengths))
    options = {"pool": 2, "first_pos": 2 * count}
    assert torch.equal(select_pools(scores[:1], 253, **options), reference.select_pools(scores[:1], 253, **options))


SPREADS = {
    "flat": (lambda noise: noise, 10),
    "bell": (lambda noise: torch.erfinv(2 * noise - 1), 10),
    "four values": (lambda noise: (4 * noise).floor(), 6),
    "masked with the least float": (lambda noise: noise.masked_fill(noise < 0.3, torch.finfo().min), 14),
    "every exponent": (lambda noise: (170 * noise - 85).exp(), 40),
}


@pytest.mark.skipif(torch.cuda.is_available(), reason="counts calls in the interpreter")
@pytest.mark.parametrize("name", SPREADS)
def test_the_search_takes_few_rounds(force, monkeypatch, name):
    force("tile-4096")
    (spread, most), rounds, count_from = SPREADS[name], [], tile._count_from
    monkeypatch.setattr(tile, "_count_from", lambda *arguments: rounds.append(1) or count_from(*arguments))
    scores = spread(torch.rand(4, 4096, generator=torch.Generator().manual_seed(0)))
    assert torch.equal(select_topk(scores, 512), reference.select_topk(scores, 512))
    assert 0 < len(rounds) <= 4 * most
