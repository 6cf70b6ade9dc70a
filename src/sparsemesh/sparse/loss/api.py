"""`indexer_loss`: its documentation and its argument checks."""

import torch
from torch import Tensor

from sparsemesh.core.arguments import check_floats, check_integers, check_shape, in_one_dtype, positive_number
from sparsemesh.sparse.loss import autograd


def indexer_loss(
    index_q: Tensor, index_keys: Tensor, weights: Tensor, q: Tensor, kv: Tensor, lse: Tensor, indices: Tensor,
    *, scale: float, index_scale: float | None = None,
) -> Tensor:  # fmt: skip
    """For each query, how far the indexer's scores are from the attention's choices among the listed tokens.

    It is KL(target ‖ softmax of the scores), as in the DeepSeek-V3.2 report. The target is the attention probabilities,
    `exp(q · kv * scale - lse)`, summed over the heads and normalised over the list. The scores are `index_scores`'.
    Only `index_q`, `index_keys` and `weights` get gradients. Under autocast, queries and keys are cast to its dtype.

    As in `sparse_attention`, an index that names no token is skipped, and a repeated one counts each time. A query with
    no token has a loss of 0. On a GPU the gradient of `index_keys` is summed with atomics, so its last bits vary,
    unless `torch.use_deterministic_algorithms(True)` is set.

    Args:
        index_q: `[batch, t_q, index_heads, index_dim]` in q's dtype.
        index_keys: `[batch, tokens, index_dim]` in q's dtype.
        weights: `[batch, t_q, index_heads]`, in any floating dtype.
        q: `[batch, t_q, heads, dim]`, as `sparse_attention` was given it.
        kv: `[batch, tokens, dim]`, likewise.
        lse: `[batch, t_q, heads]`, as it returned it. With sinks, give `torch.logaddexp(lse, sinks)`.
        indices: `[batch, t_q, k]` in int32 or int64, as it was given them.
        scale: The attention's.
        index_scale: The indexer's. The default is `index_dim ** -0.5`.

    Returns:
        `[batch, t_q]` in float32, or float64 if q is.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value.
    """
    check_floats("q", q, None, batch=None, t_q=None, heads=None, dim=None)
    (batch, queries, heads, dim), device = q.shape, q.device
    check_floats("kv", kv, device, batch=batch, tokens=None, dim=dim)
    check_floats("lse", lse, device, batch=batch, t_q=queries, heads=heads)
    check_floats("index_q", index_q, device, batch=batch, t_q=queries, index_heads=None, index_dim=None)
    index_heads, index_dim = index_q.shape[2:]
    check_floats("index_keys", index_keys, device, batch=batch, tokens=kv.shape[1], index_dim=index_dim)
    check_floats("weights", weights, device, batch=batch, t_q=queries, index_heads=index_heads)
    check_integers("indices", indices, device)
    check_shape("indices", indices, batch=batch, t_q=queries, k=None)
    for name, each in (("q", q), ("index_q", index_q)):
        if each.shape[2] == 0 or each.shape[3] == 0:
            raise ValueError(f"{name} must have at least one head of at least one column, got {list(each.shape)}")
    if lse.element_size() < 4:
        raise TypeError(f"lse must be float32 or float64, got {lse.dtype}: give it as sparse_attention returned it")
    scale = positive_number("scale", scale)
    index_scale = positive_number("index_scale", index_dim**-0.5 if index_scale is None else index_scale)
    q, kv, index_q, index_keys = in_one_dtype(q.detach(), kv=kv.detach(), index_q=index_q, index_keys=index_keys)
    wide = torch.promote_types(q.dtype, torch.float32)
    student = index_q, index_keys, weights.to(wide), indices, index_scale
    loss: Tensor = autograd.loss_forward(*student, q, kv, lse.detach().to(wide), scale)[0]
    return loss
