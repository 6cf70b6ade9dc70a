"""OpenAI's `triton_kernels` for MXFP4, in the copy that vLLM ships."""

from importlib import import_module
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsemesh.moe.quantized.weight import QuantizedWeight
from sparsemesh.tools.moe.peers import Implementation
from sparsemesh.tools.moe.quantized.peers.vllm_layers import layers


@triton.jit
def _plain_swiglu(pairs, slope):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202 (Triton reads them as types)
    """For its epilogue, in the place of gpt-oss's, which also clamps."""
    gate, up = pairs.reshape(pairs.shape[0], pairs.shape[1] // 2, 2).split()
    return up * (gate / (1 + tl.exp(-slope * gate)))


def _interleaved(halves: Tensor) -> Tensor:
    return torch.stack(halves.chunk(2, 1), 2).flatten(1, 2)


def load(gate_up: QuantizedWeight, down: QuantizedWeight) -> Implementation:
    """The steps of vLLM's `OAITritonExperts`, on weights that are swizzled here."""
    experts = layers("fused_moe.experts.gpt_oss_triton_kernels_moe")  # It also puts `triton_kernels` on the path.
    swizzle, ogs = layers("quantization.utils.mxfp4_utils")._swizzle_mxfp4, import_module("triton_kernels.matmul_ogs")

    def prepared(data: Tensor, scales: Tensor) -> dict[str, Any]:
        matrix, flex, factors = swizzle(data, scales)
        precision = ogs.PrecisionConfig(weight_scale=factors, flex_ctx=ogs.FlexCtx(rhs_data=flex))
        return {"w": matrix, "bias": None, "precision_config": precision}

    first, second = prepared(*map(_interleaved, (gate_up.data, gate_up.scales))), prepared(down.data, down.scales)
    swiglu = ogs.FusedActivation(ogs.FnSpecs("plain_swiglu", _plain_swiglu, ("slope",)), (1.0,), reduction_n=2)

    def layer(x: Tensor, indices: Tensor, weights: Tensor, *_: object) -> Any:
        routing, gather, scatter = experts.make_routing_data(indices, weights, down.shape[0])
        hidden = ogs.matmul_ogs(x, **first, routing_data=routing, gather_indx=gather, fused_activation=swiglu)
        return ogs.matmul_ogs(hidden, **second, routing_data=routing, scatter_indx=scatter, gammas=routing.gate_scal)

    return layer
