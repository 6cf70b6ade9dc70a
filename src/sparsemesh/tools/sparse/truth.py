"""The references of sparse attention on some parts of a call, in little memory, and holding results to them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparsemesh.sparse import reference
from sparsemesh.sparse.backends.torch import score_at_once
from sparsemesh.sparse.problem import Attention, Scales, Scoring, chunks
from sparsemesh.tools.check.findings import INACCURATE, Tensors, flaw

Parts = Sequence[tuple[slice, slice]]
"""Sequences and queries. The results of all parts are joined along one dimension of queries."""

FLOAT32_ULPS = 16
"""Slack for a result in float32. The reference's GEMMs round to nearest there, and the tensor cores' truncate."""
FP8_SUM_ULPS = 2**14
"""The same for sums of FP8 products, of which sm_89 and sm_90 keep fewer bits. It is 2**-9, where e4m3 has 2**-3."""
_BYTES_A_PART = 2**30


class Truth(NamedTuple):
    """The reference's results in the inputs' dtype, and in float64."""

    plain: Tensors
    exact: Tensors
    ulps: int = FLOAT32_ULPS

    def for_a_peer(self) -> "Truth":
        """A peer need not meet our accuracy rule. It may be off by four times as much, and a wrong mask is by more."""
        return self._replace(plain={name: each + 4 * (self.plain[name] - each) for name, each in self.exact.items()})

    def objection(self, results: Tensors) -> str | None:
        """What is wrong with some results, if anything. -inf, and rows of zeros, must be exact."""
        for name, result in results.items():
            plain, exact = self.plain[name], self.exact[name]
            found, hidden = result.reshape(exact.shape), exact.isneginf()
            shown = [each.masked_fill(hidden & each.isneginf(), 0) for each in (found, plain, exact)]
            if finding := flaw(name, shown[0], shown[1], shown[2], self.ulps * (found.dtype == torch.float32)):
                return finding
            if not torch.equal(found.isneginf(), hidden):
                return f"{INACCURATE}: {name} is not -inf where nothing is seen"
            if ((found != 0).any(-1) & (exact == 0).all(-1)).any():
                return f"{INACCURATE}: {name} is not zero in a row that nothing reaches"
        return None


def parts_of(q: Tensor, bytes_each: int) -> Parts:
    """All the queries, for a reference that takes so many bytes for each."""
    return list(chunks(q, bytes_each, _BYTES_A_PART))


def pool_truth(keys: Tensor, gate: Tensor, bias: Tensor) -> Truth:
    """`pooled`."""
    exact = reference.pool_keys(keys.double(), gate.double(), bias.double())
    return Truth({"pooled": reference.pool_keys(keys, gate, bias)}, {"pooled": exact})


def score_truth(call: Scoring, parts: Parts, scales: Scales | None = None) -> Truth:
    """`scores`."""

    def of(where: tuple[slice, slice], dtype: torch.dtype) -> Tensor:
        part, own_scales = call.part(*where), scales and scales.part(*where, call.keys.table is not None)
        keys = part.keys._replace(pages=part.keys.pages.to(dtype))
        return score_at_once(part._replace(q=part.q.to(dtype), keys=keys), own_scales).flatten(0, 1)

    dtypes = call.q.dtype, torch.float64
    plain, exact = ({"scores": torch.cat([of(part, dtype) for part in parts])} for dtype in dtypes)
    return Truth(plain, exact, FP8_SUM_ULPS if scales else FLOAT32_ULPS)


def attention_truth(call: Attention, parts: Parts, upstream: tuple[Tensor, Tensor] | None = None) -> Truth:
    """`out` and `lse`, or given their gradients `dq` and `dkv`. Only the parts' queries add to `dkv`."""
    return Truth(_attend(call, parts, upstream, call.q.dtype), _attend(call, parts, upstream, torch.float64))


def _attend(call: Attention, parts: Parts, upstream: tuple[Tensor, Tensor] | None, dtype: torch.dtype) -> Tensors:
    """Each query gets its rows as a cache of its own, so that no whole cache is copied to float64."""
    pages, table = call.kv
    grad_kv = torch.zeros(pages.shape if upstream else 0, dtype=torch.float64, device=pages.device)
    results: list[tuple[Tensor, ...]] = []
    for part in parts:
        q, kv, indices, value_dim, scale = call.part(*part)
        page, row, found = (each.flatten(0, 1) for each in reference.locate(*kv, indices))
        rows = torch.where(found[..., None], kv.pages[page, row], 0)
        q, rows = (each.to(dtype).detach().requires_grad_(bool(upstream)) for each in (q.flatten(0, 1)[:, None], rows))
        slots = torch.where(found, torch.arange(found.shape[1], device=q.device), -1)[:, None]
        out, lse = reference.sparse_attention(q, rows, slots, value_dim=value_dim, scale=scale, return_lse=True)
        if not upstream:
            results.append((out[:, 0], lse[:, 0]))
            continue
        given = [grad[part].reshape(each.shape).to(each.dtype) for grad, each in zip(upstream, (out, lse), strict=True)]
        grad_q, grad_rows = torch.autograd.grad((out, lse), (q, rows), given)
        own = grad_kv[part[0]] if table is None else grad_kv
        own.flatten(0, 1).index_add_(0, (page * pages.shape[1] + row)[found], grad_rows[found].double())
        results.append((grad_q[:, 0],))
    joined = [torch.cat(each) for each in zip(*results, strict=True)]
    return {"dq": joined[0], "dkv": grad_kv.to(dtype)} if upstream else {"out": joined[0], "lse": joined[1]}
