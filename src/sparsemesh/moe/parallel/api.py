"""`ExpertParallel`: its documentation, its argument checks, and its choice of a transport."""

from functools import cached_property
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from sparsemesh.core.agreement import Terms
from sparsemesh.core.arguments import check_flag, positive_number, whole_number
from sparsemesh.core.groups import Group, meeting_place, process_group
from sparsemesh.moe.activation import Activation
from sparsemesh.moe.api import as_experts
from sparsemesh.moe.arguments import MAX_SLOTS, argument_names, check_call
from sparsemesh.moe.configs import MoEConfig
from sparsemesh.moe.lora import LoRA
from sparsemesh.moe.parallel.collectives.transport import Collectives
from sparsemesh.moe.parallel.sharded import local_experts_of
from sparsemesh.moe.parallel.symmetric import memory
from sparsemesh.moe.parallel.symmetric.transport import MOST_CHOICES, Symmetric, pool_row_bytes
from sparsemesh.moe.parallel.terms import PIECES, REFUSED, agree
from sparsemesh.moe.parallel.transport import Transport, apply
from sparsemesh.moe.quantized.weight import Matrix

TRANSPORTS = ("auto", "collectives", "symmetric")
_LONGEST_TIMEOUT = 1e9
"""Seconds. The kernels count nanoseconds, in 64 bits."""


class ExpertParallel:
    """`fused_moe` with the experts spread over the P ranks of a group. One object serves all of a model's layers.

    Rank r holds experts `r * E / P` up to `(r + 1) * E / P`, and tokens of its own. Every rank of the group makes this
    object together, and then makes the same calls, and their backwards, in the same order.

    Args:
        num_experts: E, on all ranks together. P must divide it.
        group: A process group or a 1-D `DeviceMesh`. None is the default group.
        transport: "collectives" works on any backend, and waits for the device once a forward. "symmetric" works on
            sm_90 GPUs that can map each other's memory, and its forward never waits. "auto" takes it where it works,
            if `max_tokens` is given.
        max_tokens: The most tokens that any rank has in one call. Only symmetric memory reads this and the next two.
        capacity_factor: A rank's experts have room for this many times `max_tokens * K` rows. P can never overflow.
            By default it is 2, or P / 4 if that is more.
        timeout: The seconds that a kernel waits for a peer. Collectives have the group's own.
        waves: In how many chunks a rank computes what it receives, the first being its own tokens. By default from
            1 to 4, by the rows of an expert. It changes speed and rounding only.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument has the wrong value, on this rank or on another, or the ranks disagree.
    """

    def __init__(
        self,
        num_experts: int,
        *,
        group: Group = None,
        transport: str = "auto",
        max_tokens: int | None = None,
        capacity_factor: float | None = None,
        timeout: float = 600,
        waves: int | None = None,
    ) -> None:
        self.group = process_group(group)
        self.rank, self.size = self.group.rank(), self.group.size()
        self._ranks, self._place = dist.get_process_group_ranks(self.group), meeting_place(self.group)
        self._mesh = group if isinstance(group, DeviceMesh) else None
        terms: Terms = dict.fromkeys(("num_experts", "transport", "max_tokens", "waves"), "")
        try:
            self.num_experts = whole_number("num_experts", num_experts, 1, 2**24)
            if transport not in TRANSPORTS:
                raise ValueError(f"transport must be one of {', '.join(TRANSPORTS)}; got {transport!r}")
            if transport == "symmetric" and max_tokens is None:
                raise ValueError("transport='symmetric' sizes its buffers up front; give max_tokens")
            max_tokens = None if max_tokens is None else whole_number("max_tokens", max_tokens, 1, MAX_SLOTS)
            waves = None if waves is None else whole_number("waves", waves, 1, PIECES + 1)
            factor = None if capacity_factor is None else positive_number("capacity_factor", capacity_factor)
            seconds = positive_number("timeout", timeout, _LONGEST_TIMEOUT)
            terms = dict(zip(terms, (self.num_experts, transport, max_tokens, waves), strict=True))
        finally:
            agree(self.group, self._place, terms)
        if num_experts % self.size:
            raise ValueError(
                f"num_experts is {num_experts}, which the group's {self.size} ranks do not divide; "
                "take a group whose size does"
            )
        self._collectives, self._is_forced = Collectives(self.group, waves), transport == "symmetric"
        self._symmetric: Symmetric | None = None
        if transport != "collectives" and max_tokens is not None:
            if not (reason := memory.why_unmappable(self.group)):
                device = memory.own_device(self.group)
                self._symmetric = Symmetric(self.group, self.size, device, max_tokens, factor, waves, seconds)
            elif self._is_forced:
                raise ValueError(f"transport='symmetric' cannot be used: {reason}; use 'collectives' or 'auto'")

    @property
    def transport(self) -> str:
        """The one that was chosen. Under "auto", a layer that symmetric memory cannot take still gets collectives."""
        return "collectives" if self._symmetric is None else "symmetric"

    @property
    def local_experts(self) -> range:
        """The experts that this rank holds."""
        count = self.num_experts // self.size
        return range(self.rank * count, (self.rank + 1) * count)

    @property
    def mesh(self) -> DeviceMesh:
        """The group as a mesh, for DTensors of the experts' parameters."""
        if self._mesh is None:
            device = self._place if self._symmetric is None else self._symmetric.device
            self._mesh = DeviceMesh.from_group(self.group, device.type)
        return self._mesh

    @cached_property
    def found_inf(self) -> Tensor:
        """A float32 scalar on the device, which is 1 from a failure until `clear`, and else 0.

        Once a backward has been captured in a CUDA graph, torch's fused optimizers get it, and skip such steps.
        """
        if self._symmetric is None:
            return torch.zeros((), dtype=torch.float32, device=self._place)
        return self._symmetric.found_inf

    def __call__(
        self,
        x: Tensor,
        expert_indices: Tensor,
        expert_weights: Tensor,
        gate_up: Matrix | tuple[Matrix, Matrix],
        down: Matrix,
        *,
        activation: str | Activation = "swiglu",
        interleaved: bool = False,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        lora: LoRA | None = None,
        fp8: bool = False,
        config: MoEConfig | None = None,
        average: bool = False,
    ) -> Tensor:
        """As `fused_moe`, on this rank's tokens, of which there may be none. Indices count over all E experts.

        The matrices, biases and LoRA factors are this rank's `[E / P, ...]`, or DTensors that are `Shard(0)` over the
        group, as a `QuantizedWeight`'s data and scales may be. Their gradients are sums over all ranks' tokens, as on
        one device. With `average` they are divided by P, which is what DDP and FSDP2 do to a model's other gradients.
        With `fp8`, tokens and the output's gradient are dispatched in FP8.

        Raises:
            TypeError: An argument has the wrong type or dtype.
            ValueError: An argument has the wrong shape, device or value. On collectives, also another rank's.
            RuntimeError: An earlier call on symmetric memory failed. In backward, also this one, or another rank is
                in the backward of another call.
        """
        transport, unfit = self._choose(x, expert_indices)
        try:
            experts = as_experts(gate_up, down, activation, interleaved, gate_up_bias, down_bias, lora, fp8)
            named = zip(argument_names(experts), experts.tensors, strict=True)
            experts = experts.with_tensors([local_experts_of(name, each, self._ranks) for name, each in named])
            dtype = check_call(x, expert_indices, expert_weights, experts, config)
            self._check_local(experts.sizes[0], average, unfit)
        except (TypeError, ValueError):
            if not torch.compiler.is_compiling():
                transport.refuse(self._place)
            raise
        divisor = self.size if average else 1
        # The counts have to reach the host, and then decide shapes.
        is_opaque = transport is self._collectives and torch.compiler.is_compiling()
        run = torch.compiler.disable(apply) if is_opaque else apply
        out: Tensor = run(transport, x, expert_indices, expert_weights, experts, config, dtype, divisor)
        return out

    def _choose(self, x: Tensor, indices: Tensor) -> tuple[Transport, str | None]:
        """Before the arguments are checked, since the other ranks must hear of a mistake where they are waiting."""
        if self._symmetric is None:
            return self._collectives, None
        is_legible = isinstance(x, Tensor) and isinstance(indices, Tensor) and x.dim() > 0 and indices.dim() > 0
        unfit = self._symmetric.why_unfit(x, indices.shape[-1]) if is_legible else None
        return (self._collectives, None) if unfit and not self._is_forced else (self._symmetric, unfit)

    def _check_local(self, count: int, average: bool, unfit: str | None) -> None:
        check_flag("average", average)
        if count * self.size != self.num_experts:
            raise ValueError(
                f"down has {count} experts, but each of {self.size} ranks holds {len(self.local_experts)} "
                f"of num_experts = {self.num_experts}; pass those in .local_experts, or DTensors"
            )
        if unfit:
            raise ValueError(f"transport='symmetric' cannot take this layer: {unfit}; use 'collectives' or 'auto'")

    def reserve(self, hidden_size: int, top_k: int, dtype: torch.dtype) -> None:
        """Make the pool of symmetric memory for layers up to these sizes. Otherwise the first call's decide.

        All ranks call this together. On collectives it does nothing, as do `check`, `clear` and `close`.
        """
        width, top_k = whole_number("hidden_size", hidden_size, 1, 2**24), whole_number("top_k", top_k, 1, MOST_CHOICES)
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"dtype must be a torch.dtype, got {type(dtype).__name__}")
        if self._symmetric is not None:
            if self._symmetric.pool is not None:
                raise ValueError("the pool exists already; call .reserve() before the first call, or after .close()")
            terms = dict.fromkeys(REFUSED, "reserve") | {"H": width, "K": top_k, "the dtype": dtype}
            self._symmetric.reserve(pool_row_bytes(width, dtype, fp8=True), top_k, terms)

    def check(self) -> None:
        """Wait for the device, and raise RuntimeError if any call on symmetric memory has failed, on any rank.

        An overflow, a timeout or a disagreement makes that call's results NaN, and all later ones. `backward`
        raises for it without `check`, and so does the first call after the device has got there. A replay never does.
        """
        if self._symmetric is not None and self._symmetric.pool is not None:
            self._symmetric.pool.check()

    def clear(self, *, capacity_factor: float | None = None) -> None:
        """Forget a failure, and take a new `capacity_factor` if one is given. All ranks call this together."""
        factor = None if capacity_factor is None else positive_number("capacity_factor", capacity_factor)
        if self._symmetric is not None:
            self._symmetric.capacity_factor = factor or self._symmetric.capacity_factor
            self._symmetric.clear()

    def close(self) -> None:
        """Give up the pool, on every rank. One that a CUDA graph has captured is not freed, since that may replay."""
        if self._symmetric is not None:
            self._symmetric.close()

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """A copy of a model shares the group and the pool."""
        return self

    def __repr__(self) -> str:
        return f"ExpertParallel({self.num_experts}, rank {self.rank} of {self.size}, transport={self.transport!r})"
