"""Attention split by head, on a chip: one KV group of Llama-3.1-70B on eight cubes, with checked values.

Each cube has one query head, and one slice of the keys and values. The slices rotate west a tile at a time, so scratch
holds a few tiles however long the context is, and an online softmax takes in each as it passes.

    python examples/ring_attention_on_a_chip.py [PICTURE]
"""

import sys
from collections import Counter

import torch
from torch.nn.functional import scaled_dot_product_attention

from sparsemesh import sim

QUERIES, WIDTH, TILE = 4, 64, 1024


def kernel(pe: sim.Element, queries: sim.Region, keys: sim.Region, values: sim.Region, out: sim.Region) -> None:
    """This cube's head, over the keys and values of all cubes."""
    q = pe.load(queries[0]).float() * WIDTH**-0.5
    highest, mass, total = torch.full((len(q), 1), -torch.inf), torch.zeros(len(q), 1), torch.zeros_like(q)
    for start in range(0, len(keys), TILE):
        k, v = pe.load(keys[start : start + TILE]), pe.load(values[start : start + TILE])
        for hops_left in reversed(range(pe.cubes)):
            if hops_left:  # Before the arithmetic, so that the tile travels meanwhile.
                pe.send(k, "west")
                pe.send(v, "west")
            scores = q @ k.float().T
            before, highest = highest, torch.maximum(highest, scores.amax(-1, keepdim=True))
            weights, fade = (scores - highest).exp(), (before - highest).exp()
            mass, total = mass * fade + weights.sum(-1, keepdim=True), total * fade + weights @ v.float()
            if hops_left:
                k, v = pe.recv("east"), pe.recv("east")
    pe.store(out[0], (total / mass).to(out.dtype))


def main(cubes: tuple[int, int] = (2, 4), tokens: int = 8192) -> sim.KernelResult:
    """Run it on random inputs, and hold it to dense attention. The cubes must divide the tokens."""
    chip, heads = sim.Chip("cube-4x4", cubes=cubes, elements=1), cubes[0] * cubes[1]
    q = torch.randn(heads, QUERIES, WIDTH, dtype=torch.float16)
    k, v = torch.randn(2, tokens, WIDTH, dtype=torch.float16)
    *inputs, out = (chip.place(each, cube="rows") for each in (q, k, v, torch.full_like(q, torch.nan)))
    result = chip.launch(kernel, *inputs, out)
    dense = scaled_dot_product_attention(q.double(), k.double(), v.double())
    torch.testing.assert_close(out.gather().double(), dense, rtol=1e-3, atol=1e-6)

    print(
        f"All {heads} heads match dense attention over {tokens} keys, after a predicted {result.seconds * 1e6:.1f} us."
    )
    print(f"No element held more than {max(result.peak_scratch) // 1024} KiB of scratch. {result.topology.note}")
    for (op, hops), count in Counter((op.op, op.hops) for op in result.op_log if op.kind != "compute").items():
        print(f"{count:4} x {op}" + (f", hops: {hops}" if hops else ""))
    return result


if __name__ == "__main__":
    result = main()
    if sys.argv[1:]:
        sim.plot(result, sys.argv[1])
