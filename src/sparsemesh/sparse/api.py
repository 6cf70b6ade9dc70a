"""The ops of sparse attention: their documentation and their argument checks."""

from collections.abc import Callable
from typing import Literal, overload

import torch
from torch import Tensor

from sparsemesh.core.arguments import (
    FLOATS,
    check_flag,
    check_floats,
    check_integers,
    check_shape,
    check_tensor,
    in_one_dtype,
    integers,
    positive_number,
    whole_number,
)
from sparsemesh.core.fp8 import E4M3
from sparsemesh.selection.api import MAX_POOL
from sparsemesh.selection.problem import MAX_TOKENS
from sparsemesh.sparse import autograd, operators


def pool_keys(keys: Tensor, gate: Tensor, position_bias: Tensor) -> Tensor:
    """One key for each whole pool of consecutive tokens. It carries no gradient.

    In each channel it is the average of the members' keys, weighted by a softmax over them of `gate + position_bias`.

    Args:
        keys: `[batch, tokens, dim]`. The tokens past the last whole pool are left out.
        gate: `[batch, tokens, dim]`.
        position_bias: `[pool, dim]`, where a pool has 1 to 16 tokens.

    Returns:
        `[batch, tokens // pool, dim]` in the dtype of `keys`, computed in float32.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape or device.
    """
    check_floats("keys", keys, None, batch=None, tokens=None, dim=None)
    batch, tokens, dim = keys.shape
    check_floats("gate", gate, keys.device, batch=batch, tokens=tokens, dim=dim)
    check_floats("position_bias", position_bias, keys.device, pool=None, dim=dim)
    if not 1 <= position_bias.shape[0] <= MAX_POOL:
        raise ValueError(
            f"position_bias must have one row for each of 1 to {MAX_POOL} members, got {len(position_bias)}"
        )
    pooled: Tensor = autograd.pool_keys(keys, gate, position_bias)
    return pooled


def quantize_index(x: Tensor, *, hadamard: bool = False) -> tuple[Tensor, Tensor]:
    """An indexer's queries or keys in FP8, for `index_scores` and `select_keys`. They carry no gradient.

    Each row's scale is the least power of two that brings its largest value to 448 or under. A row with an infinity or
    a NaN gets zeros, and NaN as its scale.

    Args:
        x: `[..., dim]`, in any floating dtype of 16 bits or more.
        hadamard: First rotate each row by a Hadamard matrix, as DeepSeek-V3.2 does, which spreads an outlier over the
            columns. Dot products stay as they are only if the queries and the keys are both rotated. If `dim` is no
            power of two, it rotates blocks of the largest one that divides it.

    Returns:
        The codes, `[..., dim]` in `torch.float8_e4m3fn`, and the scales that they are to be multiplied by, `[...]` in
        float32.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: x has no columns.
    """
    check_tensor("x", x)
    if x.dtype not in FLOATS:
        raise TypeError(f"x must be bfloat16, float16, float32 or float64, got {x.dtype}: give it unrounded")
    if x.dim() == 0 or x.shape[-1] == 0:
        raise ValueError(f"x must be [..., dim] with at least one column, got {list(x.shape)}")
    check_flag("hadamard", hadamard)
    codes, scales = operators.quantize_index(x.detach(), hadamard)
    return codes, scales


def index_scores(
    q: Tensor, keys: Tensor, weights: Tensor, *,
    first_pos: int | Tensor, pool: int = 1, scale: float | None = None, page_table: Tensor | None = None,
    q_scales: Tensor | None = None, key_scales: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """How much each query wants each key: the sum over heads of `relu(q · key * scale) * weight`, with no gradient.

    Query t is at position `first_pos + t`, and sees key p if the pool's last token, `(p + 1) * pool - 1`, is there or
    before. A key that it does not see gets -inf. Under autocast, q and the keys are cast to autocast's dtype.

    q and the keys may both be `torch.float8_e4m3fn`, as from `quantize_index`. They then need both their scales, which
    multiply each term after its relu, and autocast leaves them alone.

    Args:
        q: `[batch, t_q, heads, dim]`.
        keys: `[batch, n, dim]` in q's dtype, or with a table `[pages, page_size, dim]`.
        weights: `[batch, t_q, heads]`, in any floating dtype.
        first_pos: A number, or `[batch]` in int32 or int64. A CUDA graph keeps a number, and reads a tensor anew at
            each replay. A tensor's entries may be negative: a query at a negative position sees nothing.
        pool: The consecutive tokens that a key stands for, from 1 to 16.
        scale: Positive. The default is `dim ** -0.5`.
        page_table: `[batch, n_pages]` in int32 or int64. Key p of sequence b is row `p % page_size` of the page
            `page_table[b, p // page_size]`. An entry that names no page, such as -1, hides its keys.
        q_scales: For FP8, `[batch, t_q, heads]` in float32.
        key_scales: For FP8, `[batch, n]` in float32, or with a table `[pages, page_size]`.

    Returns:
        `[batch, t_q, n]` in float32, where with a table n is `n_pages * page_size`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value.
    """
    checked = _scoring(q, keys, weights, first_pos, pool, scale, page_table, q_scales, key_scales)
    scores: Tensor = autograd.index_scores(*checked)
    return scores


def select_keys(
    q: Tensor, keys: Tensor, weights: Tensor, select_k: int, *,
    first_pos: int | Tensor, pool: int = 1, scale: float | None = None, page_table: Tensor | None = None,
    tail: bool = True, q_scales: Tensor | None = None, key_scales: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`select_pools` of `index_scores`, a chunk of queries at a time, so that memory is linear in the length.

    The arguments and the errors are those of the two.

    Returns:
        The indices for `sparse_attention`: `[batch, t_q, select_k * pool]` in int32, and `pool - 1` wider with a tail.
    """
    checked = _scoring(q, keys, weights, first_pos, pool, scale, page_table, q_scales, key_scales)
    q, keys, page_table, weights, positions, first, pool, scale, *scales = checked
    scales = [None if each is None else each.detach() for each in scales]
    scoring = q.detach(), keys.detach(), page_table, weights.detach(), positions, first, pool, scale, *scales
    check_flag("tail", tail)
    tail_size = pool - 1 if tail else 0
    select_k = whole_number("select_k", select_k, 0, (MAX_TOKENS - tail_size) // pool)
    tokens: Tensor = operators.select_keys(select_k, select_k * pool + tail_size, *scoring)
    return tokens


@overload
def sparse_attention(
    q: Tensor, kv: Tensor, indices: Tensor, *,
    value_dim: int, scale: float, page_table: Tensor | None = None, return_lse: Literal[False] = False,
) -> Tensor: ...  # fmt: skip
@overload
def sparse_attention(
    q: Tensor, kv: Tensor, indices: Tensor, *,
    value_dim: int, scale: float, page_table: Tensor | None = None, return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def sparse_attention(
    q: Tensor, kv: Tensor, indices: Tensor, *,
    value_dim: int, scale: float, page_table: Tensor | None = None, return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    """Attention of each query to its listed rows of a KV cache that all heads share, as in absorbed MLA.

    A whole row is the key, and its first `value_dim` columns are the value. An index that names no row, such as -1, is
    skipped wherever it stands, and a repeated one counts each time. Nothing else is masked. A query with no row gets
    zeros, a log-sum-exp of -inf, and zero gradients. Under autocast, q and kv are cast to autocast's dtype.

    On a GPU the gradient of kv is summed with atomics, so its last bits vary. Under
    `torch.use_deterministic_algorithms(True)` it repeats, more slowly, and a query's output has the same bits in any
    batch.

    Args:
        q: `[batch, t_q, heads, dim]`.
        kv: `[batch, tokens, dim]` in q's dtype, or with a table `[pages, page_size, dim]`.
        indices: `[batch, t_q, k]` in int32 or int64: tokens of the query's own sequence.
        value_dim: From 1 to `dim`.
        scale: Positive. The logits are multiplied by it before the softmax.
        page_table: `[batch, n_pages]` in int32 or int64. Token i of sequence b is row `i % page_size` of the page
            `page_table[b, i // page_size]`. An entry that names no page, such as -1, hides its tokens.
        return_lse: Also return the natural log-sum-exp of the scaled logits. It has a gradient too.

    Returns:
        `[batch, t_q, heads, value_dim]` in q's dtype, and on request `[batch, t_q, heads]` in float32.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value.
    """
    q, kv = _queries_and_cache(q, "kv", kv, page_table)
    check_integers("indices", indices, q.device)
    check_shape("indices", indices, batch=q.shape[0], t_q=q.shape[1], k=None)
    check_flag("return_lse", return_lse)
    value_dim = whole_number("value_dim", value_dim, 1, q.shape[3])
    out, lse = autograd.sparse_forward(q, kv, page_table, indices, value_dim, positive_number("scale", scale))
    return (out, lse) if return_lse else out


def _queries_and_cache(q: Tensor, name: str, cache: Tensor, page_table: Tensor | None) -> list[Tensor]:
    """Both, in the dtype that the matmuls take."""
    _check_layouts(check_floats, q, name, cache, page_table)
    return in_one_dtype(q, **{name: cache})


def _check_layouts(check: Callable[..., None], q: Tensor, name: str, cache: Tensor, page_table: Tensor | None) -> None:
    """`check` is given each of the two, as `check_floats` would be."""
    check("q", q, None, batch=None, t_q=None, heads=None, dim=None)
    batch, _, heads, dim = q.shape
    if heads == 0 or dim == 0:
        raise ValueError(f"q must have at least one head of at least one column, got {list(q.shape)}")
    if page_table is None:
        check(name, cache, q.device, batch=batch, tokens=None, dim=dim)
    else:
        check(name, cache, q.device, pages=None, page_size=None, dim=dim)
        check_integers("page_table", page_table, q.device)
        check_shape("page_table", page_table, batch=batch, n_pages=None)


def _check_codes(name: str, tensor: Tensor, device: torch.device | None, **sizes: int | None) -> None:
    check_tensor(name, tensor, device)
    if tensor.dtype != E4M3:
        raise TypeError(
            f"{name} must be {E4M3}, got {tensor.dtype}: in FP8, give q, keys, q_scales and key_scales as "
            "sparsemesh.quantize_index makes them, and otherwise give no scales"
        )
    check_shape(name, tensor, **sizes)


def _check_scales(name: str, scales: Tensor | None, device: torch.device, **sizes: int) -> None:
    if scales is None:
        raise TypeError(f"{name} is missing: FP8 needs both q_scales and key_scales, as from sparsemesh.quantize_index")
    check_tensor(name, scales, device)
    if scales.dtype != torch.float32:
        raise TypeError(f"{name} must be float32, got {scales.dtype}: cast it")
    check_shape(name, scales, **sizes)


def _is_e4m3(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.dtype == E4M3


def _scoring(
    q: Tensor, keys: Tensor, weights: Tensor,
    first_pos: int | Tensor, pool: int, scale: float | None, page_table: Tensor | None,
    q_scales: Tensor | None, key_scales: Tensor | None,
) -> tuple[
    Tensor, Tensor, Tensor | None, Tensor, Tensor | None, int, int, float, Tensor | None, Tensor | None
]:  # fmt: skip
    """The operators' arguments."""
    if q_scales is None and key_scales is None and not (_is_e4m3(q) or _is_e4m3(keys)):
        q, keys = _queries_and_cache(q, "keys", keys, page_table)
    else:
        _check_layouts(_check_codes, q, "keys", keys, page_table)
        _check_scales("q_scales", q_scales, q.device, batch=q.shape[0], t_q=q.shape[1], heads=q.shape[2])
        outer, inner = ("batch", "tokens") if page_table is None else ("pages", "page_size")
        _check_scales("key_scales", key_scales, q.device, **{outer: keys.shape[0], inner: keys.shape[1]})
    batch, queries, heads, dim = q.shape
    check_floats("weights", weights, q.device, batch=batch, t_q=queries, heads=heads)
    if isinstance(first_pos, Tensor):
        positions, first = integers("first_pos", first_pos, "sequence", (batch,), q.device), 0
    else:
        positions, first = None, whole_number("first_pos", first_pos, 0, MAX_TOKENS)
    pool = whole_number("pool", pool, 1, MAX_POOL)
    scale = positive_number("scale", dim**-0.5 if scale is None else scale)
    return q, keys, page_table, weights, positions, first, pool, scale, q_scales, key_scales
