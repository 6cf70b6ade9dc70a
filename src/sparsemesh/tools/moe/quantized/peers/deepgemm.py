"""DeepGEMM's contiguous grouped GEMMs, in the copy that vLLM ships: FP8 weights and FP8 activations."""

from importlib import import_module

import torch
from torch import Tensor

from sparsemesh.moe.quantized.weight import QuantizedWeight
from sparsemesh.tools.moe.peers import Implementation
from sparsemesh.tools.moe.quantized.peers.vllm_layers import layers

_WIDEST_SUM = 1024


def _spans(width: int) -> list[slice]:
    """The columns of each call of vLLM's sum, which takes a multiple of 1024 or a smaller power of two.

    Any other width takes two calls. They overlap, and write the same values there.
    """
    tile = min(1 << width.bit_length() - 1, _WIDEST_SUM)
    return [slice(0, width - width % tile), *[slice(width - tile, width)] * bool(width % tile)]


def load(gate_up: QuantizedWeight, down: QuantizedWeight) -> Implementation:
    """The steps of vLLM's `DeepGemmExperts`. Its wrapper turns on programmatic dependent launch."""
    permutes, fp8 = layers("fused_moe.deep_gemm_utils"), layers("quantization.utils.fp8_utils")
    kernels, (experts, width, _) = import_module("vllm.utils.deep_gemm"), down.shape

    def gemm(rows: tuple[Tensor, Tensor], weight: QuantizedWeight, owners: Tensor) -> Tensor:
        out = rows[0].new_empty(len(owners), weight.shape[1], dtype=torch.bfloat16)
        kernels.m_grouped_fp8_gemm_nt_contiguous(rows, (weight.data, weight.scales), out, owners)
        return out

    def layer(x: Tensor, indices: Tensor, weights: Tensor, *_: object) -> Tensor:
        codes, scales, owners, row_of_slot, alignment = permutes.deepgemm_moe_permute(
            *fp8.per_token_group_quant_fp8(x, gate_up.block[1]), indices, experts, None, None
        )
        with kernels.mk_alignment_scope(alignment):
            pre = gemm((codes, scales), gate_up, owners)
            results = gemm(fp8.silu_mul_per_token_group_quant_fp8_colmajor(pre, use_ue8m0=False), down, owners)
        out = torch.empty_like(x)
        for span in _spans(width):
            permutes.ep_gather(results[:, span], indices, weights, row_of_slot, None, out[:, span])
        return out

    return layer
