"""`grouped_sparse_attention`: its documentation and its argument checks."""

from typing import Literal, overload

import torch
from torch import Tensor

from sparsemesh.core.arguments import (
    check_flag,
    check_floats,
    check_integers,
    check_shape,
    in_one_dtype,
    integers,
    positive_number,
    whole_number,
)
from sparsemesh.sparse.grouped import autograd, operators
from sparsemesh.sparse.grouped.problem import LARGEST_BLOCK


@overload
def grouped_sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor, *,
    scale: float | None = None, block: int = 1, origin: Tensor | None = None, start: Tensor | None = None,
    end: Tensor | None = None, return_lse: Literal[False] = False,
) -> Tensor: ...  # fmt: skip
@overload
def grouped_sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor, *,
    scale: float | None = None, block: int = 1, origin: Tensor | None = None, start: Tensor | None = None,
    end: Tensor | None = None, return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def grouped_sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor, *,
    scale: float | None = None, block: int = 1, origin: Tensor | None = None, start: Tensor | None = None,
    end: Tensor | None = None, return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    """Grouped-query attention of each query to its listed tokens, or blocks of tokens.

    Index i names the `block` tokens from `origin + i * block`. A query attends to those of them that exist and lie in
    `[start, end)`. A list is a set: its order does not matter, a repeat counts once, and a negative index is skipped.
    A query with no token gets zeros, a log-sum-exp of -inf, and zero gradients. Under autocast, q, k and v are cast to
    autocast's dtype.

    Every result repeats bitwise. Under `torch.use_deterministic_algorithms(True)`, a query's output also has the same
    bits in any batch.

    Args:
        q: `[batch, t_q, heads, dim]`. Head h reads KV head `h // (heads // kv_heads)`.
        k: `[batch, tokens, kv_heads, dim]` in q's dtype. A transposed `[batch, kv_heads, tokens, dim]` is not copied.
        v: Like k.
        indices: `[batch, t_q, 1 or kv_heads, n]` in int32 or int64: one list for all KV heads, or one for each.
        scale: Positive. The default is `dim ** -0.5`.
        block: The consecutive tokens that an index names, from 1 to 1024.
        origin: Where block 0 begins, such as the first token of the query's document: from -2**30, and by default 0.
            Like the next two it is `[batch, t_q]` in int32 or int64, with size 1 where queries share an entry.
        start: The first token that the query may see. The default is 0.
        end: The first token that it may not see. For causal blocks, give its position plus 1. The default hides none.
        return_lse: Also return the natural log-sum-exp of the scaled logits. It has a gradient too.

    Returns:
        `[batch, t_q, heads, dim]` in q's dtype, and on request `[batch, t_q, heads]` in float32.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value.
    """
    _check_heads(q, k, v, indices)
    check_flag("return_lse", return_lse)
    block = whole_number("block", block, 1, LARGEST_BLOCK)
    scale = positive_number("scale", q.shape[3] ** -0.5 if scale is None else scale)
    bounds = _bounds(q, k.shape[1], origin=origin, start=start, end=end)
    q, k, v = in_one_dtype(q, k=k, v=v)
    out, lse = autograd.grouped_forward(q, k, v, operators.grouped_lists(indices), bounds, block, scale)
    return (out, lse) if return_lse else out


def _check_heads(q: Tensor, k: Tensor, v: Tensor, indices: Tensor) -> None:
    check_floats("q", q, None, batch=None, t_q=None, heads=None, dim=None)
    batch, queries, heads, dim = q.shape
    check_floats("k", k, q.device, batch=batch, tokens=None, kv_heads=None, dim=dim)
    _, tokens, kv_heads, _ = k.shape
    check_floats("v", v, q.device, batch=batch, tokens=tokens, kv_heads=kv_heads, dim=dim)
    if not (heads and dim and kv_heads) or heads % kv_heads:
        raise ValueError(
            f"q has {heads} heads of {dim}, and k has {kv_heads}: give each KV head the same number of query heads, at "
            "least one, and put the tokens before the heads"
        )
    check_integers("indices", indices, q.device)
    check_shape("indices", indices, batch=batch, t_q=queries, lists=None, n=None)
    if indices.shape[2] not in (1, kv_heads):
        raise ValueError(
            f"indices has {indices.shape[2]} lists a query: give 1, or one for each of {kv_heads} KV heads"
        )


def _bounds(q: Tensor, tokens: int, **given: Tensor | None) -> Tensor | None:
    if all(each is None for each in given.values()):
        return None
    columns = [
        q.new_full((), tokens if name == "end" else 0, dtype=torch.int64) if each is None
        else integers(name, each, "query", q.shape[:2], q.device).long()
        for name, each in given.items()
    ]  # fmt: skip
    return torch.stack([each.expand(q.shape[:2]) for each in columns], 2)
