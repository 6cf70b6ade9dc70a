"""Caches and lists of indices for sparse attention: usual ones to time, and hard ones to check."""

import torch
from torch import Tensor

from sparsemesh.sparse.problem import KVCache
from sparsemesh.tools.check.sampling import sampler

_TILE, _FEW, _KINDS = 64, 20, 7
_DRAWN_AT_ONCE = 2**26


def make_cache(
    sizes: tuple[int, int, int], page: int | None, hard: bool, dtype: torch.dtype, device: torch.device, seed: int
) -> KVCache:
    """`sizes` is sequences, rows and width. Pages are shuffled.

    A hard cache lies between two pages of NaN. Its table lacks some pages, which hold NaN too.
    """
    batch, rows, dim = sizes
    count, guard = batch * (rows // page) if page else batch, int(hard)
    memory = sampler(device, dtype, seed)((count + 2 * guard, page or rows, dim), 1)
    pages = memory[guard : guard + count]
    if device.type == "meta":
        return KVCache(pages, torch.empty(batch, rows // page, dtype=torch.int32, device=device) if page else None)
    if hard:
        memory[0] = memory[-1] = torch.nan
    if not page:
        return KVCache(pages)
    table = torch.randperm(count, generator=torch.Generator().manual_seed(seed))
    if hard:
        # Page 0 is among them, since a kernel may send what it does not find there.
        missing = table % 11 == 0
        pages[::11] = torch.nan
        table = torch.where(missing, torch.where(table % 2 == 0, -1, count), table)
    return KVCache(pages, table.view(batch, -1).int().to(device))


def usual_lists(queries: int, k: int, tokens: int, device: torch.device, seed: int) -> Tensor:
    """`[queries, k]` in int32, as the selector gives them: distinct, random and ascending."""
    normal, step = sampler(device, torch.float32, seed), max(_DRAWN_AT_ONCE // tokens, 1)
    drawn = (normal((min(step, queries - first), tokens), 1) for first in range(0, queries, step))
    return torch.cat([each.topk(k).indices.sort().values.int() for each in drawn])


def hard_lists(queries: int, k: int, tokens: int, dtype: torch.dtype, seed: int) -> Tensor:
    """`[queries, k]` on the CPU, in no order, with repeats, and with -1 and indices past the cache anywhere."""
    generator = torch.Generator().manual_seed(seed)
    valid = torch.randint(tokens, (queries, k), generator=generator)
    valid[:, k // 2] = valid[:, 0]
    valid[::2, -1], valid[::3, k // 3] = tokens - 1, 0
    # The last would be valid if it were cut to 32 bits.
    far = valid + 2**32 if dtype == torch.int64 else torch.full_like(valid, 2**31 - 1)
    lists, luck = valid.clone(), torch.randint(16, (queries, k), generator=generator)
    nothing = torch.tensor(-1)
    for number, absent in enumerate((nothing, nothing, torch.tensor(tokens), valid + tokens, far)):
        lists = torch.where(luck == number, absent, lists)
    lists[0::_KINDS] = valid[0::_KINDS]
    lists[1::_KINDS] = -1
    lists[2::_KINDS, :-_FEW] = -1
    lists[3::_KINDS, k // 2 :] = -1
    lists[4::_KINDS].masked_fill_(torch.arange(k) // _TILE % 2 == 1, -1)
    return lists.to(dtype)
