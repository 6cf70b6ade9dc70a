"""Ops that take different CUDA kernels of torch's, for `simulator_step.py` to time alone."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from sparsemesh.tools.bench.timing import Work

ROWS, WIDTH = 16384, 2048


def _normal(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(*shape or (ROWS, WIDTH), device="cuda", dtype=dtype)


def _on(op: Callable[..., object], *dtypes: torch.dtype, shape: tuple[int, ...] = ()) -> Callable[[], Work]:
    return lambda: partial(op, *(_normal(dtype, *shape) for dtype in dtypes))


def _softmax_backward(x: Tensor, y: Tensor) -> Tensor:
    return torch.ops.aten._log_softmax_backward_data(x, y, 1, x.dtype)


_ANY_DTYPE: dict[str, Callable[[Tensor, Tensor], object]] = {
    "add": torch.add,
    "negate": lambda x, _: -x,
    "fill": lambda x, _: x.zero_(),
    "multiply by a column": lambda x, y: x * y[:, :1],
    "multiply by a row": lambda x, y: x * y[0],
    "spread a column": lambda x, _: x[:, :1].expand_as(x) / 3,
    "multiply halves": lambda x, y: x[:, : WIDTH // 2] * y[:, WIDTH // 2 :],
    "swap two dimensions": lambda x, _: x.view(ROWS, -1, 128).transpose(0, 1).contiguous(),
    "transpose": lambda x, _: x.T.contiguous(),
    "join whole rows": lambda x, y: torch.cat([x, y]),
    "join halves of heads": lambda x, y: torch.cat([x.view(-1, 128)[:, 64:], y.view(-1, 128)[:, :64]], dim=-1),
    "gradient of a half": lambda x, _: torch.ops.aten.slice_backward(x, [ROWS, 2 * WIDTH], 1, 0, WIDTH, 1),
    "sum of each row": lambda x, _: x.sum(-1),
    "sum of each head": lambda x, _: x.view(-1, 128).sum(-1),
    "sum of each column": lambda x, _: x.sum(0),
    "sum of each column of heads": lambda x, _: x.view(-1, 128).sum(0),
    "pick rows": lambda x, _: x.index_select(0, torch.arange(ROWS - 1, -1, -1, device=x.device)),
}
HALF, FULL = torch.bfloat16, torch.float32


def _head(vocabulary: int) -> Work:
    """The three GEMMs of a linear layer, forward and backward."""
    x, weight, grad = _normal(HALF, 4096, 1024), _normal(HALF, vocabulary, 1024), _normal(HALF, 4096, vocabulary)
    return lambda: (x @ weight.T, grad @ weight, grad.T @ x)


CASES: dict[str, Callable[[], Work]] = {
    **{f"a head of {size} words": partial(_head, size) for size in (32768, 32769, 32770, 32772, 32776)},
    **{
        f"{name}, {str(dtype).removeprefix('torch.')}": _on(op, dtype, dtype)
        for name, op in _ANY_DTYPE.items()
        for dtype in (HALF, FULL)
    },
    "to float32": _on(Tensor.float, HALF),
    "to bfloat16": _on(Tensor.bfloat16, FULL),
    "multiply two dtypes": _on(torch.mul, HALF, FULL),
    **{
        f"{name} of {rows} x {width}": _on(op, FULL, FULL, shape=(rows, width))
        for name, op in (("log_softmax", lambda x, _: x.log_softmax(-1)), ("its gradient", _softmax_backward))
        for rows, width in ((2**18, 128), (2**13, 8192), (2**11, 49155), (2**10, 151936))
    },
    **{
        f"best 8 of {rows} x {width}": _on(lambda x: x.topk(8), FULL, shape=(rows, width))
        for rows, width in ((ROWS, 32), (ROWS, 128), (4 * ROWS, 128), (ROWS, 512))
    },
}
