"""`ring_attention`, `ring_attention_by_head` and `ring_decode`: their documentation and their argument checks."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsemesh.core.arguments import check_flag, check_floats, in_one_dtype, positive_number, whole_number
from sparsemesh.ring import passes
from sparsemesh.ring.autograd import attend
from sparsemesh.ring.blocks import Window
from sparsemesh.ring.comm import Resume
from sparsemesh.ring.eager import eagerly
from sparsemesh.ring.plan import SequencePlan


@eagerly
def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, plan: SequencePlan, *,
    causal: bool = False, window: int | None = None, scale: float | None = None, sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Exact attention over a sequence that is split among ranks. All of them call it, and run its backward.

    Args:
        q: `[batch, tokens, heads, dim]`: this rank's shard, as `plan.shard(..., 1)` gives it.
        k: `[batch, tokens, kv_heads, dim]`. Each KV head serves `heads / kv_heads` consecutive query heads.
        v: `[batch, tokens, kv_heads, value_dim]`.
        plan: Says where the tokens are, and which documents they belong to.
        causal: A query sees no later key.
        window: A query sees so many keys back, its own included, and unless `causal` as many ahead.
        scale: Multiplies the scores. Default: `dim ** -0.5`.
        sinks: `[heads]`: a score that joins each of a head's softmaxes, unscaled, and brings no value. Its gradient is
            from this rank's queries, like that of any parameter which all ranks hold.

    Returns:
        `[batch, tokens, heads, value_dim]`: this rank's shard of what one device would compute.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shard does not match the plan, an argument has the wrong value, or ranks disagree.
        RuntimeError: In backward, another rank is in that of another call. Or a first call is in a CUDA graph.
    """
    call = _checked(ring_attention.__name__, q, k, v, plan, causal, window, scale, sinks)
    return attend(*call.tensors, plan.local.steps(call.window), plan.local.comm, call.scale, call.resume)


@eagerly
def ring_attention_by_head(
    q: Tensor, k: Tensor, v: Tensor, plan: SequencePlan, *,
    causal: bool = False, window: int | None = None, scale: float | None = None, sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """The same with the queries split by head, while the keys and values are still split by the plan.

    q is `[batch, queries, own heads, dim]`: the last so many tokens of the whole sequence, up to all of them, with this
    rank's part of the query heads of **each** KV head. The result has the same tokens and heads.
    """
    call = _checked(ring_attention_by_head.__name__, q, k, v, plan, causal, window, scale, sinks)
    steps = plan.local.steps(call.window, q.shape[1])
    return attend(*call.tensors, steps, plan.local.comm, call.scale, call.resume)


@eagerly
def ring_decode(
    q: Tensor, k: Tensor, v: Tensor, plan: SequencePlan, *,
    causal: bool = True, window: int | None = None, scale: float | None = None, sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Attention of a few new tokens over a long KV cache, which is neither sent nor copied: the queries travel.

    `plan` is from `SequencePlan.extend`. q is this rank's shard of the new tokens, which is often empty. k and v are
    its KV cache, with those tokens appended. All else is as in `ring_attention`, but there is no gradient.
    """
    call = _checked(ring_decode.__name__, q, k, v, plan, causal, window, scale, sinks)
    return passes.decode(*call.tensors, plan.local.blocks(call.window), plan.sizes, plan.local.comm, call.scale)


class _Call(NamedTuple):
    tensors: tuple[Tensor, Tensor, Tensor, Tensor | None]
    window: Window
    scale: float
    resume: Resume


def _checked(
    name: str, q: Tensor, k: Tensor, v: Tensor, plan: SequencePlan,
    causal: bool, window: int | None, scale: float | None, sinks: Tensor | None,
) -> _Call:  # fmt: skip
    """First all that a rank can see alone, so that it refuses before anything is sent."""
    if not isinstance(plan, SequencePlan):
        raise TypeError(f"plan must be a SequencePlan, got {type(plan).__name__}: make one from the whole length")
    check_flag("causal", causal)
    window = None if window is None else whole_number("window", window, 1, 2**63 - 1)
    q, k, v = _tensors(q, k, v)
    if sinks is not None:
        check_floats("sinks", sinks, q.device, heads=q.shape[2])
    tensors, scale = (q, k, v, sinks), positive_number("scale", q.shape[3] ** -0.5 if scale is None else scale)
    local, by_head = plan.local, name == ring_attention_by_head.__name__
    if by_head and not 1 <= q.shape[1] <= plan.length:
        raise ValueError(f"q has {q.shape[1]} tokens: give the last 1 to {plan.length} of the sequence")
    if not by_head:
        _check_shard("q", q, plan.sizes[local.rank], local.rank)
    _check_shard("k", k, sum(map(len, local.partition.spans[local.rank])), local.rank)
    learns = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)
    if name == ring_decode.__name__ and learns:
        raise ValueError("ring_decode has no gradient: call it under torch.no_grad(), or use ring_attention")
    terms = {
        "the function": name,
        "the hash of the plan's length and cu_seqlens": local.fingerprint,
        "the batch": q.shape[0],
        "the number of queries": q.shape[1] if by_head else None,
        "heads": q.shape[2],
        "kv_heads": k.shape[2],
        "dim": k.shape[3],
        "value_dim": v.shape[3],
        "the dtype": q.dtype,
        "causal": causal,
        "window": window,
        "scale": scale,
        "whether there are sinks": sinks is not None,
    }
    return _Call(tensors, Window.of(causal, window, plan.length), scale, local.comm.begin(name, terms, q.device))


def _check_shard(name: str, x: Tensor, tokens: int, rank: int) -> None:
    if x.shape[1] != tokens:
        raise ValueError(
            f"{name} has {x.shape[1]} tokens, but the plan gives rank {rank} {tokens}: "
            "pass what plan.shard gives, as [batch, tokens, heads, dim]"
        )


def _tensors(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """In the dtype that the matmuls take."""
    check_floats("q", q, None, batch=None, tokens=None, heads=None, dim=None)
    batch, _, heads, dim = q.shape
    check_floats("k", k, q.device, batch=batch, tokens=None, kv_heads=None, dim=dim)
    check_floats("v", v, q.device, batch=batch, tokens=k.shape[1], kv_heads=k.shape[2], value_dim=None)
    if 0 in (batch, heads, dim, *v.shape[2:]):
        raise ValueError(f"only the tokens of q and v may be empty, got {list(q.shape)} and {list(v.shape)}")
    if heads % k.shape[2]:
        raise ValueError(
            f"q has {heads} heads, which is no multiple of k's {k.shape[2]}: pass [batch, tokens, heads, dim]"
        )
    return in_one_dtype(q, k=k, v=v)
