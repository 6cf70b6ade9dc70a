"""The steps on the Hopper kernels. The sort of many slots, the small sums and LoRA's thin GEMMs are Triton's.

The GEMMs are queued until something reads their results, and are then launched from one cached plan. That saves the
host's time, and lets those of backward overlap.
"""

import math
from functools import lru_cache
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from sparsemesh.core.devices import GPU
from sparsemesh.hopper import launch, pipeline
from sparsemesh.hopper.descriptors import Launch
from sparsemesh.hopper.launch import View, views
from sparsemesh.moe.backends.hopper import gemms, quantized, repacking, skinny, sort
from sparsemesh.moe.backends.interface import COUNTERS, Backend, Rows
from sparsemesh.moe.backends.triton.factors import laid_out
from sparsemesh.moe.backends.triton.operands import is_aligned
from sparsemesh.moe.backends.triton.reductions import bias_gradient, routing_gradient
from sparsemesh.moe.backends.triton.routing import sort_slots
from sparsemesh.moe.backends.triton.thin import factor_gradients, shrink
from sparsemesh.moe.configs import HopperConfig
from sparsemesh.moe.problem import Chunk, Gathered, Routing
from sparsemesh.moe.quantized.activations import is_packed, new_rows, row_bytes
from sparsemesh.moe.weights import ExpertMatrix, Experts, is_transposed

_REACH = 2**36
"""The bytes of one buffer: the kernels count 16 at a time, in 32 bits. A weight gradient may be float32."""


@lru_cache(maxsize=1024)
def most_rows(experts: Experts[View], backward: bool) -> int:
    """Those that the kernels reach. It is 0 unless TMA can read the matrices, and there are kernels for their dtype.

    Backward rounds a gradient before the routing weight shrinks it, which a scaled loss can push past float16's range.
    """

    def readable(matrices: View) -> bool:
        found, size = gemms.matrix_map(matrices), matrices.dtype.itemsize
        is_aligned = found.address % 16 == 0 and all(0 < n < 2**39 and n * size % 16 == 0 for n in found.strides)
        return 1 in matrices.strides[1:] and is_aligned

    def takes(matrix: ExpertMatrix[View]) -> bool:
        if matrix.scales is None:
            return all(map(readable, matrix.parts)) and len(set(map(gemms.is_transposed, matrix.parts))) == 1
        return quantized.is_readable(matrix) and all(readable(quantized.as_bytes(each)) for each in matrix.parts)

    (_, model_width, expert_width), is_plain = experts.sizes, experts.columns is None
    if experts.dtype != torch.bfloat16 and (backward or experts.dtype != torch.float16 or not is_plain):
        return 0
    if math.gcd(model_width, expert_width) % (8 if is_plain else 32):
        return 0
    if experts.fp8 and not quantized.suits_fp8(experts, backward):
        return 0
    if backward and any(each.scales is None and 4 * math.prod(each.values.shape) > _REACH for each in experts[:2]):
        return 0
    if not (takes(experts.gate_up) and takes(experts.down)):
        return 0
    widest = max(model_width, experts.kept_width)
    return _REACH // max(2 * widest, experts.fp8 * row_bytes(widest))


def readable_rows(rows: Tensor) -> Tensor:
    """The kernels read rows 16 bytes at a time."""
    strides_fit = rows.is_contiguous() or (is_aligned(rows) and 2 * len(rows) * rows.stride(0) <= _REACH)
    return rows if strides_fit and rows.data_ptr() % 16 == 0 else rows.clone(memory_format=torch.contiguous_format)


def _plan(
    steps: tuple[tuple[Any, int], ...], experts: Experts[View], chunk: Chunk, config: HopperConfig, gpu: GPU,
    launched: int, counters: View | None, offsets: View, slot_of_row: View, row_of_slot: View,
    repacked: ExpertMatrix[View] | None, *operands: View | None,
) -> list[Launch]:  # fmt: skip
    """Each step is a function of `gemms`, and how many of the operands it takes."""
    counters = counters and counters._replace(address=counters.address + 4 * launched)
    layer = gemms.Layer(experts, slot_of_row, row_of_slot, max(config.rows, 16), offsets, chunk, config.tall, repacked)
    rest = iter(operands)
    built = [build(layer, *islice(rest, count)) for build, count in steps]
    work = [each for each in built if isinstance(each, pipeline.GroupedGemm)]

    def within(sms: int) -> list[Launch]:
        """With an SM budget no GEMM starts early: it would sit on the SMs that were left for transfers."""
        budget = gpu._replace(sms=max(sms, config.cluster)) if sms else gpu
        options: dict[str, Any] = {"overlap": not chunk.is_parallel, "chunk": (chunk.number, chunk.of)}
        planned = pipeline.launches(work, offsets, counters, config.cluster, budget, **options)
        return [each._replace(early=not sms) for each in planned]

    launches = iter(within(chunk.first_sms)[:1] + within(chunk.other_sms)[1:])
    return [each if isinstance(each, Launch) else next(launches) for each in built]


class HopperBackend(Backend):
    """Its steps are documented in `Backend`."""

    def __init__(self, experts: Experts[Tensor], routing: Routing, chunk: Chunk, config: Any, gpu: GPU) -> None:
        """`config` is that of either pass, and has a `hopper` part."""
        super().__init__(experts, routing, chunk)
        self._config, self._gpu, self._views = config.hopper, gpu, experts.with_tensors(views(*experts.tensors))
        self._steps: list[tuple[Any, int]] = []
        self._operands: list[Any] = []
        self._routing_gradient: tuple[Tensor, Rows, Tensor] | None = None
        self._bias_gradients: list[tuple[Rows, Tensor | None, Tensor]] = []
        self._factor_gradients: list[tuple[Tensor, Rows, Tensor | None, Tensor]] = []
        self._counters: Tensor | None = None
        self._tables: list[View | None] = []
        self._launched = 0
        self._repacked: ExpertMatrix[Tensor] | None = None

    def can_take(self, backward: bool) -> bool:
        """Whether the kernels can run this layer."""
        rows, tokens = self.routing.slot_of_row.shape[0], self.routing.row_of_slot.shape[0]
        return max(rows, tokens) <= most_rows(self._views, backward)

    def _queue(self, build: object, *operands: Any) -> None:
        self._steps.append((build, len(operands)))
        self._operands += operands

    def _follows(self, build: object) -> bool:
        return bool(self._steps) and self._steps[-1][0] is build

    def forward_at_once(self, x: Tensor, indices: Tensor, weights: Tensor, kept: Tensor | None) -> Tensor | None:
        slots, experts = indices.numel(), self.experts
        if self._config.rows > 8 or experts.lora_scales or experts.fp8 or not skinny.suits(slots, *experts.sizes):
            return None
        x, indices, (tokens, width) = readable_rows(x), indices.contiguous(), x.shape
        scratch = x.new_empty(skinny.scratch_size(tokens, slots, width, experts.sizes[2]))
        out = x.new_empty(tokens, width)
        launch.run(skinny.plan, x.device, self._views, *views(x, indices, weights, kept, scratch, out, *self.routing))
        return out

    def sort(self, indices: Tensor) -> None:
        if not sort.suits(indices.numel(), self.experts.sizes[0], self._gpu, self.experts.gate_up.scales is not None):
            sort_slots(indices.contiguous(), self.routing)
            return
        # A quantized tile's time depends on its rows, however few they are. This sort zeroes the counters for free.
        claims_tiles = self._config.cluster > 1 or self.experts.columns is not None
        self._counters = self.routing.offsets.new_empty(COUNTERS) if claims_tiles else None
        self._queue(sort.sort, indices.contiguous(), self._counters)

    def gather(self, tokens: Tensor, *, copy: bool = True, weights: Tensor | None = None) -> Rows:
        assert weights is None, "only float16's backward weights its rows, and `can_take` refuses that"
        tokens = readable_rows(tokens)
        if self.experts.fp8 and not is_packed(tokens):
            given, tokens = tokens, new_rows(tokens, len(tokens), tokens.shape[1], tokens.dtype, True)
            self._queue(gemms.pack_beside_sort if self._follows(sort.sort) else gemms.pack, given, tokens)
        return super().gather(tokens)

    def lay_out_factors(self, dtype: torch.dtype, backward: bool) -> None:
        """The MMAs take a factor in its matrix's layout, and beside a quantized one with the rank innermost."""
        gate_up, down = (each.scales is not None or is_transposed(each.values) == backward for each in self.experts[:2])
        self.experts = laid_out(self.experts, dtype, backward, (gate_up, down))
        self._views = self.experts.with_tensors(views(*self.experts.tensors))

    def shrink(self, rows: Rows, factor: Tensor, scale: float, low: Tensor) -> None:
        self._launch()
        shrink(rows, factor, scale, low, self.routing, self.chunk)

    def _must_permute(self, matrix: ExpertMatrix[Tensor]) -> bool:
        """Its forward may take the columns in another order. If their writer is still queued, that sees to it."""
        if quantized.order_for(matrix, self.experts.fp8) == quantized.AS_GIVEN:
            return False
        if permuting := self._steps and gemms.PERMUTING.get(self._steps[-1][0]):  # Nobody else has read them.
            self._steps[-1] = permuting, self._steps[-1][1]
        return not permuting

    def _repack(self, name: str, backward: bool) -> None:
        """For the next GEMM, if the config says so. The GEMM before goes first, so that its copy's memory is free."""
        matrix = getattr(self._views, name)
        applies = repacking.applies(self._config, self.experts.fp8, matrix, backward, self.chunk)
        if applies or self._repacked:
            self._launch()
        if not applies:
            return
        columns, device = self.experts.sizes[2 if name == "down" else 1], self.routing.offsets.device
        self._repacked = made = repacking.new_copy(self.routing.offsets, matrix, columns, backward)
        launch.run(repacking.plan, device, matrix, columns, backward, self.chunk, *views(made.values, made.scales))

    def up(self, x: Any, low: Tensor | None, pre: Tensor | None, hidden: Tensor) -> None:
        tokens = x.tokens
        if self._must_permute(self.experts.gate_up):
            tokens = tokens.new_empty(*tokens.shape)
            self._queue(gemms.permute_beside_sort if self._follows(sort.sort) else gemms.permute, x.tokens, tokens)
        self._repack("gate_up", backward=False)
        self._queue(gemms.up, tokens, pre, hidden, low)

    def down(self, hidden: Tensor, low: Tensor | None, out: Tensor) -> None:
        if self._must_permute(self.experts.down):
            self._queue(gemms.permute, hidden, hidden)
        self._repack("down", backward=False)
        self._queue(gemms.down, hidden, out, low)

    def combine(self, rows: Tensor, weights: Tensor | None, out: Tensor) -> None:
        parts = grad_weights = None
        if self._routing_gradient and self.experts.down.bias is None:  # It can then sum those as well.
            (parts, _, grad_weights), self._routing_gradient = self._routing_gradient, None
        self._queue(gemms.combine, rows, out, weights, parts, grad_weights)

    def activation_backward(
        self, upstream: Any, low: Tensor | None, pre: Tensor, weights: Tensor,
        grad_pre: Tensor | None, hidden: Tensor | None, grad_weights: Tensor | None,
    ) -> None:  # fmt: skip
        parts = None
        if grad_weights is not None:
            parts = pre.new_empty(pre.shape[0], -(-self.experts.sizes[2] // pipeline.BLOCK_M), dtype=torch.float32)
            self._routing_gradient = parts, upstream, grad_weights
        pre = readable_rows(pre)  # A hook on saved tensors may have moved it.
        self._repack("down", backward=True)
        result = grad_pre
        if grad_pre is not None and self.experts.splits_a_block:  # Then no tile has whole blocks of up's.
            result = pre.new_empty(pre.shape[0], self.experts.pre_width)
        self._queue(gemms.activation_backward, upstream.tokens, pre, weights, result, hidden, parts, low)
        if result is not grad_pre:
            self._queue(gemms.pack_sorted, result, grad_pre)

    def input_gradient(self, grad_pre: Tensor, low: Tensor | None, out: Tensor) -> None:
        self._repack("gate_up", backward=True)
        self._queue(gemms.input_gradient, grad_pre, out, low)

    def weight_gradient(self, left: Any, right: Any, out: Tensor) -> None:
        if isinstance(left, Gathered):
            self._queue(gemms.down_gradient, left.tokens, right, out)
        else:
            self._queue(gemms.gate_up_gradient, right.tokens, left, out)

    def factor_gradient(self, low: Tensor, rows: Rows, weights: Tensor | None, out: Tensor) -> None:
        self._factor_gradients.append((low, rows, weights, out))

    def bias_gradient(self, rows: Rows, weights: Tensor | None, out: Tensor) -> None:
        self._bias_gradients.append((rows, weights, out))

    def _launch(self) -> None:
        if steps := tuple(self._steps):
            routing, config = self.routing, self._config
            # Where an expert has few rows, all tiles take about as long as their weights take to load, and go in turn.
            if not self._launched:
                if (config.cluster > 1 or (self.experts.fp8 and config.rows > 48)) and self._counters is None:
                    self._counters = routing.offsets.new_zeros(COUNTERS) if self.zeros is None else self.zeros
                self._tables = views(self._counters, *routing)
            settings = self._views, self.chunk, config, self._gpu, self._launched, *self._tables
            repacked = self._repacked and ExpertMatrix._make(views(*self._repacked))
            launch.run(_plan, routing.offsets.device, steps, *settings, repacked, *views(*self._operands))
            self._repacked = None
            self._steps, self._operands, self._launched = [], [], self._launched + len(steps)

    def finish(self) -> None:
        self._launch()
        if self._routing_gradient:
            parts, upstream, out = self._routing_gradient
            routing_gradient(parts, upstream, self.experts.down.bias, self.routing, self.chunk, out)
        for rows, weights, out in self._bias_gradients:
            bias_gradient(rows, weights, self.routing, out)
        if self._factor_gradients:
            factor_gradients(self.routing, *self._factor_gradients)
