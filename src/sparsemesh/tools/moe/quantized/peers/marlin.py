"""Marlin, as vLLM ships it: 4-bit weights and 16-bit activations."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from sparsemesh.moe.quantized.weight import QuantizedWeight
from sparsemesh.tools.moe.peers import Implementation
from sparsemesh.tools.moe.quantized.peers.vllm_layers import layers

_BLOCKS_AN_SM = 4


def load(gate_up: QuantizedWeight, down: QuantizedWeight) -> Implementation:
    """The steps of vLLM's `MarlinExperts`, on weights that are repacked here."""
    marlin = layers("fused_moe.experts.marlin_moe")
    common, fp4 = layers("quantization.utils.marlin_utils"), layers("quantization.utils.marlin_utils_fp4")
    codes, scales = [each.data for each in (gate_up, down)], [each.scales for each in (gate_up, down)]
    if down.format == "mxfp4":
        owner = SimpleNamespace(params_dtype=torch.bfloat16)
        repacked = fp4.prepare_moe_mxfp4_layer_for_marlin(owner, *codes, *scales, w13_bias=None, w2_bias=None)
        codes, scales, kind = repacked[:2], repacked[2:4], marlin.scalar_types.float4_e2m1f
    else:
        in_order, kind = torch.empty(0, dtype=torch.int32, device=down.device), marlin.scalar_types.uint4b8
        for at, each in enumerate((gate_up, down)):
            sizes = {"size_n": each.shape[1], "size_k": each.shape[2]}
            codes[at] = fp4._repack_marlin_experts(each.data, **sizes, perm=in_order, is_a_8bit=False)
            scales[at] = common.marlin_moe_permute_scales(
                each.scales.mT.contiguous(), **sizes, group_size=each.block[1]
            )
    workspace = common.marlin_make_workspace_new(down.device, _BLOCKS_AN_SM)
    tensors = {"w1": codes[0], "w2": codes[1], "w1_scale": scales[0], "w2_scale": scales[1], "workspace": workspace}

    def add_up(rows: Tensor, out: Tensor, *_: object) -> Tensor:
        """Left to itself, it would take torch's slower sum."""
        marlin.ops.moe_sum(rows, out)
        return out

    def layer(x: Tensor, indices: Tensor, weights: Tensor, *_: object) -> Any:
        routing = {"topk_weights": weights, "topk_ids": indices}
        return marlin.fused_marlin_moe(
            x, **tensors, **routing, bias1=None, bias2=None, quant_type_id=kind.id, moe_sum=add_up
        )

    return layer
