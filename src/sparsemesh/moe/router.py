"""The top-k router of `MoE`, and its load-balancing loss."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparsemesh.core.arguments import check_flag, whole_number
from sparsemesh.core.backends import without_autocast


class Choice(NamedTuple):
    """What a router decided for tokens `[..., H]`."""

    indices: Tensor
    """int64 `[..., K]`."""
    weights: Tensor
    """float32 `[..., K]`."""
    scores: Tensor
    """float32 `[..., E]`: every expert's softmax or sigmoid score."""


class Router(nn.Module):
    """Scores the experts in float32 and picks `top_k` of them. `MoE` documents the arguments."""

    selection_bias: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        *,
        score: str,
        renormalize: bool,
        selection_bias: bool,
        num_groups: int,
        top_groups: int | None,
        scale: float,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        top_groups = num_groups if top_groups is None else top_groups
        sizes = {"hidden_size": hidden_size, "num_experts": num_experts, "top_k": top_k}
        for name, value in (sizes | {"num_groups": num_groups, "top_groups": top_groups}).items():
            whole_number(name, value, 1)
        check_flag("renormalize", renormalize)
        check_flag("selection_bias", selection_bias)
        if score not in ("softmax", "sigmoid"):
            raise ValueError(f"score must be 'softmax' or 'sigmoid', got {score!r}")
        if num_experts % num_groups:
            raise ValueError(f"num_groups must divide num_experts ({num_experts}), got {num_groups}")
        if top_groups > num_groups:
            raise ValueError(f"top_groups must be at most num_groups ({num_groups}), got {top_groups}")
        if top_k > (reachable := num_experts // num_groups * top_groups):
            raise ValueError(f"top_k must be at most the {reachable} experts that a token may reach, got {top_k}")
        if not isinstance(scale, (int, float)) or not math.isfinite(scale):
            raise ValueError(f"scale must be a finite number, got {scale!r}")
        self.top_k, self.score, self.renormalize, self.scale = top_k, score, renormalize, scale
        self.num_groups, self.top_groups = num_groups, top_groups
        self.weight = nn.Parameter(torch.empty(num_experts, hidden_size, device=device, dtype=dtype))
        bias = torch.empty(num_experts, device=device, dtype=torch.float32) if selection_bias else None
        self.register_buffer("selection_bias", bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weight as `nn.Linear` does, and zero the selection bias."""
        bound = self.weight.shape[1] ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.selection_bias is not None:
            nn.init.zeros_(self.selection_bias)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keep the selection bias in float32 through `.bfloat16()`: its updates are smaller than a 16-bit step."""
        before = self.selection_bias
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if before is not None and self.selection_bias is not None and self.selection_bias.element_size() < 4:
            self.selection_bias = before.to(self.selection_bias.device)
        return self

    def forward(self, x: Tensor) -> Choice:
        """Choose experts for `x [..., H]`."""
        wide = torch.promote_types(x.dtype, torch.float32)
        # In 16 bits the logits tie often, and ties favour whichever expert top-k happens to prefer.
        with without_autocast(x.device):
            logits = F.linear(x.to(wide), self.weight.to(wide))
        scores = logits.softmax(-1) if self.score == "softmax" else logits.sigmoid()
        ranking = scores.detach() if self.selection_bias is None else scores.detach() + self.selection_bias
        if self.top_groups < self.num_groups:
            ranking = self._keep_best_groups(ranking)
        indices = ranking.topk(self.top_k, dim=-1).indices
        weights = scores.gather(-1, indices)
        return Choice(indices, (_normalize(weights) if self.renormalize else weights) * self.scale, scores)

    def _keep_best_groups(self, ranking: Tensor) -> Tensor:
        """A group ranks by its best expert under softmax (DeepSeek-V2), and its best two under sigmoid (V3)."""
        grouped = ranking.unflatten(-1, (self.num_groups, ranking.shape[-1] // self.num_groups))
        best = min(grouped.shape[-1], 1 if self.score == "softmax" else 2)
        merit = grouped.topk(best, dim=-1).values.sum(-1)
        shut = torch.ones_like(merit, dtype=torch.bool).scatter(-1, merit.topk(self.top_groups, dim=-1).indices, False)
        return torch.where(shut[..., None], -math.inf, grouped).flatten(-2)

    def extra_repr(self) -> str:
        """The settings, for `print(model)`."""
        return (
            f"top_k={self.top_k}, score={self.score!r}, renormalize={self.renormalize}, "
            f"groups={self.top_groups}/{self.num_groups}, scale={self.scale}"
        )


def _normalize(scores: Tensor) -> Tensor:
    # Sigmoids can all underflow to zero.
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)


def balance_loss(choice: Choice, mask: Tensor | None = None) -> Tensor:
    """The load-balancing loss of Switch Transformer (Fedus et al., 2021), which is 1 for even routing.

    It is E times the sum over experts of (share of the choices) times (mean normalised score), over the tokens
    where `mask [...]` is true.
    """
    experts, top_k = choice.scores.shape[-1], choice.indices.shape[-1]
    scores = _normalize(choice.scores).reshape(-1, experts)
    counted = torch.ones_like(scores[:, :1]) if mask is None else (mask != 0).reshape(-1, 1).to(scores.dtype)
    chosen = torch.zeros_like(scores).scatter(1, choice.indices.reshape(-1, top_k), 1.0)
    tokens = counted.sum().clamp(min=1)
    return experts * ((chosen * counted).sum(0) / (tokens * top_k) * (scores * counted).sum(0) / tokens).sum()
