"""`grouped_sparse_attention` against FlexAttention on the same selection. Each is checked before it is timed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsemesh.sparse.grouped import api
from sparsemesh.sparse.grouped.menu import GROUPED_OPS
from sparsemesh.sparse.grouped.problem import Grouped
from sparsemesh.tools.bench.report import OURS, Record, failure, verdict
from sparsemesh.tools.bench.timing import Work, measure
from sparsemesh.tools.check.findings import flaw
from sparsemesh.tools.check.sampling import sampler
from sparsemesh.tools.sparse.bench_ops import config_of, only_in, picked, sample_of, sizes_of
from sparsemesh.tools.sparse.grouped.cases import GroupedSizes, Inputs, grouped_truth, options_of
from sparsemesh.tools.sparse.grouped.flex import flex_variants
from sparsemesh.tools.sparse.truth import Truth

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def _ours(call: Grouped, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out: Tensor = api.grouped_sparse_attention(q, k, v, call.lists, **options_of(call))
    return out


def _step(attend: Attend, leaves: list[Tensor], grad_out: Tensor | None) -> tuple[Tensor, ...]:
    out = attend(*leaves)
    return out.detach(), *(() if grad_out is None else torch.autograd.grad(out, leaves, grad_out))


def run_grouped(sizes: GroupedSizes, device: torch.device, backward: bool = True) -> Record:
    """Our time includes sorting and inverting the lists. FlexAttention's block mask is made beforehand."""
    call = sizes.call(device)
    leaves, parts = [each.detach().requires_grad_(backward) for each in call[:3]], sample_of(call.q)
    grad_out = sampler(device, sizes.dtype, 99)(call.q.shape, 1)
    sampled = only_in(grad_out, parts)  # Every query adds to dk and dv, so the check gives the others no gradient.
    truth = grouped_truth(Inputs(call), parts)
    if backward:
        more = grouped_truth(Inputs(call, upstream=(sampled, torch.zeros_like(sampled[..., 0]))), parts)
        truth = truth._replace(plain=truth.plain | more.plain, exact=truth.exact | more.exact)

    def check(attend: Attend, truth: Truth) -> Record:
        results = _step(attend, leaves, sampled if backward else None)
        for name, result in zip(("out", "dq", "dk", "dv"), results, strict=False):
            exact, found = truth.exact[name], picked(result, parts) if name in ("out", "dq") else result
            if finding := flaw(name, found.reshape(exact.shape), truth.plain[name], exact):
                return verdict(finding)
        return verdict(None)

    contenders: dict[str, Any] = {OURS: partial(_ours, call)} | flex_variants(call)
    records = {OURS: check(contenders[OURS], truth)}
    for name in list(contenders)[1:]:
        try:
            records[name] = check(contenders[name], truth.for_a_peer())
        except Exception as error:  # A tile that does not fit this GPU raises one of several kinds.
            records[name] = failure(error)
    right = (name for name, record in records.items() if record["status"] == "ok")
    works: dict[str, Work] = {
        name: partial(_step, contenders[name], leaves, grad_out if backward else None) for name in right
    }
    for name, timing in measure(works, device).items():
        records[name]["time"] = timing
    tiles = {op.name: config_of(op, sizes.shape, device) for op in GROUPED_OPS}
    return {"shape": sizes_of(sizes), "backward": backward, "tiles": tiles, "implementations": records}
