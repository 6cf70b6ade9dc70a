"""cuDNN's backward of sparse attention, from `nvidia-cudnn-frontend`, as a peer."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec

from torch import Tensor

from sparsemesh.sparse.problem import Attention

CUDNN = "cuDNN"
Backward = Callable[[Tensor], list[Tensor]]
"""From the output's gradient to those of q and kv."""
_NO_SINK = -1e4


def cudnn_backward(call: Attention, out: Tensor, lse: Tensor) -> Backward | None:
    """For one sequence without pages. None if it is not installed, or the call is not on a GPU."""
    if not (out.is_cuda and find_spec("cudnn")):
        return None
    module = import_module("cudnn.deepseek_sparse_attention.sparse_attention_backward")
    sinks = lse.new_full(lse.shape[2:], _NO_SINK)

    def backward(grad_out: Tensor) -> list[Tensor]:
        given = call.q[0], call.kv.pages[0], out[0], grad_out[0], lse[0], sinks, call.indices[0]
        found = module.sparse_attention_backward_wrapper(*given, softmax_scale=call.scale)
        return [found["dq"][None], found["dkv"][None]]

    return backward
