"""LoRA on a linear layer whose groups of outputs have their own inputs. PEFT takes it for a plain one, and fails."""

from typing import Any

import torch
from torch import Tensor

from sparsemesh.hf.sparse.absorbing import is_lora, matrix_of


def project_groups(projection: Any, x: Tensor) -> Any:
    """Of `x [batch, t, groups, width]`. An adapter adds what merging it would."""
    if not is_lora(projection):
        return projection(x)
    if projection.disable_adapters and projection.merged:
        projection.unmerge()
    out = projection.base_layer(x)
    if projection.disable_adapters or projection.merged:
        return out
    for name in (each for each in projection.active_adapters if each in projection.lora_A):
        if name in projection.lora_variant or projection.lora_bias[name] or projection._forward_pre_hooks:
            raise ValueError(
                "o_a_proj has groups, and takes only plain LoRA, with no hooks or adapter_names: "
                'give LoraConfig exclude_modules=["o_a_proj"]'
            )
        first = projection.lora_A[name]
        low = first(projection.lora_dropout[name](x.to(first.weight.dtype)))
        second = matrix_of(projection.lora_B[name], low, low.shape[3]).unflatten(0, (x.shape[2], -1))
        out = (out + torch.einsum("btgr,gor->btgo", low, second) * projection.scaling[name]).to(out.dtype)
    return out
