"""`MoE`: a whole Mixture-of-Experts block, for people who write their own models."""

from functools import partial
from typing import Any, Literal, Self, overload

import torch
from torch import Tensor, nn

from sparsemesh.core.arguments import check_flag, check_tensor, whole_number
from sparsemesh.core.graphs import is_capturing, prepare_cublas
from sparsemesh.moe.activation import Activation, as_activation
from sparsemesh.moe.api import fused_moe, shaped_like
from sparsemesh.moe.configs import MoEConfig
from sparsemesh.moe.layer_weights import check_state, matrix_of, quantize_matrices
from sparsemesh.moe.parallel.api import ExpertParallel
from sparsemesh.moe.parallel.sharded import as_sharded, draw_uniform
from sparsemesh.moe.quantized.activations import WEIGHT_FORMATS
from sparsemesh.moe.quantized.weight import Matrix
from sparsemesh.moe.reference import activate
from sparsemesh.moe.router import Router, balance_loss


class SharedExperts(nn.Module):
    """The experts that every token takes, side by side as one dense MLP."""

    def __init__(self, gate_up: nn.Linear, down: nn.Linear, activation: Activation) -> None:
        super().__init__()
        self.gate_up, self.down, self.activation = gate_up, down, activation

    def forward(self, x: Tensor) -> Tensor:
        """Map `[..., H]` to `[..., H]`."""
        hidden = activate(self.gate_up(x.reshape(-1, x.shape[-1])), self.activation)
        return shaped_like(x, self.down(hidden))


class MoE(nn.Module):
    """A router, routed experts on `fused_moe`, and optional shared experts.

    Args:
        hidden_size: H, the width of a token.
        intermediate_size: I, the width of one expert.
        num_experts: E.
        top_k: K, the experts that each token takes.
        activation: An `Activation`, or the name of a kind.
        score: "softmax" over all the experts, or a "sigmoid" of each.
        renormalize: Make a token's K weights add up to one.
        selection_bias: Keep a buffer, `router.selection_bias [E]`, that is added to the scores when choosing but not
            when weighting. It starts at zero, and moving it is up to the training loop.
        num_groups: Split the experts into this many contiguous groups.
        top_groups: Let a token choose only within its best `top_groups` groups. By default, within all.
        scale: Multiplies the routing weights, after renormalising.
        shared_intermediate_size: The width of all the shared experts together, or 0 for none.
        bias: Give the experts' matrices biases.
        config: Passed to `fused_moe`.
        parallel: Spread the routed experts over its ranks, as DTensors. Their gradients are averaged over those ranks,
            as DDP or FSDP2 must be set up to do with the other parameters'.
        device: Where to make the parameters.
        dtype: Their dtype.
    """

    _version = 1  # Of the checkpoint's layout. torch stores it in the state dict's metadata.
    # Until `quantize`. On the class, so that a layer which was pickled whole without them has them too.
    format: str | None = None
    fp8 = False

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        activation: str | Activation = "swiglu",
        score: str = "softmax",
        renormalize: bool = True,
        selection_bias: bool = False,
        num_groups: int = 1,
        top_groups: int | None = None,
        scale: float = 1.0,
        shared_intermediate_size: int = 0,
        bias: bool = False,
        config: MoEConfig | None = None,
        parallel: ExpertParallel | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        whole_number("intermediate_size", intermediate_size, 1)
        whole_number("shared_intermediate_size", shared_intermediate_size, 0)
        check_flag("bias", bias)
        if parallel is not None and not isinstance(parallel, ExpertParallel):
            raise TypeError(f"parallel must be a sparsemesh.ExpertParallel or None, got {type(parallel).__name__}")
        if parallel is not None and parallel.num_experts != num_experts:
            raise ValueError(f"parallel was made for {parallel.num_experts} experts, and num_experts is {num_experts}")
        self.activation, self.config, self.parallel = as_activation(activation), config, parallel
        self.router = Router(
            hidden_size,
            num_experts,
            top_k,
            score=score,
            renormalize=renormalize,
            selection_bias=selection_bias,
            num_groups=num_groups,
            top_groups=top_groups,
            scale=scale,
            device=device,
            dtype=dtype,
        )

        def per_expert(*shape: int) -> nn.Parameter:
            held = num_experts if parallel is None else len(parallel.local_experts)
            values = torch.empty(held, *shape, device=device, dtype=dtype)
            return nn.Parameter(values) if parallel is None else as_sharded(values, parallel.mesh)

        halves = 2 if self.activation.gated else 1
        self.gate_up = per_expert(halves * intermediate_size, hidden_size)
        self.down = per_expert(hidden_size, intermediate_size)
        self.gate_up_bias = per_expert(halves * intermediate_size) if bias else None
        self.down_bias = per_expert(hidden_size) if bias else None
        self.shared: SharedExperts | None = None
        if shared_intermediate_size:
            self.shared = SharedExperts(
                nn.Linear(hidden_size, halves * shared_intermediate_size, bias, device, dtype),
                nn.Linear(shared_intermediate_size, hidden_size, bias, device, dtype),
                self.activation,
            )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw each routed expert as `nn.Linear` would. The router and the shared experts reset their own."""
        if self.format is not None:
            raise RuntimeError("these experts are quantized, and cannot be drawn again; reset them before .quantize()")
        for matrix, bias in ((self.gate_up, self.gate_up_bias), (self.down, self.down_bias)):
            bound = matrix.shape[2] ** -0.5
            draw_uniform(matrix, bound)
            if bias is not None:
                draw_uniform(bias, bound)

    def quantize(self, format: str, *, fp8: bool = False) -> Self:
        """Freeze the routed experts' matrices in a format, in place. The rest of the layer can still learn.

        Args:
            format: "fp8" or "mxfp4". To load the state dict of such a layer, first quantize the new one alike.
            fp8: As for `fused_moe`. It is kept as `.fp8`, which may be changed, and is no part of the state dict.

        Raises:
            TypeError: An argument has the wrong type.
            ValueError: It is another format, the layer is quantized already, or a weight is not finite.
        """
        check_flag("fp8", fp8)
        if format not in WEIGHT_FORMATS:
            raise ValueError(f"format must be {' or '.join(map(repr, WEIGHT_FORMATS))}, got {format!r}")
        if self.format is not None:
            raise ValueError(f"this layer is in {self.format} already; quantize one that has its 16-bit weights")
        sizes = self.down.shape
        quantize_matrices(self, format)
        self.format, self.fp8, self._sizes = format, fp8, sizes
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any, **named: Any) -> None:
        check_state(state_dict, prefix, self.format is not None)
        super()._load_from_state_dict(state_dict, prefix, *rest, **named)

    def _matrices(self) -> tuple[Matrix, Matrix]:
        if self.format is None:
            return self.gate_up, self.down
        _, width, inner = self._sizes
        return matrix_of(self, "gate_up", self.format, width), matrix_of(self, "down", self.format, inner)

    @overload
    def forward(self, x: Tensor, *, return_loss: Literal[False] = False, mask: Tensor | None = None) -> Tensor: ...

    @overload
    def forward(
        self, x: Tensor, *, return_loss: Literal[True], mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]: ...

    def forward(
        self, x: Tensor, *, return_loss: bool = False, mask: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Map `x [..., H]` to `[..., H]`.

        Args:
            x: The tokens.
            return_loss: Return `(output, load-balancing loss)`. The loss is 1 for even routing; scale it yourself.
            mask: `[...]`, false or zero for padding. Padding takes no routed expert and does not count in the loss.
        """
        self._check(x, mask)
        prepare_cublas(x)
        if mask is not None:  # Padding may hold NaN, which no later multiplication by zero would remove.
            x = x.masked_fill((mask == 0)[..., None], 0)
        choice = self.router(x)
        experts = fused_moe if self.parallel is None else partial(self.parallel, average=True)
        out = experts(
            x,
            choice.indices if mask is None else choice.indices.masked_fill((mask == 0)[..., None], -1),
            choice.weights,
            *self._matrices(),
            activation=self.activation,
            gate_up_bias=self.gate_up_bias,
            down_bias=self.down_bias,
            fp8=self.fp8,
            config=self.config,
        )
        if self.shared is not None:
            out = out + self.shared(x)
        if is_capturing(out.device) and out.requires_grad:  # Backward has a thread of its own.
            out.register_hook(prepare_cublas)
        return (out, balance_loss(choice, mask)) if return_loss else out

    def _check(self, x: Tensor, mask: Tensor | None) -> None:
        """Refuse what the router would otherwise trip over, before `fused_moe` could name it."""
        check_tensor("x", x, self.down.device)
        if x.dim() == 0 or x.shape[-1] != self.down.shape[1]:
            raise ValueError(f"x must be [..., H] with H = hidden_size = {self.down.shape[1]}, got {list(x.shape)}")
        if mask is None:
            return
        check_tensor("mask", mask, x.device)
        if mask.shape != x.shape[:-1]:
            raise ValueError(f"mask must have x's leading sizes, {list(x.shape[:-1])}, got {list(mask.shape)}")

    def extra_repr(self) -> str:
        """The sizes, for `print(model)`."""
        experts, hidden_size, intermediate_size = self.down.shape if self.format is None else self._sizes
        sizes = f"{hidden_size=}, {intermediate_size=}, num_experts={experts}, activation={self.activation.kind!r}"
        return sizes if self.format is None else f"{sizes}, format={self.format!r}, fp8={self.fp8}"
