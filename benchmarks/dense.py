"""Matmuls, attention and pointwise ops, to hold the simulator against: `python benchmarks/dense.py FILE`, on a GPU."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import typer
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention, silu

from sparsemesh.tools.bench.command import new_result, save
from sparsemesh.tools.bench.timing import Work, captured, measure


def _normal(*shape: int) -> Tensor:
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def _matmul(rows: int, outputs: int, inputs: int) -> Work:
    return partial(linear, _normal(rows, inputs), _normal(outputs, inputs))


def _attention(batch: int, tokens: int, heads: int, kv_heads: int, width: int, backward: bool) -> Work:
    q, k, v, upstream = (_normal(batch, count, tokens, width) for count in (heads, kv_heads, kv_heads, heads))

    def work() -> object:
        leaves = [each.detach().requires_grad_(backward) for each in (q, k, v)]
        out = scaled_dot_product_attention(*leaves, is_causal=True, enable_gqa=True)
        return torch.autograd.grad(out, leaves, upstream) if backward else out

    return work


def _pointwise(op: Callable[[Tensor, Tensor], object]) -> Work:
    return partial(op, _normal(16384, 4096), _normal(16384, 4096))


_POINTWISE: dict[str, Callable[[Tensor, Tensor], object]] = {
    "add": torch.add,
    "SiLU": lambda x, _: silu(x),
    "multiply by a row": lambda x, y: x * y[0],
    "multiply halves": lambda x, y: x[:, :2048] * y[:, 2048:],
    "to float32": lambda x, _: x.float(),
    "swap two dimensions": lambda x, _: x.view(16384, 32, 128).transpose(0, 1).contiguous(),
    "join halves": lambda x, y: torch.cat([x[:, :2048], y[:, 2048:]], dim=-1),
    "mean of each row": lambda x, _: x.mean(-1),
    "log_softmax": lambda x, _: x.log_softmax(-1),
}
_MATMULS = [
    *((size, size, size) for size in (1024, 2048, 4096, 8192)),
    *((rows, 14336, 4096) for rows in (1, 64, 512, 8192)),
    *[(8192, 4096, 14336), (8192, 768, 2048), (16384, 1024, 1024), (4096, 151936, 2048)],
]
_ATTENTIONS = [(4, 4096, 16, 8, 64), (4, 2048, 32, 4, 128), (1, 8192, 64, 8, 128), (1, 32768, 64, 8, 128)]

CASES: dict[str, dict[str, Callable[[], Work]]] = {
    "matmul": {" x ".join(map(str, sizes)): partial(_matmul, *sizes) for sizes in _MATMULS},
    "attention": {
        "{} x {} tokens, {}/{} heads of {}, ".format(*sizes) + phase: partial(_attention, *sizes, phase != "forward")
        for sizes in _ATTENTIONS
        for phase in ("forward", "forward+backward")
    },
    "pointwise": {name: partial(_pointwise, op) for name, op in _POINTWISE.items()},
}


def main(output: Path) -> None:
    """Write the result to `output`."""
    gpu, times = torch.device("cuda", 0), {}
    result = new_result("dense", gpu, output)
    for kind, cases in CASES.items():
        works = {name: make() for name, make in cases.items()}
        for work in works.values():
            work()
        times[kind] = measure({name: captured(work) for name, work in works.items()}, gpu)
        print(kind, times[kind], flush=True)
    save(result | {"times": times}, output)


if __name__ == "__main__":
    typer.run(main)
