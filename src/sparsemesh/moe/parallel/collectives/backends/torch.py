"""The steps around the all-to-alls, in plain PyTorch. `operators` documents them."""

import torch
from torch import Tensor

from sparsemesh.moe.backends.torch import combine
from sparsemesh.moe.parallel.sizes import count_chunks
from sparsemesh.moe.parallel.terms import DISPATCHED, PIECES, SLOTS
from sparsemesh.moe.quantized.activations import is_packed, pack


def _choices_by_rank(indices: Tensor, ranks: int, experts: int) -> tuple[Tensor, Tensor]:
    """Each choice's rank, or P for none; and as `[P, PIECES, piece]`, how many of a token's choices a rank has."""
    (tokens, top_k), piece = indices.shape, -(-len(indices) // PIECES)
    owners = torch.where((indices >= 0) & (indices < experts * ranks), indices // experts, ranks).long()
    counts = owners.new_zeros(ranks + 1, PIECES * piece).scatter_add_(0, owners.T, owners.new_ones(top_k, tokens))
    return owners, counts[:ranks].view(ranks, PIECES, piece)


def count(indices: Tensor, table: Tensor, experts: int, digest: int) -> None:
    """As `count_tokens`, into these buffers."""
    counts = _choices_by_rank(indices, len(sent := table[0]), experts)[1]
    sent[:, 0], sent[:, 1] = digest, indices.numel()
    sent[:, DISPATCHED:SLOTS], sent[:, SLOTS:] = (counts > 0).sum(2), counts.sum(2)


def _runs(table: Tensor, own: int, chunks: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each rank and piece: its tokens, its exchange, and what to add to a place by rank for that by exchange."""
    lengths = table[:, DISPATCHED:SLOTS].flatten()
    pieces = torch.arange(1, PIECES + 1, device=table.device)
    exchanges = (1 + (pieces * max(chunks - 1, 1) - 1) // PIECES).repeat(len(table), 1)
    exchanges[own] = 0
    order = exchanges.flatten().argsort(stable=True)
    return lengths, exchanges.flatten(), lengths[order].cumsum(0)[order.argsort()] - lengths.cumsum(0)


def place(
    indices: Tensor, payload: Tensor, table: Tensor, places: Tensor, routing: Tensor, experts: int,
    own: int, chunks: int | None,
) -> None:  # fmt: skip
    """As `place_tokens`, into these buffers."""
    top_k, ranks = indices.shape[1], table.shape[1]
    owners, counts = _choices_by_rank(indices, ranks, experts)
    chunks = count_chunks(int(table[1, :, 1].sum()) // ranks, experts, ranks, chunks)
    ranked = (counts > 0).flatten().cumsum(0).view_as(counts) - 1
    by_exchange = ranked + _runs(table[0], own, chunks)[2].view(ranks, PIECES, 1)
    ranked, by_exchange = (each.flatten(1).gather(0, owners.T % ranks).T for each in (ranked, by_exchange))
    is_routed, is_repeat = owners < ranks, (owners[:, :, None] == owners[:, None, :]).tril(-1).any(2)
    places.copy_(by_exchange.where(is_routed & ~is_repeat, -1))
    tokens, choices = torch.where(is_routed)
    routing[:, :top_k], routing[:, top_k:] = experts, 0
    for first, values in ((0, indices % experts), (top_k, payload)):
        routing[ranked[tokens, choices], first + choices] = values[tokens, choices].to(routing.dtype)


def admit(routing: Tensor, table: Tensor, groups: Tensor, payload: Tensor, own: int, chunks: int) -> None:
    """As `admit_tokens`, into these buffers."""
    lengths, exchanges, shifts = _runs(table[1], own, chunks)
    runs = torch.repeat_interleave(lengths)
    arrivals = torch.arange(len(runs), device=routing.device) + shifts[runs]
    choices, bits = routing[: len(runs)].chunk(2, dim=1)
    groups.fill_(-1)[arrivals] = choices.int() * chunks + (exchanges[runs, None] % chunks).int()
    payload.zero_()[arrivals] = bits.to(payload.dtype)


def dispatch(values: Tensor, places: Tensor, inbound: Tensor, outbound: Tensor, staying: int, zeros: Tensor) -> None:
    """As `dispatch_rows`."""
    tokens, choices = torch.where(places >= 0)
    in_order = tokens[places[tokens, choices].argsort()]
    values = pack(values) if is_packed(inbound) else values.to(inbound.dtype)
    torch.index_select(values, 0, in_order[:staying], out=inbound[:staying])
    torch.index_select(values, 0, in_order[staying:], out=outbound[staying:])
    zeros.zero_()


def _tails(rows: Tensor, top_k: int) -> Tensor:
    return rows.view(torch.promote_types(rows.dtype, torch.float32))[:, -top_k:]


def send_back(
    row_of_slot: Tensor, first: int, end: int, rows: Tensor | None, weights: Tensor | None, by_row: Tensor | None,
    out: Tensor,
) -> None:  # fmt: skip
    """As `return_rows`."""
    own, out = row_of_slot[first:end], out[: end - first]
    if rows is not None:
        combine(rows, own, None if weights is None else weights[first:end], out[:, : rows.shape[1]])
    if by_row is not None:
        _tails(out, own.shape[1]).copy_(by_row[own].where(own >= 0, 0))


def collect(places: Tensor, first: int, end: int, returned: Tensor, out: Tensor | None, by_slot: Tensor | None) -> None:
    """As `collect_rows`."""
    if out is not None:
        combine(returned[:, : out.shape[1]], places[first:end], None, out[first:end])
    if by_slot is not None:
        combine(_tails(returned, places.shape[1]), places[first:end], None, by_slot[first:end])
