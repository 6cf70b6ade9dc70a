"""`select_topk` and `select_pools`: their documentation and their argument checks."""

from torch import Tensor

from sparsemesh.core.arguments import check_flag, check_tensor, integers, whole_number
from sparsemesh.selection.operators import select
from sparsemesh.selection.problem import INFINITY_BITS, MAX_TOKENS

MAX_POOL = 16


def select_topk(scores: Tensor, k: int, *, lengths: Tensor | None = None) -> Tensor:
    """The indices of each row's `k` highest finite scores, in ascending order of index.

    NaN and both infinities are never chosen. Equal scores go to the lower index, and -0.0 equals 0.0. So the result is
    the same on every device, and on a GPU nothing waits for the host.

    Args:
        scores: `[..., n]` in float32, bfloat16 or float16, with any strides.
        k: How many to choose. It may be more than n.
        lengths: `[...]`, with size 1 where rows share an entry, in int32 or int64 on the same device. Only this many
            of a row's first scores are looked at. Zero or less gives an empty row, and more than n the whole row.

    Returns:
        `[..., k]` in int32. A row with fewer than `k` candidates ends in -1.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value.
    """
    _check_scores(scores, "[..., n]", dimensions=1)
    k = whole_number("k", k, 0, MAX_TOKENS)
    if lengths is not None:
        lengths = integers("lengths", lengths, "row", scores.shape[:-1], scores.device)
    chosen: Tensor = select(scores, k, 1, k, lengths, None, None)
    return chosen


def select_pools(
    scores: Tensor, select_k: int, *, pool: int, first_pos: int | Tensor, tail: bool = True, width: int | None = None
) -> Tensor:
    """The tokens of each query's `select_k` best pools, then those that it sees past the last whole pool.

    Pools are chosen as by `select_topk`, and pool p stands for the tokens from `p * pool`. Nothing is masked here: give
    -inf to the pools that a query may not see. That includes the one that is not yet whole, or its tokens come twice.

    Args:
        scores: `[..., t_q, n_pools]` in float32, bfloat16 or float16, with any strides.
        select_k: How many pools to choose.
        pool: The consecutive tokens in one pool, from 1 to 16.
        first_pos: The position of the first query, so that row t sees `first_pos + t + 1` tokens. A number up to
            2**30, or a tensor `[...]` with one for each sequence, in int32 or int64 on the same device. A CUDA graph
            keeps a number, and reads a tensor anew at each replay. A row that a tensor leaves with no tokens, or with
            2**31 or more, has no tail.
        tail: Whether the tokens that are not yet a whole pool follow the chosen ones.
        width: The slots in a row of the result. The default, and the least, is `select_k * pool`, and `pool - 1` more
            with a tail.

    Returns:
        `[..., t_q, width]` in int32. Each row ends in as many -1 as it has room left.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value.
    """
    pool = whole_number("pool", pool, 1, MAX_POOL)
    _check_scores(scores, "[..., t_q, n_pools]", dimensions=2)
    check_flag("tail", tail)
    tail_size = pool - 1 if tail else 0
    select_k = whole_number("select_k", select_k, 0, (MAX_TOKENS - tail_size) // pool)
    least = select_k * pool + tail_size
    width = least if width is None else whole_number("width", width, 0, MAX_TOKENS)
    if width < least:
        raise ValueError(
            f"width is {width}, but {select_k} pools of {pool}{' and a tail' if tail_size else ''} need {least} slots: "
            "give that many or more, or leave it out"
        )
    if isinstance(first_pos, Tensor):
        positions, first = integers("first_pos", first_pos, "sequence", scores.shape[:-2], scores.device), None
    else:
        positions, first = None, whole_number("first_pos", first_pos, 0, MAX_TOKENS)
    tokens: Tensor = select(scores, select_k, pool, width, None, *((positions, first) if tail_size else (None, None)))
    return tokens


def _check_scores(scores: Tensor, pattern: str, dimensions: int) -> None:
    check_tensor("scores", scores)
    if scores.dtype not in INFINITY_BITS:
        raise TypeError(f"scores must be float32, bfloat16 or float16, got {scores.dtype}: cast them")
    if scores.dim() < dimensions:
        raise ValueError(f"scores must be {pattern}, got {list(scores.shape)}: add a dimension with `scores[None]`")
