"""Where torch computes otherwise on a CPU than on a GPU: autocast, loss scaling, and attention."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from sparsemesh.sim.compute.shapes import has_values
from sparsemesh.sim.ranks.devices import is_cuda, local
from sparsemesh.sim.ranks.patches import Patches
from sparsemesh.sim.ranks.rank import this_rank


def compute_as_gpu(patches: Patches) -> None:
    """CUDA's autocast becomes the CPU's. `OnTheCpu` adds the ops that only CUDA's runs in float32."""
    patches.method(torch.autocast, "__init__", _init_autocast)
    patches.method(torch.GradScaler, "__init__", _on_cpu)
    for name in ("is_autocast_enabled", "get_autocast_dtype"):
        patches.function([torch], name, partial(_ask_cpu, getattr(torch, name)))
    sdpa = functional.scaled_dot_product_attention
    patches.function([functional], sdpa.__name__, partial(_attention, sdpa))
    patches.function([torch.nn.init], "_no_grad_trunc_normal_", partial(_draw, torch.nn.init._no_grad_trunc_normal_))


def _ask_cpu(ask: Callable[..., Any], device_type: str = "cuda") -> Any:
    return ask("cpu" if is_cuda(device_type) else device_type)


def _on_cpu(init: Callable[..., None], self: object, device: str = "cuda", *args: Any, **options: Any) -> None:
    init(self, "cpu" if is_cuda(device) else device, *args, **options)


def _init_autocast(
    init: Callable[..., None], self: object, device_type: str, dtype: object = None, *args: Any, **options: Any
) -> None:
    _on_cpu(init, self, device_type, dtype or (torch.float16 if is_cuda(device_type) else None), *args, **options)


def _draw(original: Callable[..., Tensor], tensor: Tensor, *args: Any, **options: Any) -> Tensor:
    """It draws again until all values are in range, which it cannot see without them."""
    return original(tensor, *args, **options) if has_values(local(tensor)) else tensor


def _attention(
    original: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None,
    dropout_p: float = 0.0, *args: Any, **options: Any,
) -> Tensor:  # fmt: skip
    """The CPU's fused kernel, which stands for the GPU's, takes neither dropout nor narrower values."""
    job, width = this_rank().job, value.shape[-1]
    if dropout_p and job.values:
        job.note("with values, attention with dropout is costed unfused, which takes far more time and memory")
    if width < query.shape[-1]:
        value = functional.pad(value, (0, query.shape[-1] - width))
    # A program that allows only one of the GPU's fused kernels has turned the CPU's off.
    is_fused_only = not torch.backends.cuda.math_sdp_enabled()
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]) if is_fused_only else nullcontext():
        out = original(query, key, value, attn_mask, dropout_p if job.values else 0.0, *args, **options)
    return out if out.shape[-1] == width else out[..., :width].contiguous()
