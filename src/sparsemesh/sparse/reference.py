"""The definitions that the kernels are held to. Each has its op's signature, no checks, and no care for memory."""

import torch
from torch import Tensor

from sparsemesh.core.fp8 import E4M3, round_rows


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float64 if tensor.dtype == torch.float64 else torch.float32)


def moved(positions: Tensor, by: int) -> Tensor:
    """Positions plus a number, with no overflow. Those that are clamped see nothing, or everything, either way."""
    return positions.long().clamp(-(2**40), 2**40) + by


def locate(cache: Tensor, page_table: Tensor | None, places: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The page and the row in it of `places [batch, ...]`, and which of them exist. The others get page 0, row 0."""
    pages, size = cache.shape[:2]
    sequences = torch.arange(len(places), device=places.device).view(-1, *[1] * (places.dim() - 1))
    found = (places >= 0) & (places < size * (1 if page_table is None else page_table.shape[1]))
    places = places.long() * found
    page = sequences if page_table is None else page_table[sequences, places // size].long()
    found = found & (page >= 0) & (page < pages)
    return page * found, places % size * found, found


def gather(cache: Tensor, page_table: Tensor | None, places: Tensor) -> tuple[Tensor, Tensor]:
    """The rows at `places [batch, ...]`, with zeros for those that do not exist, and which do."""
    if not cache.numel() or (page_table is not None and not page_table.numel()):
        return cache.new_zeros(*places.shape, cache.shape[2]) + cache.sum() * 0, torch.zeros_like(places).bool()
    page, row, found = locate(cache, page_table, places)
    return torch.where(found[..., None], cache[page, row], 0), found


def pool_keys(keys: Tensor, gate: Tensor, position_bias: Tensor) -> Tensor:
    """`sparsemesh.pool_keys`."""
    pool = len(position_bias)
    pools = keys.shape[1] // pool
    members, gates = (_widened(each[:, : pools * pool]).unflatten(1, (pools, pool)) for each in (keys, gate))
    return torch.sum((gates + position_bias).softmax(2) * members, 2).to(keys.dtype)


def _rotated(x: Tensor) -> Tensor:
    """Times Sylvester's Hadamard matrix, made orthonormal, in blocks of the largest power of two that divides a row."""
    size = x.shape[-1] & -x.shape[-1]
    places, shifts = (torch.arange(count, device=x.device) for count in (size, size.bit_length()))
    bits = (places[:, None] >> shifts & 1).to(x.dtype)
    signs, rows = 1 - 2 * (bits @ bits.T % 2), x.reshape(-1, size)
    # As `alpha`, the factor is not rounded to x's dtype, and comes before the sum is.
    return torch.addmm(signs[0], rows, signs, beta=0, alpha=size**-0.5).view(x.shape)


def quantize_index(x: Tensor, *, hadamard: bool = False) -> tuple[Tensor, Tensor]:
    """`sparsemesh.quantize_index`."""
    codes, scales = round_rows((_rotated(x) if hadamard else x).float())
    return codes, scales[..., 0]


def index_scores(
    q: Tensor, keys: Tensor, weights: Tensor, *,
    first_pos: int | Tensor, pool: int = 1, scale: float | None = None, page_table: Tensor | None = None,
    q_scales: Tensor | None = None, key_scales: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`sparsemesh.index_scores`, in float64 if q is. Codes that come with scales may have been cast to any dtype."""
    batch, queries, _, dim = q.shape
    places = torch.arange(keys.shape[1] * (1 if page_table is None else page_table.shape[1]), device=q.device)
    # torch has few ops for e4m3, so its rows are gathered as bytes.
    rows, found = gather(keys.view(torch.uint8) if keys.dtype == E4M3 else keys, page_table, places.expand(batch, -1))
    rows = rows.view(E4M3) if keys.dtype == E4M3 else rows
    logits = torch.einsum("bthd,bpd->bthp", _widened(q), _widened(rows)) * (dim**-0.5 if scale is None else scale)
    weights = weights.to(logits.dtype)
    scores = torch.einsum("bthp,bth->btp", logits.relu(), weights if q_scales is None else weights * q_scales)
    if key_scales is not None:
        scores = scores * gather(key_scales[..., None], page_table, places.expand(batch, -1))[0].mT
    first = moved(first_pos, 0).reshape(-1, 1, 1) if isinstance(first_pos, Tensor) else first_pos
    position = first + torch.arange(queries, device=q.device)[:, None]
    return scores.masked_fill(~found[:, None] | ((places + 1) * pool - 1 > position), -torch.inf)


def sparse_attention(
    q: Tensor, kv: Tensor, indices: Tensor, *,
    value_dim: int, scale: float, page_table: Tensor | None = None, return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    """`sparsemesh.sparse_attention`. As in eager attention, only the softmax is wider than the inputs."""
    rows, found = gather(kv, page_table, indices)
    logits = _widened(torch.einsum("bthd,btkd->bthk", q, rows)) * scale
    # A row with no key attends to its zeros, which gives zeros and zero gradients where -inf alone would give NaN.
    empty = ~found.any(-1, keepdim=True)
    logits = logits.masked_fill(~(found | empty)[:, :, None], -torch.inf)
    out = torch.einsum("bthk,btkd->bthd", logits.softmax(-1).to(q.dtype), rows[..., :value_dim])
    return (out, logits.logsumexp(-1).masked_fill(empty, -torch.inf)) if return_lse else out


def indexer_loss(
    index_q: Tensor, index_keys: Tensor, weights: Tensor, q: Tensor, kv: Tensor, lse: Tensor, indices: Tensor,
    *, scale: float, index_scale: float | None = None,
) -> Tensor:  # fmt: skip
    """`sparsemesh.indexer_loss`. As in eager attention, the matmuls are in the inputs' dtype, and the rest is wider."""
    (rows, found), (keys, _) = gather(kv, None, indices), gather(index_keys, None, indices)
    logits = _widened(torch.einsum("bthd,btkd->bthk", q, rows)) * scale
    mass = (logits - lse[..., None]).exp().sum(2).where(found, 0).detach()
    total = mass.sum(2, keepdim=True)
    target = mass / total.masked_fill(total == 0, 1)
    terms = _widened(torch.einsum("bthd,btkd->bthk", index_q, keys)).relu() * weights[..., None]
    scores = terms.sum(2) * (index_q.shape[3] ** -0.5 if index_scale is None else index_scale)
    logs = scores.masked_fill(~found & found.any(2, keepdim=True), -torch.inf).log_softmax(2)
    return (target.xlogy(target) - target * logs.where(found, 0)).sum(2)
