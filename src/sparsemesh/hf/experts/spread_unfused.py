"""Experts that are spread over ranks and run unfused: the module's own activation and norm, on the local experts.

Only the matrices and their biases are spread. Any other parameter stays whole on every rank, and a norm is given each
row's expert among all E. So nobody has to guess whether a dimension of it counts experts.
"""

import zlib
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.func import functional_call
from transformers.integrations.moe import _grouped_linear

from sparsemesh.core.agreement import Terms
from sparsemesh.core.groups import meeting_place
from sparsemesh.hf.experts.gates import apply_gate, other_option
from sparsemesh.moe.parallel.sharded import is_sharded, local_experts_of
from sparsemesh.moe.parallel.terms import meet
from sparsemesh.moe.parallel.unfused import check_eager, dispatch_and_combine

_NORM = "has_post_expert_norm"
_TERMS = (
    "H", "I", "K", "the experts' class", "the dtype", "expert_weights' dtype",
    "x.requires_grad", "expert_weights.requires_grad", "the parameters that need a gradient",
)  # fmt: skip


def check_steps(module: nn.Module) -> None:
    """Raise ValueError if the module declares a step that only its own forward, on all the experts, can take."""
    if option := other_option(module, besides=_NORM):
        raise ValueError(
            f"{type(module).__name__} sets {option}, which we cannot run on a part of the experts; "
            "give a mesh without 'ep'"
        )


def can_group(matrices: Tensor) -> bool:
    """Whether transformers' grouped GEMM takes these."""
    return matrices.dtype != torch.float64 and all(size % 8 == 0 for size in matrices.shape[1:])


def _linear(rows: Tensor, matrices: Tensor, biases: Tensor | None, counts: list[int], experts: Tensor) -> Tensor:
    rows = rows.to(matrices.dtype)
    if can_group(matrices):
        ends = torch.tensor([*accumulate(counts)], dtype=torch.int32, device="cpu").to(rows.device, non_blocking=True)
        out: Tensor = _grouped_linear(rows, matrices, ends)
    else:
        out = torch.cat([part @ each.T for part, each in zip(rows.split(counts), matrices.unbind(), strict=True)])
    return out if biases is None else out + biases[experts % len(counts)]


class _Steps(nn.Module):
    """Gives `functional_call` a forward to call that is not the experts' own."""

    def __init__(self, experts: nn.Module) -> None:
        super().__init__()
        self.experts: Any = experts

    def forward(
        self, rows: Tensor, experts: Tensor, counts: list[int], first: Tensor, down: Tensor,
        first_bias: Tensor | None = None, down_bias: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        hidden = apply_gate(self.experts, _linear(rows, first, first_bias, counts, experts))
        out = _linear(hidden, down, down_bias, counts, experts)
        return self.experts._apply_post_expert_norm(out, experts) if getattr(self.experts, _NORM, False) else out


def _check(x: Tensor, indices: Tensor, weights: Tensor, down: Tensor, held: int, whole: dict[str, Tensor]) -> None:
    if x.shape[1:] != down.shape[1:2] or indices.shape != weights.shape or indices.shape[:-1] != x.shape[:1]:
        raise ValueError(
            f"the experts take hidden_states [T, {down.shape[1]}], and top_k_index and top_k_weights [T, K]; "
            f"got {list(x.shape)}, {list(indices.shape)} and {list(weights.shape)}"
        )
    if len(down) != held:
        raise ValueError(f"down_proj has {len(down)} experts, and this rank holds {held}; leave it as parallelize did")
    if name := next((name for name, each in whole.items() if is_sharded(each)), None):
        raise ValueError(f"the experts' {name} is still sharded as they run; apply fully_shard to the experts' module")


def _trained(parameters: dict[str, Tensor]) -> str:
    """Short enough for a term."""
    trained = [(name, *each.shape) for name, each in parameters.items() if each.requires_grad]
    return f"{len(trained)}, of digest {zlib.crc32(repr(trained).encode()):x}" if torch.is_grad_enabled() else "none"


def run_spread_unfused(
    module: Any, x: Tensor, indices: Tensor, weights: Tensor, spread: dict[str, Tensor], whole: dict[str, Tensor]
) -> Tensor:
    """`spread` has the two matrices in `fused_moe`'s layout, and then any biases. `whole` has the other parameters."""
    parallel = module.expert_parallel
    check_eager(x, weights)
    terms: Terms = dict.fromkeys(_TERMS, "")
    try:
        check_steps(module)
        ranks = dist.get_process_group_ranks(parallel.group)
        local = [local_experts_of(name, each, ranks) for name, each in spread.items()]
        _check(x, indices, weights, local[1], len(parallel.local_experts), whole)
        needs = (torch.is_grad_enabled() and each.requires_grad for each in (x, weights))
        sizes, kind = (*local[1].shape[1:], indices.shape[1]), type(module).__name__
        terms = dict(zip(_TERMS, (*sizes, kind, x.dtype, weights.dtype, *needs, _trained(spread | whole)), strict=True))
    finally:
        meet(parallel.group, meeting_place(parallel.group), terms)

    def function(rows: Tensor, experts: Tensor, counts: list[int], parameters: Sequence[Tensor]) -> Tensor:
        others = {f"experts.{name}": each for name, each in zip(whole, parameters[len(local) :], strict=True)}
        out: Tensor = functional_call(_Steps(module), others, (rows, experts, counts, *parameters[: len(local)]))
        return out

    return dispatch_and_combine(parallel, x, indices, weights, function, local, [*whole.values()])
