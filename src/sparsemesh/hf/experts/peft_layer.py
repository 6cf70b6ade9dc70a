"""PEFT's layer for a parameter, made to hand its factors to our experts. PEFT's private names stay here.

This is the only module that imports PEFT, and it is imported once a model has such a layer.
"""

from types import MethodType
from typing import Any

import torch
from peft.tuners.lora import layer
from torch import Tensor

from sparsemesh.hf.experts.factors import Factors, Term, summed, warn_of_merging
from sparsemesh.hf.experts.forward import asks, matrix_names
from sparsemesh.hf.experts.gates import find_gate
from sparsemesh.moe.lora import MAX_RANK
from sparsemesh.moe.parallel.sharded import is_sharded

_Stock: Any = layer.ParamWrapper


def is_known(wrapper: Any) -> bool:
    """Whether it is PEFT's class or ours, and no subclass with a meaning of its own."""
    return type(wrapper) in (_Stock, ParamWrapper)


class ParamWrapper(_Stock):  # type: ignore[misc]
    """It has the name of PEFT's class, which PEFT goes by. Only the layers around our experts become one."""

    @classmethod
    def take_over(cls, wrapper: Any) -> None:
        """Change the class of one of PEFT's layers."""
        wrapper.__class__ = cls
        if (
            getattr(vars(wrapper).get("_old_forward"), "__func__", None) is _Stock.forward
        ):  # accelerate's hook calls it.
            wrapper._old_forward = MethodType(cls.forward, wrapper)

    def forward(self, x: Tensor, *arguments: Any, **named: Any) -> Any:
        """Call the wrapped module with the active adapters' factors, or else leave the call to PEFT."""
        if self.disable_adapters or self.merged or "adapter_names" in named:
            return super().forward(x, *arguments, **named)
        adapters = [name for name in self.active_adapters if name in self.lora_A]
        if not adapters:
            return self.base_layer(x, *arguments, **named)
        if not self._fuses(adapters):
            return super().forward(x, *arguments, **named)
        factors = named.pop("factors", None) or Factors()
        factors.terms[self.parameter_name] = summed([self._term(name) for name in adapters])
        out = self.base_layer(x, *arguments, factors=factors, **named)
        if not factors.is_taken:
            raise RuntimeError(
                "the adapter's factors did not reach the experts; let their hooks pass every keyword argument on"
            )
        return out

    def _fuses(self, adapters: list[str]) -> bool:
        experts = self.get_base_layer()
        if not asks(experts) or find_gate(experts) is None:
            return False
        if cause := self._why_unfit(experts, adapters):
            _warn(cause)
        return cause is None

    def _why_unfit(self, experts: Any, adapters: list[str]) -> str | None:
        if self.parameter_name not in matrix_names(experts):
            return f"{self.parameter_name} is not one of the two matrices; leave it out of target_parameters"
        if self.num_experts == 1 or self._did_swap_in_out_features == experts.is_transposed:
            return "PEFT lays the factors out in another way for these experts"
        if any(name in self.lora_variant for name in adapters):
            return "it is a variant of LoRA; use the plain one"
        if sum([self.r[name] for name in adapters]) > MAX_RANK:
            return f"the active adapters' ranks add up to more than {MAX_RANK}; lower r"
        forward = experts._old_forward if hasattr(experts, "_old_forward") else experts.forward
        if not isinstance(forward, MethodType) or not _is_transformers(forward.__func__):
            return "the experts' forward is not transformers' own"
        return None

    def _term(self, adapter: str) -> Term:
        """Views of A `[E * r, in]` and B `[out, r * E]`. A is on the input's side in transposed experts too."""
        a, b, rank = self.lora_A[adapter].weight, self.lora_B[adapter].weight, self.r[adapter]
        if is_sharded(a) or is_sharded(b):
            raise ValueError(
                "the experts' lora_A and lora_B are never called, so FSDP2 does not gather them as units of their own; "
                "apply fully_shard to the layer around them"
            )
        return Term(a.view(-1, rank, a.shape[-1]), b.view(b.shape[0], rank, -1).permute(2, 0, 1), self.scaling[adapter])


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_transformers(forward: Any) -> bool:
    """Whether it is the function that looks the implementation up, and hands it every argument."""
    return hasattr(forward, "__code__") and forward.__code__.co_qualname.startswith("use_experts_implementation.")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn(cause: str) -> None:
    warn_of_merging(cause)
