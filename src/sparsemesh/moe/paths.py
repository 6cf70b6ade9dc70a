"""Which code does the layer's arithmetic for a device and dtype."""

import torch

from sparsemesh.paths import INTERPRETED, Path, path_on


def path_for(device: torch.device, dtype: torch.dtype) -> Path:
    """The path that `fused_moe` takes for tensors on `device`, computing in `dtype`."""
    path = path_on(device)
    if path.kernels and dtype == torch.float64:
        return Path(False, "there are no float64 kernels; use bfloat16, float16 or float32")
    if path is INTERPRETED and dtype == torch.bfloat16:
        return Path(False, "Triton's interpreter computes bfloat16 wrongly; unset TRITON_INTERPRET")
    return path._replace(hopper=False) if dtype == torch.float32 else path
