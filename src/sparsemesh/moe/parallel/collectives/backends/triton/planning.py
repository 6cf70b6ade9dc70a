"""The dispatch plan. Each kernel has a program for each rank and piece, whose dispatched tokens are one run."""

import triton
import triton.language as tl
from torch import Tensor

from sparsemesh.core.fma import with_fma
from sparsemesh.moe.backends.triton.permute import next_power_of_2
from sparsemesh.moe.parallel import terms
from sparsemesh.moe.parallel.sizes import ROWS_FOR_A_CHUNK_MORE

PIECES, DISPATCHED, SLOTS, COLUMNS = map(tl.constexpr, (terms.PIECES, terms.DISPATCHED, terms.SLOTS, terms.COLUMNS))
TWO_CHUNKS, THREE_CHUNKS, FOUR_CHUNKS = map(tl.constexpr, ROWS_FOR_A_CHUNK_MORE)
_SLOTS_A_STEP, _WARPS = 4096, 8


def _step(top_k: int) -> tuple[int, int, int]:
    """K, and the tokens and the choices of a block."""
    return top_k, max(_SLOTS_A_STEP // (choices := next_power_of_2(top_k)), 1), choices


@triton.jit
def _block(first, end, TOP_K: tl.constexpr, ROWS: tl.constexpr, CHOICES: tl.constexpr):
    """ROWS tokens as a column, their choices as a row, and which pairs exist."""
    token, choice = first + tl.arange(0, ROWS)[:, None], tl.arange(0, CHOICES)[None, :]
    return token, choice, (token < end) & (choice < TOP_K)


@triton.jit
def _piece(tokens):
    """This program's range of tokens."""
    length, piece = tl.cdiv(tokens, PIECES), tl.program_id(0) % PIECES
    return piece * length, tl.minimum((piece + 1) * length, tokens)


@triton.jit
def _exchange_of(run, own, chunks):
    return tl.where(run // PIECES == own, 0, 1 + ((run % PIECES + 1) * tl.maximum(chunks - 1, 1) - 1) // PIECES)


@triton.jit
def _starts(table, own, chunks, RANKS: tl.constexpr, RUNS: tl.constexpr):
    """Where this program's run starts, in order of rank and in order of exchange."""
    run, others = tl.program_id(0), tl.arange(0, RUNS)
    cells = table + others // PIECES * COLUMNS + DISPATCHED + others % PIECES
    lengths = tl.load(cells, mask=others < RANKS * PIECES, other=0)
    is_earlier = _exchange_of(others, own, chunks) < _exchange_of(run, own, chunks) + (others < run).to(tl.int32)
    return tl.sum(tl.where(others < run, lengths, 0)), tl.sum(tl.where(is_earlier, lengths, 0))


@with_fma
@triton.jit(do_not_specialize=["tokens", "digest"])
def _count_kernel(
    indices, sent, tokens, digest, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, ROWS: tl.constexpr, CHOICES: tl.constexpr
):
    rank, piece = tl.program_id(0) // PIECES, tl.program_id(0) % PIECES
    start, end = _piece(tokens)
    dispatched, slots = 0, 0
    for first in range(start, end, ROWS):
        token, choice, exists = _block(first, end, TOP_K, ROWS, CHOICES)
        index = tl.load(indices + token * TOP_K + choice, mask=exists, other=-1)
        taken = tl.sum(((index >= rank * EXPERTS) & (index < (rank + 1) * EXPERTS)).to(tl.int32), 1)
        dispatched += tl.sum(tl.minimum(taken, 1))
        slots += tl.sum(taken)
    row = sent + rank * COLUMNS
    tl.store(row + DISPATCHED + piece, dispatched)
    tl.store(row + SLOTS + piece, slots)
    if piece == 0:
        tl.store(row, digest)
        tl.store(row + 1, tokens * TOP_K)


def count(indices: Tensor, table: Tensor, experts: int, digest: int) -> None:
    """As `count_tokens`, into these buffers."""
    (tokens, top_k), runs = indices.shape, table.shape[1] * terms.PIECES
    _count_kernel.launch(runs, (indices, table), (tokens, digest), (experts, *_step(top_k)), _WARPS)


@triton.jit
def _count_chunks(received, EXPERTS: tl.constexpr, RANKS: tl.constexpr, RUNS: tl.constexpr):
    ranks = tl.arange(0, RUNS)
    slots = tl.load(received + ranks * COLUMNS + 1, mask=ranks < RANKS, other=0)
    rows = tl.sum(slots.to(tl.int64)) // RANKS // EXPERTS
    return (
        1 + (rows >= TWO_CHUNKS).to(tl.int32) + (rows >= THREE_CHUNKS).to(tl.int32) + (rows >= FOUR_CHUNKS).to(tl.int32)
    )


@with_fma
@triton.jit(do_not_specialize=["tokens", "own", "forced"])
def _place_kernel(
    indices, payload, table, places, routing, tokens, own, forced, EXPERTS: tl.constexpr,
    RANKS: tl.constexpr, RUNS: tl.constexpr, TOP_K: tl.constexpr, ROWS: tl.constexpr, CHOICES: tl.constexpr,
):  # fmt: skip
    """A slot is written by its rank's program, and by the first rank's if it has no expert."""
    rank = tl.program_id(0) // PIECES
    start, end = _piece(tokens)
    chunks = tl.where(forced > 0, forced, _count_chunks(table + RANKS * COLUMNS, EXPERTS, RANKS, RUNS))
    by_rank, by_exchange = _starts(table, own, chunks, RANKS, RUNS)
    seen = 0
    for first in range(start, end, ROWS):
        token, choice, exists = _block(first, end, TOP_K, ROWS, CHOICES)
        index = tl.load(indices + token * TOP_K + choice, mask=exists, other=-1)
        is_taken = (index >= rank * EXPERTS) & (index < (rank + 1) * EXPERTS)
        is_written = is_taken | (exists & (rank == 0) & ((index < 0) | (index >= RANKS * EXPERTS)))
        earliest = tl.min(tl.where(is_taken, choice, TOP_K), 1)
        goes = (earliest < TOP_K).to(tl.int32)
        number = (seen + tl.cumsum(goes, 0) - 1)[:, None]
        place = tl.where(is_taken & (choice == earliest[:, None]), by_exchange + number, -1)
        tl.store(places + token * TOP_K + choice, place, mask=is_written)
        cells, is_sent = routing + (by_rank + number).to(tl.int64) * 2 * TOP_K + choice, exists & (goes > 0)[:, None]
        tl.store(cells, tl.where(is_taken, index - rank * EXPERTS, EXPERTS), mask=is_sent)
        tl.store(cells + TOP_K, tl.load(payload + token * TOP_K + choice, mask=is_taken, other=0), mask=is_sent)
        seen += tl.sum(goes)


def place(
    indices: Tensor, payload: Tensor, table: Tensor, places: Tensor, routing: Tensor, experts: int,
    own: int, chunks: int | None,
) -> None:  # fmt: skip
    """As `place_tokens`, into these buffers."""
    (tokens, top_k), runs = indices.shape, (ranks := table.shape[1]) * terms.PIECES
    tensors, scalars = (indices, payload, table, places, routing), (tokens, own, chunks or 0)
    _place_kernel.launch(runs, tensors, scalars, (experts, ranks, next_power_of_2(runs), *_step(top_k)), _WARPS)


@with_fma
@triton.jit(do_not_specialize=["capacity", "own", "chunks"])
def _admit_kernel(
    routing, table, groups, payload, capacity, own, chunks, RANKS: tl.constexpr, RUNS: tl.constexpr,
    TOP_K: tl.constexpr, ROWS: tl.constexpr, CHOICES: tl.constexpr,
):  # fmt: skip
    """One more program than there are runs takes the rows after them."""
    run, received = tl.program_id(0), table + RANKS * COLUMNS
    by_rank, by_exchange = _starts(received, own, chunks, RANKS, RUNS)
    is_real, chunk = run < RANKS * PIECES, _exchange_of(run, own, chunks) % chunks
    length = tl.load(received + run // PIECES * COLUMNS + DISPATCHED + run % PIECES, mask=is_real, other=0)
    start, end = tl.where(is_real, by_exchange, by_rank), tl.where(is_real, by_exchange + length, capacity)
    for first in range(start, end, ROWS):
        token, choice, exists = _block(first, end, TOP_K, ROWS, CHOICES)
        cells = routing + (token - start + by_rank).to(tl.int64) * 2 * TOP_K + choice
        local = tl.load(cells, mask=exists & is_real, other=0).to(tl.int32)
        tl.store(payload + token * TOP_K + choice, tl.load(cells + TOP_K, mask=exists & is_real, other=0), mask=exists)
        tl.store(groups + token * TOP_K + choice, tl.where(is_real, local * chunks + chunk, -1), mask=exists)


def admit(routing: Tensor, table: Tensor, groups: Tensor, payload: Tensor, own: int, chunks: int) -> None:
    """As `admit_tokens`, into these buffers."""
    (capacity, top_k), runs = groups.shape, (ranks := table.shape[1]) * terms.PIECES
    tensors, constants = (routing, table, groups, payload), (ranks, next_power_of_2(runs), *_step(top_k))
    _admit_kernel.launch(runs + 1, tensors, (capacity, own, chunks), constants, _WARPS)
