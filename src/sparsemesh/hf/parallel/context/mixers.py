"""Linear attention, Mamba and short convolutions under context parallelism.

In transformers such a layer's tokens meet only in two functions of its modeling file: a convolution and a recurrence.
Both are replaced there with ones that do as before, unless they are handed the keyword of a context-parallel layer.
"""

import inspect
import math
import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from sparsemesh.hf.experts.stand_in import has_hub_kernel
from sparsemesh.hf.parallel.context.batch import PLAN
from sparsemesh.hf.parallel.shards import class_before_fsdp
from sparsemesh.hf.sparse.families import stock_class
from sparsemesh.ring.convolution import with_halo
from sparsemesh.ring.plan import SequencePlan
from sparsemesh.ring.recurrence import by_heads

_CALL = "sequence_mixing"
_CONVOLUTION = "causal_conv1d_fn"
_N_GRAMS = "ple_embedding"
"""In Qwen4, a layer that has this embeds n-grams of tokens and convolves them. It has no recurrence."""
_FIRST_MAMBA, _CHANNEL_GROUPS = "mamba_scan_forward", 64
Function = Callable[..., Any]


class _Call:
    """One forward of a layer, and the functions that have taken the other ranks' tokens into account."""

    def __init__(self, plan: SequencePlan) -> None:
        self.plan, self.seen = plan, set[str]()


def _convolve(stock: Function, plan: SequencePlan, x: Tensor, weight: Tensor, *rest: Any, **options: Any) -> Tensor:
    reach = (weight.shape[-1] - 1) * options.get("dilation", 1)
    return with_halo(lambda rows: stock(rows.mT, weight, *rest, **options).mT, plan, x.mT, reach).mT


def _delta_rule(
    stock: Function, plan: SequencePlan, q: Tensor, k: Tensor, v: Tensor, *, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    def recur(heads: slice, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Any:
        return stock(q, k, v, g=g, beta=beta, **options)[0]

    return by_heads(recur, plan, q, k, v, g, beta, like=2), None


def _scan(
    stock: Function, plan: SequencePlan, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, **options: Any
) -> Tensor:
    def recur(heads: slice, x: Tensor, dt: Tensor, b: Tensor, c: Tensor) -> Any:
        return stock(x, dt, a[heads], b, c, **options | {name: options[name][heads] for name in ("D", "dt_bias")})

    return by_heads(recur, plan, x, dt, b, c, like=0)


def _selective_scan(
    stock: Function, plan: SequencePlan, mixer: Any, x: Tensor, dt: Tensor, b: Tensor, c: Tensor, gate: Tensor,
    cache: None, **options: Any,
) -> Tensor:  # fmt: skip
    """The first Mamba's channels are independent, so groups of them serve as heads. All share `b` and `c`."""
    groups = math.gcd(x.shape[1], _CHANNEL_GROUPS)

    def recur(heads: slice, x: Tensor, dt: Tensor, gate: Tensor, b: Tensor, c: Tensor) -> Any:
        own = slice(heads.start * x.shape[3], heads.stop * x.shape[3])
        bias = SimpleNamespace(bias=mixer.dt_proj.bias[own])
        part = SimpleNamespace(**vars(mixer), A_log=mixer.A_log[own], D=mixer.D[own], dt_proj=bias)
        values, steps, gates = (each.flatten(2).mT for each in (x, dt, gate))
        return stock(part, values, steps, b[:, :, 0], c[:, :, 0], gates, cache, **options).mT.reshape(x.shape)

    grouped = (each.mT.unflatten(2, (groups, -1)) for each in (x, dt, gate))
    return by_heads(recur, plan, *grouped, b[:, :, None], c[:, :, None], like=0).flatten(2).mT


def _embed_n_grams(embedding: Any, ids: Tensor, cache: None, **options: Any) -> Tensor:
    """Before a document's start the halo has zeros, and these must stand for the end-of-text token."""
    kind: Any = class_before_fsdp(embedding)
    end, stock = embedding.eos_token_id, partial(kind.forward, embedding)
    plan, reach = options[_CALL].plan, embedding.context_len
    return with_halo(lambda rows: stock(rows[..., 0] + end, cache), plan, (ids - end)[..., None], reach)


_RECURRENCES: dict[str, Function] = {
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _scan,
    _FIRST_MAMBA: _selective_scan,
}
_SHARDED: dict[str, Function] = {
    _CONVOLUTION: _convolve,
    **_RECURRENCES,
    # With no answer from the kernel that joins the two, Mamba-2 calls them one by one.
    "mamba2_split_conv1d_scan_combined": lambda *_, **__: None,
}
_HELPERS = ("causal_conv1d_forward", "mamba2_scan_forward")
"""They call those. A kernel from the hub may have taken their place, and would not."""


class _Switch:
    """Stands for one of a modeling file's functions."""

    def __init__(self, name: str, stock: Any) -> None:
        self.name, self.__wrapped__ = name, stock

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        stock = self.__wrapped__
        if _CALL not in options:
            return stock(*arguments, **options)
        if self.name in _SHARDED:
            return self._across_ranks(options.pop(_CALL), *arguments, **options)
        own = partial(type(stock).forward, stock) if isinstance(stock, nn.Module) else stock
        return own(*arguments, **options)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _across_ranks(self, call: _Call, *arguments: Any, **options: Any) -> Any:
        call.seen.add(self.name)
        return _SHARDED[self.name](self.__wrapped__, call.plan, *arguments, **options)


def _home(mixer: nn.Module) -> dict[str, Any]:
    return vars(sys.modules[stock_class(class_before_fsdp(mixer)).__module__])


def find_mixers(decoder: nn.Module) -> list[nn.Module]:
    """The modules that convolve over the tokens."""
    return [each for each in decoder.modules() if any(isinstance(part, nn.Conv1d) for part in each.children())]


def can_shard(mixer: nn.Module) -> bool:
    """Whether it is built as those that we know. Only a test against one device shows that it is right."""
    home, parameters = _home(mixer), inspect.signature(type(mixer).forward).parameters.values()
    is_known = type(mixer).__name__.endswith("ShortConv") or any(name in home for name in _RECURRENCES)
    return _CONVOLUTION in home and is_known and any(each.kind == each.VAR_KEYWORD for each in parameters)


def shard_mixers(decoder: nn.Module) -> None:
    """Have each of them take the other ranks' tokens into account, or else raise."""
    for mixer in find_mixers(decoder):
        home = _home(mixer)
        for name in (*_SHARDED, *_HELPERS):
            if name in home and not isinstance(home[name], _Switch):
                home[name] = _Switch(name, home[name])
        if has_hub_kernel(mixer):
            vars(mixer).pop("forward", None)
        if embedding := mixer._modules.get(_N_GRAMS):
            embedding.forward = partial(_embed_n_grams, embedding)
        if _FIRST_MAMBA in home:
            for layer in (each for each in decoder.modules() if mixer in each.children()):
                layer.register_forward_pre_hook(_plan_as_mask, with_kwargs=True)
        mixer.register_forward_pre_hook(_before, with_kwargs=True)
        mixer.register_forward_hook(_after, with_kwargs=True)


def _plan_as_mask(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Jamba's layer hands its mixer only the mask, which hides nothing here. Checkpointing keeps what stands for it."""
    return args, kwargs | {"attention_mask": kwargs.get(PLAN)}


def _before(mixer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    if isinstance(plan := kwargs.get("attention_mask"), SequencePlan):
        return args, kwargs | {_CALL: _Call(plan), "attention_mask": None}
    if PLAN not in kwargs:
        raise ValueError(f"{type(mixer).__name__} is not handed {PLAN}: leave `cp` out of the mesh")
    return args, kwargs | {_CALL: _Call(kwargs[PLAN])}


def _after(mixer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: object) -> None:
    needed = {_CONVOLUTION} if _N_GRAMS in mixer._modules else {_CONVOLUTION, *_RECURRENCES}
    if missed := sorted((_home(mixer).keys() & needed) - kwargs[_CALL].seen):
        raise ValueError(
            f"{type(mixer).__name__} ran without transformers' {missed[0]}, and so saw only this rank's tokens: "
            "load the model with no other kernel for that layer, or leave `cp` out of the mesh"
        )
