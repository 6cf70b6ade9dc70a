"""Random MoE problems, for the gate, the tuner, the benchmarks and the tests."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from sparsemesh.core.devices import GPU
from sparsemesh.moe import dispatch, passes
from sparsemesh.moe.activation import Activation
from sparsemesh.moe.api import as_experts, fused_moe
from sparsemesh.moe.backends.interface import Backend
from sparsemesh.moe.configs import MoEShape
from sparsemesh.moe.lora import LoRA
from sparsemesh.moe.problem import WHOLE, gradients_of, in_places, new_gradients, new_routing
from sparsemesh.moe.quantized.rounding import quantize
from sparsemesh.moe.quantized.weight import Matrix, QuantizedWeight
from sparsemesh.moe.weights import Experts, new_gradient
from sparsemesh.tools.check.accuracy import kept_bytes
from sparsemesh.tools.check.findings import Tensors
from sparsemesh.tools.check.sampling import sampler
from sparsemesh.tools.moe.quantized.weights import random_weight

Result = TypeVar("Result")

BY_TOKEN = ("out", "x", "weights")
"""The tensors of a case, or of its results, that have a row for each token. The others have one for each expert."""
FACTORS = LoRA._fields[:4]
MATRICES = ("gate_up", "gate", "up", "down", "gate_up_bias", "down_bias")
"""What is frozen beside an adapter."""
LORA_SCALES = (0.75, 1.5)
"""They differ, so that a mix-up shows."""


@dataclass
class Case:
    """The arguments of one call, and a gradient for its output."""

    tensors: Tensors
    """Everything that can take a gradient."""
    indices: Tensor
    upstream: Tensor
    options: dict[str, Any] = field(default_factory=dict)
    quantized: dict[str, QuantizedWeight] = field(default_factory=dict)
    """The matrices that are not among `tensors`."""

    def call(self, function: Callable[..., Result], given: Tensors, **options: Any) -> Result:
        """Call `fused_moe`, or anything with its signature."""
        tensors: dict[str, Any] = {**given, **self.quantized}
        gate_up = (tensors["gate"], tensors["up"]) if "gate" in tensors else tensors["gate_up"]
        biases = {name: tensor for name, tensor in tensors.items() if name.endswith("bias")}
        if factors := {name: tensors[name] for name in FACTORS if name in tensors}:
            options["lora"] = LoRA(**factors, scale=LORA_SCALES)
        arguments = (tensors["x"], self.indices, tensors["weights"], gate_up, tensors["down"])
        return function(*arguments, **biases, **self.options, **options)

    def leaves(self, frozen: Collection[str] = ()) -> Tensors:
        """The tensors, fresh for each call: autograd ties a leaf to its first stream, which would break a capture."""
        return {name: tensor.detach().requires_grad_(name not in frozen) for name, tensor in self.tensors.items()}

    def run(self, function: Callable[..., Tensor] = fused_moe, frozen: Collection[str] = (), **options: Any) -> Tensors:
        """The output and the gradients, by name."""
        leaves = self.leaves(frozen)
        out = self.call(function, leaves, **options)
        learning = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
        grads = torch.autograd.grad(out, list(learning.values()), self.upstream.to(out.dtype))
        return {"out": out.detach(), **dict(zip(learning, grads, strict=True))}

    def kept_bytes(self, function: Callable[..., Tensor], frozen: Collection[str] = ()) -> int:
        """What a call saves for backward, beyond its arguments."""
        leaves = self.leaves(frozen)
        packed = [tensor for each in self.quantized.values() for tensor in (each.data, each.scales)]
        return kept_bytes(lambda *_: self.call(function, leaves), [*leaves.values(), *packed, self.indices])

    def of_tokens(self, tokens: Tensor) -> Self:
        """With only these tokens, in this order."""
        tensors = {name: each[tokens] if name in BY_TOKEN else each for name, each in self.tensors.items()}
        return replace(self, tensors=tensors, indices=self.indices[tokens], upstream=self.upstream[tokens])

    def double(self) -> Self:
        """The same values in float64, with no activation rounded to FP8: what errors are measured against."""
        options = {name: each for name, each in self.options.items() if name != "fp8"}
        return replace(self, tensors={name: tensor.double() for name, tensor in self.tensors.items()}, options=options)

    def quantize(self, format: str, block: int | None = None, names: Collection[str] = MATRICES[:4]) -> Self:
        """With those of its matrices in a format."""
        packed = {name: quantize(each, format, block=block) for name, each in self.tensors.items() if name in names}
        rest = {name: each for name, each in self.tensors.items() if name not in packed}
        return replace(self, tensors=rest, quantized=self.quantized | packed)

    def arguments(self) -> tuple[Tensor, Tensor, Experts[Tensor]]:
        """x, the routing weights and the experts, as the passes take them."""
        return self.call(lambda x, _, weights, *given, **more: (x, weights, as_experts(*given, **more)), self.tensors)

    def bare_pass(
        self, backward: bool, gpu: GPU, training: bool = True, frozen: Collection[str] = ()
    ) -> Callable[[Any], object]:
        """One pass, as a function of its config. Unlike the operators, it launches on meta tensors."""
        x, weights, experts = self.arguments()
        experts = experts.to(x.dtype)
        pre = sampler(x.device, x.dtype, 0)((self.indices.numel(), experts.kept_width), 1)
        routing = new_routing(self.indices, experts.sizes[0], len(pre))
        if not backward:
            arguments = x, self.indices, weights, pre if training else None
            return partial(
                dispatch.launch, lambda on: passes.sorted_forward(on, *arguments), experts, routing, WHOLE, gpu
            )
        from sparsemesh.moe.backends.triton.routing import sort_slots

        sort_slots(self.indices, routing)
        learning = [tensor for name, tensor in self.tensors.items() if name not in frozen]
        tensors = x, weights, *experts.tensors
        needed = gradients_of(experts, *(any(each is one for one in learning) for each in tensors))

        def sequence(backend: Backend) -> None:
            buffers = [new_gradient(x), new_gradient(weights), *new_gradients(experts, needed.experts)]
            grads = gradients_of(experts, *in_places(buffers, needed))
            passes.backward(backend, self.upstream, x, weights, pre, grads, needed)

        return partial(dispatch.launch, sequence, experts, routing, WHOLE, gpu)


@dataclass(frozen=True)
class Layer:
    """All that the compiled kernels of one layer depend on: H, I, E, K and the layout."""

    model_width: int
    expert_width: int
    experts: int
    top_k: int
    dtype: torch.dtype = torch.bfloat16
    activation: Activation = field(default_factory=Activation)
    interleaved: bool = False
    transposed: bool = False
    pair: bool = False
    bias: bool = False
    ranks: tuple[int, int] = (0, 0)
    """LoRA's on `gate_up` and on `down`, with 0 for none."""
    as_peft: bool = True
    """Whether the factors are float32, and B has the experts innermost. Else they are contiguous, and of `dtype`."""
    format: str = ""
    """That of all the matrices, if they are quantized. They then lie as checkpoints have them, never `transposed`."""
    block: int | None = None
    """As for `quantize`."""
    scale_dtype: torch.dtype | None = None
    """By default, that of `quantize`."""
    fp8: bool = False
    """Whether the activations are rounded to FP8."""

    def __str__(self) -> str:
        sizes = f"H={self.model_width} I={self.expert_width} E={self.experts} K={self.top_k}"
        traits = [name for name in ("interleaved", "transposed", "pair", "bias") if getattr(self, name)]
        if self.activation != Activation():
            traits.insert(0, f"{'clamped ' if self.activation.limit else ''}{self.activation.kind}")
        if any(self.ranks):
            traits.append(f"LoRA {self.ranks[0]}/{self.ranks[1]}")
        if self.format:
            block = f" in blocks of {self.block}" if self.block else ""
            scales = f" with {_name_of(self.scale_dtype)} scales" if self.scale_dtype else ""
            traits.insert(0, f"{self.format}{block}{scales}")
        return " ".join([sizes, _name_of(self.dtype), *traits, *["with FP8 activations"] * self.fp8])

    def quantize(self, format: str, block: int | None = None, scale_dtype: torch.dtype | None = None) -> Self:
        """With its matrices in a format."""
        return replace(self, transposed=False, format=format, block=block, scale_dtype=scale_dtype)

    def shape(self, tokens: int) -> MoEShape:
        """What a config is chosen by."""
        sizes = tokens * self.top_k, self.experts, self.model_width, self.expert_width
        return MoEShape(*sizes, self.dtype.itemsize, format=self.format, fp8=self.fp8)

    def parameters(self, device: torch.device, seed: int = 0) -> dict[str, Matrix]:
        """Matrices and biases that keep every intermediate at unit scale."""
        normal, seeds = sampler(device, self.dtype, 2 * seed), count(4 * seed + 3000)

        def matrices(rows: int, columns: int) -> Matrix:
            if self.format:
                shape = self.experts, rows, columns
                return random_weight(shape, self.format, device, next(seeds), self.block, self.scale_dtype)
            if self.transposed:
                return normal((self.experts, columns, rows), columns**-0.5).mT
            return normal((self.experts, rows, columns), columns**-0.5)

        width, inner = self.model_width, self.expert_width
        both = inner * (2 if self.activation.gated else 1)
        found = {"down": matrices(width, inner)}
        if self.pair:
            found |= {"gate": matrices(inner, width), "up": matrices(inner, width)}
        else:
            found["gate_up"] = matrices(both, width)
        if self.bias:
            found["gate_up_bias"] = normal((self.experts, both), 0.5)
            found["down_bias"] = normal((self.experts, width), 0.5)
        wide = torch.promote_types(self.dtype, torch.float32)
        factors = sampler(device, wide, 2 * seed + 2000) if self.as_peft else normal
        for name, rank, rows, columns in zip(
            ("gate_up", "down"), self.ranks, (both, width), (width, inner), strict=True
        ):
            if rank:
                found[f"{name}_a"] = factors((self.experts, rank, columns), columns**-0.5)
                b = factors((rows, rank, self.experts), 0.5 * rank**-0.5).permute(2, 0, 1)
                found[f"{name}_b"] = b if self.as_peft else b.contiguous()
        return found

    def logits(self, tokens: int, skew: float, device: torch.device, seed: int = 0) -> Tensor:
        """A router's, `[tokens, E]`: random, and each expert adds its own popularity."""
        normal = sampler(device, torch.float32, seed + 1000)
        return skew * normal((self.experts,), 1) + normal((tokens, self.experts), 1)

    def route(self, tokens: int, skew: float, device: torch.device, seed: int = 0) -> Tensor:
        """Each token's K best of those."""
        if device.type == "meta":
            return torch.empty(tokens, self.top_k, dtype=torch.int64, device=device)
        return self.logits(tokens, skew, device, seed).topk(self.top_k).indices

    def case(self, parameters: Mapping[str, Matrix], indices: Tensor, seed: int = 0) -> Case:
        """A call with these parameters and this routing."""
        normal, shape = sampler(indices.device, self.dtype, 2 * seed + 1), (len(indices), self.model_width)
        weights = normal(tuple(indices.shape), 1)
        if not weights.is_meta:  # Not a softmax, which for K = 1 would hide a weight that is never applied.
            weights = weights.sigmoid() * (1 / max(self.top_k, 1)) ** 0.5
        options = {"activation": self.activation, "interleaved": self.interleaved} | ({"fp8": True} if self.fp8 else {})
        packed = {name: each for name, each in parameters.items() if isinstance(each, QuantizedWeight)}
        plain = {name: each for name, each in parameters.items() if isinstance(each, Tensor)}
        return Case({"x": normal(shape, 1), "weights": weights, **plain}, indices, normal(shape, 1), options, packed)


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
