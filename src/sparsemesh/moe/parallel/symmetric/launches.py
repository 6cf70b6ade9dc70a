"""The transport's kernels, with their arguments in the order of the C++ structs. `Pool.run` gives `peers`."""

from pathlib import Path
from typing import NamedTuple

import torch

from sparsemesh.hopper.compiler import Constant, source_of
from sparsemesh.hopper.descriptors import Launch
from sparsemesh.hopper.launch import View
from sparsemesh.moe.parallel.symmetric.pool import TILE
from sparsemesh.moe.weights import TENSORS

_GRADIENTS = sum(not name.endswith("scales") for name in TENSORS)

FOLDER = Path(__file__).parent
WARPS = 32
"""Of a block that moves rows. It fills an SM, so a grid of N blocks takes N and no more."""

Words = tuple[int, ...]


class Packets(NamedTuple):
    """Those of one chunk, and the addresses of the tables that say which dispatched tokens they hold."""

    starts: int
    token_of_dispatched: int
    first: int
    end: int


class Results(NamedTuple):
    """token_rows.cuh's struct. An address is zero for what a pass does not have."""

    rows: int
    row_of_slot: int
    weights: int
    weight_gradients: int
    width: int
    top_k: int


def _launch(name: str, blocks: int, warps: int, words: Words, **types: Constant) -> list[Launch]:
    """None starts early: it could take an SM that the kernel which it waits for needs."""
    source = source_of(FOLDER / f"{name}.cu", types | {"WARPS": warps, "ARGUMENT_WORDS": len(words)})
    return [Launch(source, blocks, 32 * warps, 0, (), words, early=False)]


def announce(peers: Words, tiles: int, indices: View, weights: View, reaches: int, local_experts: int) -> list[Launch]:
    """From contiguous `indices [T, K]` and `weights [T, K]`."""
    words = (*peers, indices.address, weights.address, reaches, *indices.shape, local_experts)
    return _launch("announce", tiles, TILE // 32, words, Index=indices.dtype, Weight=weights.dtype)


def meet(peers: Words, terms: int, ticket: int = 0, starts: int = 0, rows: int = 0, repeats: int = 0) -> list[Launch]:
    """Backward gives no `starts`, and a refusal no `ticket` either."""
    return _launch("meet", 1, 1, (*peers, terms, ticket, starts, rows, repeats))


def admit(
    peers: Words,
    starts: View,
    token_of_dispatched: int,
    groups: View,
    weights: int,
    local_experts: int,
    chunks: int,
    each: int,
) -> list[Launch]:
    """Every chunk but the first has `each` packets."""
    words = (
        *peers,
        starts.address,
        token_of_dispatched,
        groups.address,
        weights,
        *groups.shape,
        local_experts,
        chunks,
        each,
    )
    return _launch("admit", starts.shape[0] - 1, TILE // 32, words)


def stage(peers: Words, inbound: View, tokens: int, blocks: int) -> list[Launch]:
    """This rank's own `tokens` are the first rows of `inbound [C, H]`."""
    return _launch("stage", blocks, WARPS, (*peers, inbound.address, tokens, inbound.shape[1]), Element=inbound.dtype)


def fetch(peers: Words, packets: Packets, inbound: View, blocks: int) -> list[Launch]:
    """Into `inbound [C, H]`."""
    return _launch("fetch", blocks, WARPS, (*peers, *packets, inbound.address, inbound.shape[1]), Element=inbound.dtype)


def send_back(peers: Words, packets: Packets, results: Results, dtype: torch.dtype, blocks: int) -> list[Launch]:
    """The rows, and the sums that travel, are of `dtype`."""
    return _launch("send_back", blocks, WARPS, (*peers, *packets, *results), Element=dtype)


def settle(peers: Words) -> list[Launch]:
    """After a backward's last `send_back`."""
    return _launch("settle", 1, min(WARPS, 8), peers)


def collect(
    peers: Words, results: Results, reaches: View, outputs: Words, dtypes: tuple[torch.dtype, ...],
    ticket: int, gradients: Words, blocks: int,
) -> list[Launch]:  # fmt: skip
    """`outputs` are the tokens' sums and the weights' gradients. `dtypes` are those of the rows and of these two."""
    padding = [0] * (_GRADIENTS - len(gradients))
    words = (*peers, *results, reaches.address, reaches.shape[0], *outputs, ticket, *gradients, *padding)
    types = dict(zip(("Element", "Out", "Weight"), dtypes, strict=True))
    return _launch("collect", blocks, WARPS, words, GRADIENTS=_GRADIENTS, **types)
