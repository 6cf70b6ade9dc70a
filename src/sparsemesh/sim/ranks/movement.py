"""The values that each collective delivers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor

from sparsemesh.sim.compute.meter import unmetered
from sparsemesh.sim.compute.shapes import forget, has_values
from sparsemesh.sim.ranks.post import Post

OPERATORS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    **dict.fromkeys(("sum", "avg", "premul_sum"), torch.add),
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


def deliver(posts: Sequence[Post]) -> None:
    """Fill what a collective's posts receive, or those of a send and its receive. Then let go of the tensors."""
    with unmetered(), torch.inference_mode():
        if all(has_values(tensor) for post in posts for tensor in post.sends):
            for post, values in zip(posts, _received(posts), strict=True):
                _fill(post.receives, values)
        else:
            for tensor in (tensor for post in posts for tensor in post.receives):
                forget(tensor)
    for post in posts:
        post.sends, post.receives = [], []


def echo(post: Post, ranks: int) -> None:
    """`deliver` for one rank of many whose values are all alike. What only a peer would know has no values."""
    if post.op == "all_to_all" and post.counts == post.counts_received:
        deliver([replace(post, op="broadcast")])
    elif post.op in ("all_reduce", "all_gather", "reduce_scatter") and all(map(has_values, post.sends)):
        deliver([post, *(replace(post, receives=[]) for _ in range(ranks - 1))])
    else:
        for tensor in post.receives:
            forget(tensor)
    post.sends, post.receives = [], []


def _flat(post: Post) -> Tensor:
    """A copy, since a rank may receive into what it sends."""
    return torch.cat([tensor.data.reshape(-1) for tensor in post.sends] or [torch.empty(0, dtype=post.dtype)])


def _fill(tensors: list[Tensor], values: Tensor) -> None:
    start = 0
    for tensor in tensors:
        if has_values(tensor):  # Through `.data`, so that autograd sees no write, as with any backend.
            tensor.data.copy_(values[start : start + tensor.numel()].view(tensor.shape))
        start += tensor.numel()


def _reduced(posts: Sequence[Post]) -> Tensor:
    """In rank order and in the tensors' own dtype, so it rounds at each step, as a ring does."""
    operator = posts[0].operator or "sum"
    terms = (_flat(post) * post.factor if operator == "premul_sum" else _flat(post) for post in posts)
    total = reduce(OPERATORS[operator], terms)
    if operator == "avg":
        return total.div(len(posts), rounding_mode=None if total.is_floating_point() else "trunc")
    return total


def _received(posts: Sequence[Post]) -> Sequence[Tensor]:
    first = posts[0]
    match first.op:
        case "all_reduce" | "reduce":
            return [_reduced(posts)] * len(posts)
        case "reduce_scatter":
            return _reduced(posts).split(list(first.counts))  # type: ignore[no-any-return]
        case "scatter":
            return _flat(posts[first.peer or 0]).split(list(first.counts))  # type: ignore[no-any-return]
        case "all_to_all":
            chunks = [_flat(post).split(list(post.counts)) for post in posts]
            return [torch.cat(column) for column in zip(*chunks, strict=True)]
    # All that anyone sends, in rank order: one rank's for a broadcast or a message.
    return [torch.cat([_flat(post) for post in posts])] * len(posts)
