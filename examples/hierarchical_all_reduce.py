"""An all-reduce over the elements, cubes and packages of a chip, with checked values.

Each level scatters the sum around its ring, so the slow links between packages carry the least. Then each gathers.

    python examples/hierarchical_all_reduce.py [PICTURE]
"""

import sys
from collections import Counter

import torch
from torch import Tensor

from sparsemesh import sim

PACKAGES, CUBES, ELEMENTS, WIDTH = 2, (2, 4), 4, 65536


def all_reduce(pe: sim.Element, tile: Tensor, levels: list[str]) -> None:
    """Sum a tile in place, over the first of these levels and all those after it."""
    level, *outer = levels
    place, size = getattr(pe, level), getattr(pe, f"{level}s")
    chunks = tile.tensor_split(size, dim=-1)
    for step in range(size - 1):
        pe.send(chunks[(place - step - 1) % size], "east", level=level)
        chunks[(place - step - 2) % size].add_(pe.recv("west", level=level))
    if outer:
        all_reduce(pe, chunks[place], outer)
    for step in range(size - 1):
        pe.send(chunks[(place - step) % size], "east", level=level)
        chunks[(place - step - 1) % size].copy_(pe.recv("west", level=level))


def kernel(pe: sim.Element, row: sim.Region) -> None:
    """Replace this element's row by the sum of all the rows."""
    tile = pe.load(row)
    all_reduce(pe, tile, ["element", "cube", "package"])
    pe.store(row, tile)


def main() -> sim.KernelResult:
    """Run it on whole numbers, whose sum is exact in any order."""
    chip = sim.Chip(f"cube-{PACKAGES}x4x4", cubes=CUBES, elements=ELEMENTS)
    rows = torch.randint(-1000, 1000, (PACKAGES * CUBES[0] * CUBES[1] * ELEMENTS, WIDTH)).float()
    placed = chip.place(rows, package="rows", cube="rows", element="rows")
    result = chip.launch(kernel, placed)
    torch.testing.assert_close(placed.gather(), rows.sum(0).expand_as(rows), rtol=0, atol=0)

    print(f"All {len(rows)} elements hold the exact sum, after a predicted {result.seconds * 1e6:.1f} us.")
    print(result.topology.note)
    for (detail, hops), count in Counter((op.detail, op.hops) for op in result.op_log if op.op == "ipcq_copy").items():
        print(f"{count:4} x ipcq_copy {detail}, hops: {hops}")
    return result


if __name__ == "__main__":
    result = main()
    if sys.argv[1:]:
        sim.plot(result, sys.argv[1])
