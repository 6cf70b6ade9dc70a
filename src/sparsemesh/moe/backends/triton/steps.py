"""The steps on the Triton kernels. Each launches at once, and none reads a value back from the device."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sparsemesh.core.devices import GPU
from sparsemesh.moe.backends.interface import Backend, Rows
from sparsemesh.moe.backends.triton.activation_backward import activation_backward
from sparsemesh.moe.backends.triton.expand import expansion
from sparsemesh.moe.backends.triton.factors import laid_out
from sparsemesh.moe.backends.triton.fp8 import with_step
from sparsemesh.moe.backends.triton.gemm import Schedule, schedule_rows
from sparsemesh.moe.backends.triton.packing import pack_tokens
from sparsemesh.moe.backends.triton.permute import combine, spread
from sparsemesh.moe.backends.triton.project import project
from sparsemesh.moe.backends.triton.reductions import bias_gradient, routing_gradient
from sparsemesh.moe.backends.triton.routing import sort_slots
from sparsemesh.moe.backends.triton.thin import factor_gradients, shrink
from sparsemesh.moe.backends.triton.up import project_up
from sparsemesh.moe.backends.triton.weight_gradient import weight_gradient
from sparsemesh.moe.configs import ForwardConfig, Tile
from sparsemesh.moe.problem import Chunk, Routing
from sparsemesh.moe.quantized.activations import is_packed, new_rows
from sparsemesh.moe.weights import ExpertMatrix, Experts


class TritonBackend(Backend):
    """Its steps are documented in `Backend`."""

    def __init__(self, experts: Experts[Tensor], routing: Routing, chunk: Chunk, config: Any, gpu: GPU) -> None:
        """`config` is that of the pass whose steps will be called."""
        super().__init__(experts, routing, chunk)
        self._config, self._gpu = config, gpu
        self._schedules: dict[int, Schedule] = {}

    def _tiling(self, tile: Tile, matrix: ExpertMatrix[Tensor], columns: int) -> tuple[Schedule, Tile, GPU]:
        """For a GEMM on a matrix of so many columns. Those with tiles of one height share a schedule."""
        # Triton deals 4-bit codes to `mma.sync` 64 at a time. It sums 32 in another order, and of 16 some twice.
        least = 64 if isinstance(self._config, ForwardConfig) else 32
        if self.experts.fp8:
            tile = with_step(tile, matrix, columns)
        elif tile.block_k < least and self.experts.dtype != torch.float32 and 4 in [m.bits for m in self.experts[:2]]:
            tile = replace(tile, block_k=least, stages=min(tile.stages, 3))
        if (height := tile.block_m) not in self._schedules:
            self._schedules[height] = schedule_rows(self.routing, height, self.chunk)
        return self._schedules[height], tile, self._gpu

    def sort(self, indices: Tensor) -> None:
        sort_slots(indices.contiguous(), self.routing)

    def gather(self, tokens: Tensor, *, copy: bool = True, weights: Tensor | None = None) -> Rows:
        if tokens.stride(1) != 1:
            tokens = tokens.contiguous()
        copy = copy and self._config.gather_once and not self.chunk.is_streamed
        if self.experts.fp8 and not is_packed(tokens):
            packed = new_rows(
                tokens, len(self.routing.slot_of_row if copy else tokens), tokens.shape[1], tokens.dtype, True
            )
            pack_tokens(tokens, packed, self.routing.row_of_slot if copy else None)
            return packed if copy else super().gather(packed)
        if weights is not None or copy:
            return spread(tokens, self.routing, weights)
        return super().gather(tokens)

    def lay_out_factors(self, dtype: torch.dtype, backward: bool) -> None:
        self.experts = laid_out(self.experts, dtype, backward)

    def shrink(self, rows: Rows, factor: Tensor, scale: float, low: Tensor) -> None:
        shrink(rows, factor, scale, low, self.routing, self.chunk)

    def up(self, x: Rows, low: Tensor | None, pre: Tensor | None, hidden: Tensor) -> None:
        experts = self.experts
        lora = expansion(low, experts.gate_up.b, experts.dtype)
        project_up(x, lora, experts, pre, hidden, *self._tiling(self._config.up, experts.gate_up, experts.sizes[1]))

    def down(self, hidden: Tensor, low: Tensor | None, out: Tensor) -> None:
        down, width = self.experts.down, self.experts.sizes[2]
        lora = expansion(low, down.b, out.dtype)
        project(hidden, down, width, lora, out, *self._tiling(self._config.down, down, width), forward=True)

    def combine(self, rows: Tensor, weights: Tensor | None, out: Tensor) -> None:
        combine(rows, self.routing.row_of_slot, weights, out)

    def activation_backward(
        self, upstream: Rows, low: Tensor | None, pre: Tensor, weights: Tensor,
        grad_pre: Tensor | None, hidden: Tensor | None, grad_weights: Tensor | None,
    ) -> None:  # fmt: skip
        tile, experts = self._config.activation, self.experts
        columns = -(-experts.sizes[2] // tile.block_n)
        parts = None if grad_weights is None else pre.new_empty(pre.shape[0], columns, dtype=torch.float32)
        inputs = upstream, expansion(low, experts.down.a, pre.dtype), pre, weights, self.routing.slot_of_row
        activation_backward(
            *inputs, experts, grad_pre, hidden, parts, *self._tiling(tile, experts.down, experts.sizes[2])
        )
        if parts is not None and grad_weights is not None:
            routing_gradient(parts, upstream, experts.down.bias, self.routing, self.chunk, grad_weights)

    def input_gradient(self, grad_pre: Tensor, low: Tensor | None, out: Tensor) -> None:
        gate_up = self.experts.gate_up
        lora, tiling = expansion(low, gate_up.a, out.dtype), self._tiling(self._config.input, gate_up, out.shape[1])
        project(grad_pre, gate_up, self.experts.pre_width, lora, out, *tiling, forward=False)

    def weight_gradient(self, left: Rows, right: Rows, out: Tensor) -> None:
        weight_gradient(left, right, self.routing.offsets, out, self._config.weights, self._gpu)

    def factor_gradient(self, low: Tensor, rows: Rows, weights: Tensor | None, out: Tensor) -> None:
        factor_gradients(self.routing, (low, rows, weights, out))

    def bias_gradient(self, rows: Rows, weights: Tensor | None, out: Tensor) -> None:
        bias_gradient(rows, weights, self.routing, out)
