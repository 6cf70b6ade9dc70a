"""Humming's GEMMs in both of their modes for experts, with vLLM's kernels for the sort and the sum."""

import json
from enum import Enum, auto
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from sparsemesh.moe.quantized.activations import BLOCK
from sparsemesh.moe.quantized.weight import QuantizedWeight
from sparsemesh.tools.moe.peers import Implementation
from sparsemesh.tools.moe.quantized.peers.vllm_layers import layers

_CODES = {
    "fp8": {"dtype": "float8e4m3"},
    "mxfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e8m0"},
    "int4": {"dtype": "uint4"},
}
# It compiles this expression of the gate `a` and of `b` without fast math, so the quick exponential is spelled out.
_SILU = (
    '[](float gate) { float power; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(gate * -1.442695041f)); '
    "return __fdividef(gate, 1.f + power); }"
)
SWIGLU = {"activation_type": "binary_split", "activation_impl": f"{_SILU}(a) * b"}


class Scales(Enum):
    """Those of FP8 activations."""

    usual = auto()
    """As vLLM has them: one for 128 columns beside FP8 weights, and one for a whole row beside 4-bit weights."""
    by_block = auto()
    """One for 128 columns."""
    transposed = auto()
    """The same with the rows innermost, which the grouped GEMMs load by TMA."""


class _Gemm:
    """One matrix of every expert, repacked, and padded as vLLM has Humming pad it."""

    def __init__(self, weight: QuantizedWeight, mode: str, fp8: Scales | None) -> None:
        (experts, rows, columns), (height, width) = weight.shape, weight.block
        codes = _CODES[weight.format] | {"group_size": width} | ({"group_size_n": height} if height > 1 else {})
        group = 0 if fp8 == Scales.usual and weight.format != "fp8" else BLOCK
        inputs = {"dtype": "float8e4m3", "group_size": group} if fp8 else None
        with weight.device:
            self._layer = import_module("humming.layer").HummingLayer(
                shape_n=rows, shape_k=columns, weight_config=codes, input_config=inputs, pad_n_to_multiple=256,
                pad_k_to_multiple=128, num_experts=experts, torch_dtype=torch.bfloat16,
            )  # fmt: skip
        scales = weight.scales.view(torch.float8_e8m0fnu) if weight.format == "mxfp4" else weight.scales
        state = {"weight": weight.data.view(torch.int32), "weight_scale": scales, "locks": self._layer.locks}
        self._layer.load_state_dict(state)
        self._layer.transform()
        config, is_transposed = self._layer.humming_config, fp8 == Scales.transposed
        self._process = partial(import_module("humming.forward").may_process_input, config, m_major_scale=is_transposed)
        options = {"gemm_type": mode, "use_m_major_input_scale": is_transposed}
        self._choose = partial(import_module("humming.tune").get_heuristics_config, config, **options)
        self._compute = json.dumps({"use_batch_invariant": False, "use_f16_accum": False, **options})

    def tiling(self, rows: int) -> Any:
        """Its own choice. Its list for all counts takes seconds to make, and it would compile all their kernels."""
        return self._choose(shape_m=rows)

    def __call__(self, inputs: Tensor, rows: int, before: dict[str, Any], **routing: Any) -> Any:
        inputs, by_group, by_token = self._process(inputs, **before)
        configs = {"compute_config": self._compute, "tuning_config": json.dumps(self.tiling(rows))}
        scale = by_token if by_group is None else by_group
        return self._layer(inputs, input_scale=scale, valid_shape_m=rows, **configs, **routing)


def indexed(gate_up: QuantizedWeight, down: QuantizedWeight, fp8: Scales | None = None) -> Implementation:
    """VLLM's default, in which the GEMMs gather and scatter the rows."""
    align = layers("fused_moe.moe_align_block_size").moe_align_block_size
    add_up = layers("fused_moe.moe_fused_mul_sum").moe_fused_mul_sum
    first, second = (_Gemm(each, "indexed", fp8) for each in (gate_up, down))

    def sort(indices: Tensor, height: int) -> dict[str, Tensor]:
        slots, experts, count = align(indices, height, down.shape[0])
        return {"sorted_ids": slots, "expert_ids": experts, "num_tokens_padded": count}

    def layer(x: Tensor, indices: Tensor, weights: Tensor, *_: object) -> Any:
        rows = indices.numel()
        height, second_height = (each.tiling(rows)["block_shape"][0] for each in (first, second))
        order = sort(indices, height)
        second_order = order if second_height == height else sort(indices, second_height)
        pre = first(x, rows, {}, top_k=indices.shape[1], **order)
        return add_up(second(pre, rows, SWIGLU, top_k=1, **second_order).view(*indices.shape, -1), weights)

    return layer


def grouped(gate_up: QuantizedWeight, down: QuantizedWeight, fp8: Scales | None = None) -> Implementation:
    """The rows are copied into expert order first."""
    permutes = layers("fused_moe.moe_permute_unpermute")
    first, second = (_Gemm(each, "grouped_contiguous", fp8) for each in (gate_up, down))

    def layer(x: Tensor, indices: Tensor, weights: Tensor, *_: object) -> Tensor:
        # Humming moves the rows itself, so vLLM's sort gets the narrowest ones that it takes.
        offsets, row_of_slot = permutes.moe_permute(x.new_empty(len(x), 8), None, indices, down.shape[0])[2:4]
        spread = {"layout": "scatter", "scatter_idx": row_of_slot.view(indices.shape)}
        pre, out = first(x, indices.numel(), spread, expert_layout=offsets), torch.empty_like(x)
        results = second(pre, indices.numel(), SWIGLU, expert_layout=offsets)
        permutes.moe_unpermute(out, results, weights, row_of_slot, offsets)
        return out

    return layer
