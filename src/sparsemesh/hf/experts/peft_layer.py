"""PEFT's layer for a parameter, made to hand its factors to our experts. PEFT's private names stay here.

This module imports PEFT, and so is imported only once a model has an adapter.

PEFT stores A as `[E * r, in]` and B as `[out, r * E]`, so a rank's experts are no slice of B. On spread experts they
are therefore DTensors of `[E, r, in]` and `[out, r, E]`, cut along E. Whole, those are reshapes of PEFT's.
"""

from collections.abc import Iterator
from functools import cache, wraps
from types import MethodType
from typing import Any

import torch
from peft import PeftModel
from peft.tuners import lora
from peft.utils import hotswap
from peft.utils.integrations import remove_torch_wrapper_names
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from sparsemesh.hf.experts.factors import (
    Factors,
    Term,
    cannot_spread,
    cannot_unpack,
    stay_whole,
    summed,
    warn_of_merging,
)
from sparsemesh.hf.experts.forward import UNFUSED, asks, is_spread, matrix_names
from sparsemesh.hf.experts.gates import find_gate
from sparsemesh.hf.experts.meta_factors import check_values, note_loaded
from sparsemesh.hf.experts.packed import SCALES, packings, unpacked_like
from sparsemesh.moe.lora import MAX_RANK

_Stock: Any = lora.ParamWrapper
_EXPERTS_DIM = {"lora_A": 0, "lora_B": 2}


def is_known(wrapper: Any) -> bool:
    """Whether it is PEFT's class or ours, and no subclass with a meaning of its own."""
    return type(wrapper) is _Stock or isinstance(wrapper, ParamWrapper)


def _rank(wrapper: Any, adapter: str) -> int:
    """Read from A, since hot-swapping changes the factors' shapes and leaves `r` as it was."""
    shape = wrapper.lora_A[adapter].weight.shape
    return int(shape[1] if len(shape) == 3 else shape[0] // wrapper.num_experts)


def why_unfit(wrapper: Any, adapters: list[str]) -> str | None:
    """Why the op cannot take these adapters together, if so."""
    experts = wrapper.get_base_layer()
    if wrapper.parameter_name not in matrix_names(experts):
        return f"{wrapper.parameter_name} is not one of the two matrices; leave it out of target_parameters"
    if wrapper.num_experts == 1 or wrapper._did_swap_in_out_features == experts.is_transposed:
        return "PEFT lays the factors out in another way for these experts"
    if any(name in wrapper.lora_variant for name in adapters):
        return "it is a variant of LoRA; use the plain one"
    if sum([_rank(wrapper, name) for name in adapters]) > MAX_RANK:
        return f"the active adapters' ranks add up to more than {MAX_RANK}; lower r"
    forward = experts._old_forward if hasattr(experts, "_old_forward") else experts.forward  # accelerate's name.
    if not isinstance(forward, MethodType) or not _is_transformers(forward.__func__):
        return "the experts' forward is not transformers' own"
    return None


def why_unspreadable(wrapper: Any) -> str | None:
    """Why one of its adapters could not run on spread experts, if so."""
    if wrapper.lora_A and find_gate(wrapper.get_base_layer()) is None:
        return UNFUSED
    return next(filter(None, (why_unfit(wrapper, [name]) for name in wrapper.lora_A)), None)


class ParamWrapper(_Stock):  # type: ignore[misc]
    """It has the name of PEFT's class, which PEFT goes by. Only the layers around our experts become one."""

    def __init_subclass__(cls) -> None:
        """FSDP2 makes a subclass, which needs that name too."""
        if issubclass(cls, FSDPModule):
            cls.__name__ = ParamWrapper.__name__

    @classmethod
    def take_over(cls, wrapper: Any) -> None:
        """Change the class of one of PEFT's layers, and spread its factors if the experts are."""
        if not isinstance(wrapper, cls):
            wrapper.__class__ = cls
        if getattr(vars(wrapper).get("_old_forward"), "__func__", None) is _Stock.forward:
            wrapper._old_forward = MethodType(cls.forward, wrapper)
        wrapper._spread()

    @classmethod
    def take_over_early(cls, wrapper: Any) -> None:
        """Change the class of a layer around quantized experts, before it has looked at them."""
        if wrapper.parameter_name.endswith(SCALES):
            raise cannot_unpack(f"{wrapper.parameter_name} holds scales; leave it out of target_parameters")
        wrapper.__class__ = cls
        _guard_peft()

    def _is_packed(self) -> bool:
        return self.parameter_name in packings(self.get_base_layer())

    def _held(self) -> Any:
        return getattr(self.get_base_layer(), self.parameter_name)

    def get_param(self) -> Any:
        """PEFT reads the shape, dtype and device of this, so a quantized matrix gives those of its weights."""
        return unpacked_like(self.get_base_layer(), self.parameter_name) if self._is_packed() else self._held()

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
        factors.terms[self.parameter_name] = term = summed([self._term(name) for name in adapters])
        if term.a.is_meta and self._held().is_meta and not x.is_meta:
            raise ValueError(
                "device_map offloads these experts, which leaves their adapter without values; keep them on a device, "
                'or give target_parameters only the layers that are, such as "layers.0.mlp.experts.down_proj"'
            )
        out = self.base_layer(x, *arguments, factors=factors, **named)
        if not factors.is_taken:
            raise RuntimeError(
                "the adapter's factors did not reach the experts; let their hooks pass every keyword argument on"
            )
        return out

    @property
    def is_parametrizing(self) -> bool:
        """Whether a call takes PEFT's own path, which Dynamo cannot trace."""
        adapters = [name for name in self.active_adapters if name in self.lora_A]
        return bool(adapters) and not (self.disable_adapters or self.merged or self._fuses(adapters))

    def _fuses(self, adapters: list[str]) -> bool:
        experts = self.get_base_layer()
        if not asks(experts) or find_gate(experts) is None:
            return is_spread(experts) or self._is_packed()  # Those then raise, and say why.
        if (cause := why_unfit(self, adapters)) is None:
            return True
        if is_spread(experts):
            raise cannot_spread(cause)
        if self._is_packed():
            raise cannot_unpack(cause)
        _warn(cause)
        return False

    def _term(self, adapter: str) -> Term:
        """Views of this rank's factors. A is on the input's side in transposed experts too."""
        a, b, rank = self.lora_A[adapter].weight, self.lora_B[adapter].weight, _rank(self, adapter)
        if isinstance(a, DTensor) or isinstance(b, DTensor):
            if [getattr(each, "placements", None) for each in (a, b)] != [(Shard(0),), (Shard(2),)]:
                raise ValueError(
                    "the experts' lora_A and lora_B are never called, so FSDP2 does not gather them as units of their "
                    "own; apply fully_shard to a module around them"
                )
            a, b = a.to_local(), b.to_local()
        b, scale = b.view(b.shape[0], rank, -1).permute(2, 0, 1), self.scaling[adapter]
        if isinstance(scale, Tensor):  # The op takes a number, and reading this one would wait for the device.
            b, scale = b.to(torch.promote_types(b.dtype, torch.float32)) * scale, 1.0
        return Term(a.view(-1, rank, a.shape[-1]), b, scale)

    def _factors(self) -> Iterator[tuple[str, str, nn.Module]]:
        """Each factor's side and adapter, and the module whose weight it is."""
        return ((side, name, linear) for side in _EXPERTS_DIM for name, linear in getattr(self, side).items())

    def _is_under_fsdp(self) -> bool:
        is_unit = any(isinstance(each, FSDPModule) for each in self.modules())
        return is_unit or self._held().device_mesh.ndim > 1

    def _check_can_add(self) -> None:
        if self._is_under_fsdp():
            raise cannot_spread("FSDP2 would not average its gradients; add every adapter before fully_shard")

    def _spread(self) -> None:
        """Keep this rank's part of each whole factor. PEFT drew it whole, so the values are one device's."""
        experts = self.get_base_layer()
        whole = [each for each in self._factors() if not isinstance(each[2].weight, DTensor)]
        if not whole or not is_spread(experts):
            return
        self._check_can_add()
        if cause := why_unspreadable(self):
            raise cannot_spread(cause)
        if stay_whole.get():
            return
        _guard_peft()
        mesh, held = self._held().device_mesh, experts.expert_parallel.local_experts
        for side, name, linear in whole:
            weight: Any = linear.weight
            dim, rank = _EXPERTS_DIM[side], _rank(self, name)
            stacked = weight.detach().unflatten(0, (-1, rank)) if dim == 0 else weight.detach().unflatten(1, (rank, -1))
            local = stacked.narrow(dim, held.start, len(held)).clone(memory_format=torch.contiguous_format)
            shard = DTensor.from_local(local, mesh, [Shard(dim)], run_check=False)
            # Under `low_cpu_mem_usage` PEFT replaces `register_parameter` with one that cannot take a DTensor.
            linear._parameters["weight"] = nn.Parameter(shard, weight.requires_grad)

    def update_layer(self, *arguments: Any, **named: Any) -> None:
        """Add an adapter."""
        if is_spread(self.get_base_layer()):
            self._check_can_add()
        super().update_layer(*arguments, **named)
        self._spread()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any) -> None:
        """Cut whole factors for spread experts. Any of a wrong shape are left for torch to report."""
        for side, name, linear in self._factors() if is_spread(self.get_base_layer()) else ():
            own: Any = linear.weight
            whole = state.get(key := f"{prefix}{side}.{name}.weight")
            if whole is None or isinstance(whole, DTensor) or whole.shape != _stored_shape(side, own):
                continue
            if own.is_meta and not metadata.get("assign_to_params_buffers"):
                raise ValueError("the model is on the meta device; call sparsemesh.hf.load, and then load the adapter")
            cut = distribute_tensor(whole.reshape(own.shape), own.device_mesh, own.placements, src_data_rank=None)
            state[key] = cut.to(own.dtype, copy=True)
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def check_can_merge(self) -> None:
        """Raise ValueError for codes, and under FSDP2, whose shards of the factors and the experts do not line up."""
        if self._is_packed():
            raise ValueError(
                "an adapter cannot be merged into quantized experts, whose rounding would lose most of it; keep it "
                "beside them, or save it and merge it into the model in 16 bits, as dequantize=True gives it"
            )
        if is_spread(self.get_base_layer()) and self._is_under_fsdp():
            raise ValueError(
                "an adapter cannot be merged into experts that are spread and under FSDP2; merge before fully_shard, "
                "or write it with sparsemesh.hf.save and merge it into a model on one device"
            )

    def get_delta_weight(self, adapter_name: str, *arguments: Any, **named: Any) -> Any:
        """What merging adds to the parameter."""
        experts, parameter = self.get_base_layer(), self.get_param()
        if not is_spread(experts):
            return super().get_delta_weight(adapter_name, *arguments, **named)
        self.check_can_merge()
        a, b, scale = self._term(adapter_name)
        delta = ((a.mT @ b.mT if experts.is_transposed else b @ a) * scale).to(parameter.dtype)
        return DTensor.from_local(delta, parameter.device_mesh, parameter.placements, run_check=False)

    @torch.no_grad()
    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """PEFT's safe way assigns to `.data`, which leaves a DTensor's values as they were."""
        names = self.active_adapters if adapter_names is None else adapter_names
        if self._is_packed() and self.lora_A.keys() & names:
            self.check_can_merge()
        if safe_merge and is_spread(self.get_base_layer()):
            pending = [name for name in names if name in self.lora_A and name not in self.merged_adapters]
            merged = sum(map(self.get_delta_weight, pending), self.get_param())
            if merged.isfinite().logical_not().sum().full_tensor():
                raise ValueError(f"merging {pending} gives weights that are not finite, so an adapter is broken")
            safe_merge = False
        super().merge(safe_merge, adapter_names)

    def unmerge(self) -> None:
        """PEFT forgets that an adapter is merged before it subtracts it, so a refusal has to come first."""
        if self.merged or not self._is_packed():
            self.check_can_merge()
        super().unmerge()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_transformers(forward: Any) -> bool:
    """Whether it is the function that looks the implementation up, and hands it every argument."""
    return hasattr(forward, "__code__") and forward.__code__.co_qualname.startswith("use_experts_implementation.")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn(cause: str) -> None:
    warn_of_merging(cause)


def _stored_shape(side: str, factor: Tensor) -> tuple[int, int]:
    first, rank, last = factor.shape
    return (first * rank, last) if side == "lora_A" else (first, rank * last)


def _spread_wrappers(model: nn.Module) -> dict[str, ParamWrapper]:
    ours = ((path, each) for path, each in model.named_modules() if isinstance(each, ParamWrapper))
    return {path: each for path, each in ours if is_spread(each.get_base_layer())}


def _plain(name: str) -> str:
    return str(remove_torch_wrapper_names(name)).replace("_orig_mod.", "")


def _spread_factors(model: nn.Module, state: dict[str, Tensor]) -> dict[str, str]:
    """The keys of the factors of spread experts, each with its side."""
    sides = {
        _plain(f"{path}.{side}.{name}.weight"): side
        for path, wrapper in _spread_wrappers(model).items()
        for side, name, _ in wrapper._factors()
    }
    return {key: sides[_plain(key)] for key in state if _plain(key) in sides and state[key].dim() == 3}


def as_stored(model: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The state, with the factors of spread experts whole and in PEFT's shapes. Like PEFT, it gathers DTensors."""
    stored = dict(state)
    for key, side in _spread_factors(model, state).items():
        factor: Any = state[key]
        if isinstance(factor, DTensor):
            on_device: Any = factor.detach().to(factor.device_mesh.device_type)
            factor = on_device.full_tensor().cpu()
        stored[key] = factor.reshape(_stored_shape(side, factor))
    return stored


@cache
def _guard_peft() -> None:
    """Wrap PEFT's saving, merging and hot-swapping. Experts that are whole and not quantized pass through."""
    guard_hotswap()
    tuner: Any = lora.LoraModel
    wrapped: Any = PeftModel
    select, check, save = tuner._get_adapter_state_dict.__func__, tuner._check_merge_allowed, wrapped.save_pretrained

    @wraps(select)
    def get_adapter_state_dict(cls: type, model: nn.Module, *arguments: Any, **named: Any) -> dict[str, Tensor]:
        # Every way to save an adapter comes through here, Trainer's and accelerate's too.
        return as_stored(model, select(cls, model, *arguments, **named))

    @wraps(check)
    def check_merge_allowed(model: nn.Module) -> None:
        for wrapper in model.modules():  # Before any layer is merged.
            if isinstance(wrapper, ParamWrapper) and (wrapper.lora_A or is_spread(wrapper.get_base_layer())):
                wrapper.check_can_merge()
        check(model)

    @wraps(save)
    def save_pretrained(model: nn.Module, *arguments: Any, **named: Any) -> Any:
        if _spread_wrappers(model):  # It is usual to call this on one rank, where gathering would hang.
            state = named.get("state_dict") or model.state_dict()
            if any(isinstance(state[key], DTensor) for key in _spread_factors(model, state)):
                raise ValueError(
                    "save_pretrained cannot gather an adapter that is spread over ranks; "
                    "call sparsemesh.hf.save(model, folder) on every rank"
                )
        return save(model, *arguments, **named)

    tuner._get_adapter_state_dict, tuner._check_merge_allowed = classmethod(get_adapter_state_dict), check_merge_allowed
    wrapped.save_pretrained = save_pretrained


@cache
def guard_hotswap() -> None:
    """Wrap PEFT's hot-swapping, which writes to the factors' `.data` as if they had PEFT's shapes."""
    module: Any = hotswap
    stock = module.hotswap_adapter_from_state_dict

    @wraps(stock)
    def swap(model: nn.Module, state_dict: dict[str, Tensor], adapter_name: str, *arguments: Any, **named: Any) -> None:
        if any(adapter_name in each.lora_A for each in _spread_wrappers(model).values()):
            raise cannot_spread("it cannot be hot-swapped; load it under another adapter_name")
        stock(model, state_dict, adapter_name, *arguments, **named)
        note_loaded(model, adapter_name)

    module.hotswap_adapter_from_state_dict = swap


def factors_beside_loading(model: Any) -> dict[Tensor, Tensor | None]:
    """The model's LoRA factors, each with a whole initial value as PEFT draws it if it is on the meta device.

    Raises:
        ValueError: New weights under an adapter would change what it means, or it has lost its values.
    """
    found: dict[Tensor, Tensor | None] = {}
    layers: list[Any] = [each for each in model.modules() if isinstance(each, (lora.Linear, _Stock))]
    for layer, name in ((each, name) for each in layers for name in each.lora_A):
        if layer.merged:
            raise ValueError(f"adapter {name!r} is merged into the weights that load replaces; load first")
        if (how := model.peft_config[name].init_lora_weights) not in (True, False, "gaussian"):
            raise ValueError(
                f"load cannot start adapter {name!r} from init_lora_weights={how!r}; load before you add that adapter, "
                "or give Trainer a model that is not on the meta device"
            )
        check_values(layer)
        for side in _EXPERTS_DIM:
            linear = getattr(layer, side)[name]
            own = linear.weight
            found[own] = None
            if not own.is_meta:
                continue
            whole = nn.Linear(linear.in_features, linear.out_features, bias=False, device="cpu").weight.detach()
            if how and side == "lora_B":
                whole.zero_()
            elif how == "gaussian":
                whole.normal_(std=1 / layer.r[name])
            found[own] = whole.to(own.dtype).view(own.shape)
    return found
