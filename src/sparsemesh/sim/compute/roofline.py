"""One op's time: a launch, and then its arithmetic or one pass over its tensors, whichever is longer.

`kernels` knows which of them fall short of the device's rates.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sparsemesh.sim.compute.kernels import Call as Call
from sparsemesh.sim.compute.kernels import extra_bytes, gemm_efficiency
from sparsemesh.sim.mesh.topology import Device

ATTENTION_BACKWARD = 3.0
"""As a multiple of forward: 2.5 times the FLOPs, at five sixths of the rate."""
_KEYS_A_ROW = 256
"""What a query costs beside its keys, in keys."""

_NO_KERNEL = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "empty_permuted"),
    *("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "set_", "resize_", "lift_fresh_copy"),
}
_READS_NOTHING = {
    *("zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "new_zeros", "new_ones", "new_full"),
    *("zero_", "fill_", "normal_", "uniform_", "bernoulli_", "copy_"),
}
"""Of their first argument."""
_PICKS = {"embedding", "index", "index_select", "gather"}
_PUTS = {"index_put_", "_index_put_impl_", "index_add_", "index_copy_", "scatter_", "scatter_add_"}
_FUSED_OPTIMIZERS = {"_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"}
_READS_ONE_A_ROW = {"nll_loss_forward": 0, "nll_loss_backward": 1}


class Charge(NamedTuple):
    """What it costs."""

    seconds: float
    bytes: int
    """Read and written."""
    temporary: int = 0
    """The bytes that it holds while it runs, beside its outputs."""


class Context(NamedTuple):
    """What a cost knows of the rank that makes the call."""

    device: Device
    note: Callable[[str], None]
    """Tells the user what had to be assumed."""
    draw: Callable[[int, int, int], Tensor]
    """The routing that the rank assumes where indices have no values: (tokens, experts, top_k) to `[tokens, top_k]`."""


Charges = dict[str, Callable[[Call, Context], Charge | None]]
"""How an op's operators are costed, by name. One that is not listed costs one pass over its tensors."""


def size_of(tensor: Tensor) -> int:
    """A broadcast dimension is read once."""
    if tensor.is_contiguous():
        return tensor.numel() * tensor.element_size()
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.element_size()


def matmul_rate(device: Device, dtype: torch.dtype) -> float:
    """FLOP/s. Narrower types double the 16-bit rate, TF32 halves it, and float64 gets float32's."""
    if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return device.matmul_16bit / 2
    return device.matmul_32bit if dtype.itemsize > 2 else device.matmul_16bit * 2 / dtype.itemsize


def attention_seconds(device: Device, dtype: torch.dtype, queries: int, pairs: float, widths: int) -> float:
    """Forward, on a fused kernel. `widths` is a key's plus a value's.

    The device's rate is that of long rows and wide heads. Each row also takes its share of the tiles on the diagonal,
    and of starting and finishing. The softmax takes as long however narrow the heads are.
    """
    if dtype.itemsize > 2:
        return 2 * pairs * widths / device.matmul_32bit
    return 2 * (pairs + _KEYS_A_ROW * queries) * max(widths, (widths + 128) * 2 / 3) / device.attention


def kernel_seconds(device: Device, moved: float, arithmetic: float = 0) -> float:
    """A launch, and then the seconds of `arithmetic` or those of the bytes that are `moved`, whichever are more."""
    return device.launch + max(arithmetic, moved / device.memory_bandwidth)


def charge(call: Call, device: Device) -> Charge | None:
    """None for an op that launches nothing. Scalars are taken to live on the host."""
    if call.name in _NO_KERNEL or all(tensor.dim() == 0 for tensor in call.inputs + call.outputs):
        return None
    moved = _bytes_moved(call)
    arithmetic = _ARITHMETIC[call.name](call, device) if call.name in _ARITHMETIC else 0
    return Charge(kernel_seconds(device, moved + extra_bytes(call, moved), arithmetic), moved)


def _bytes_moved(call: Call) -> int:
    read, written = list(map(size_of, call.inputs)), sum(map(size_of, call.outputs))
    if call.name in _READS_NOTHING and call.outputs:
        read[:1] = []  # It is not among them if it is on the meta device.
    elif call.name in _PICKS:
        read[0] = min(read[0], written)
    elif call.name in _PUTS:
        read[0] = written = min(written, read[-1])
    elif call.name in _READS_ONE_A_ROW:
        read[_READS_ONE_A_ROW[call.name]] = 0
    elif call.name in _FUSED_OPTIMIZERS:  # They write all but the gradients.
        written = sum(read) - sum(map(size_of, call.args[1]))
    elif call.name == "all_gather_copy_in":  # FSDP2's. It is given the whole buffer, and fills its own rank's part.
        return 2 * sum(map(size_of, call.args[0]))
    elif "out" in call.kwargs and call.outputs:
        return sum(read)
    elif not call.outputs and call.name.startswith("_foreach"):  # These write to their first list.
        written = sum(map(size_of, call.args[0]))
    return sum(read) + written


def _gemm(first: int) -> Callable[[Call, Device], float]:
    """`[..., M, K]` by `[..., K, N]`, from argument `first` on."""

    def seconds(call: Call, device: Device) -> float:
        left, right = call.args[first : first + 2]
        columns = right.shape[-1] if right.dim() > 1 else 1
        rate = matmul_rate(device, left.dtype) * gemm_efficiency(left, right, *call.outputs)
        return float(2 * left.numel() * columns / rate)

    return seconds


def _grouped_gemm(call: Call, device: Device) -> float:
    """The groups divide whichever dimension is ragged, so they add no work."""
    left, right = call.args[:2]
    groups = left.shape[0] if left.dim() == right.dim() == 3 else 1
    return float(2 * groups * math.prod(left.shape[-2:]) * right.shape[-1] / matmul_rate(device, left.dtype))


def _convolution(call: Call, device: Device) -> float:
    backward = call.name.endswith("backward")
    x, weight = call.args[backward : backward + 2]
    out, transposed = (call.args[0], call.args[7]) if backward else (call.outputs[0], call.args[6])
    passes = sum(call.args[10][:2]) if backward else 1
    return float(
        2 * passes * (x if transposed else out).numel() * math.prod(weight.shape[1:]) / matmul_rate(device, x.dtype)
    )


def _attention(call: Call, device: Device) -> float:
    """On the CPU, `scaled_dot_product_attention` arrives as this op. It stands for the GPU's fused kernel."""
    backward = call.name.endswith("backward")
    q, k, v = call.args[backward : backward + 3]
    causal_at = 7 if backward else 4
    is_causal = call.args[causal_at] if len(call.args) > causal_at else call.kwargs.get("is_causal", False)
    queries, keys = q.shape[-2], k.shape[-2]
    pairs = queries * keys - (is_causal * min(queries, keys) * (keys - min(queries, keys) / 2))
    heads = math.prod(q.shape[:-2])
    seconds = attention_seconds(device, q.dtype, heads * queries, heads * pairs, q.shape[-1] + v.shape[-1])
    return seconds * (ATTENTION_BACKWARD if backward else 1)


_ARITHMETIC: dict[str, Callable[[Call, Device], float]] = {
    **dict.fromkeys(("mm", "bmm", "mv", "_int_mm", "_scaled_mm"), _gemm(0)),
    **dict.fromkeys(("addmm", "addmm_", "addmv", "baddbmm", "baddbmm_", "addbmm", "_addmm_activation"), _gemm(1)),
    "_grouped_mm": _grouped_gemm,
    **dict.fromkeys(("convolution", "convolution_backward"), _convolution),
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention,
}
