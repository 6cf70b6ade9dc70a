"""Accumulating blocks' results, by the kernel and in plain PyTorch."""

from pathlib import Path

import pytest
import torch
from menus import printed_by

from sparsemesh.ring import accumulator
from sparsemesh.ring.accumulator import Accumulator

ROWS = 11
SPANS = {
    "in place": [range(ROWS), range(3, 7), range(5, ROWS)],
    "more than one pass, with rows that come late or never": [*[range(2, 8)] * 6, range(7, 10), *[range(1, 4)] * 5],
}


@pytest.mark.usefixtures("dirty_memory")
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("spans", SPANS)
def test_the_total_is_rounded_once(device, dtype, weighted, spans):
    torch.manual_seed(0)
    joined = Accumulator(torch.empty(2, ROWS, 3, 1, dtype=dtype, device=device), width=20, weighted=weighted)
    values = torch.zeros(len(SPANS[spans]), 2, ROWS, 3, 20, dtype=torch.float64)
    logs = torch.full((len(values), 2, 3, ROWS), -torch.inf, dtype=torch.float64)
    for number, rows in enumerate(SPANS[spans]):
        # exp overflows at such log-sum-exps.
        part, lse = torch.randn(2, len(rows), 3, 20).to(dtype), 100 + torch.randn(2, 3, len(rows))
        values[number, :, rows], logs[number, ..., rows] = part.double(), lse.double()
        joined.add(rows, part.to(device), lse.to(device) if weighted else None)
    truth = (values * logs.softmax(0).nan_to_num().mT[..., None] if weighted else values).sum(0)
    torch.testing.assert_close(joined.finish().cpu().double(), truth, rtol=torch.finfo(dtype).eps / 2, atol=2e-5)
    if weighted:
        torch.testing.assert_close(joined.lse.cpu(), logs.logsumexp(0).float())


@pytest.mark.parametrize(("most_waiting", "passes"), [(accumulator.MOST_WAITING, [5, 4]), (1, [2] * 7)])
def test_results_wait_for_one_pass_unless_they_are_large(monkeypatch, most_waiting, passes):
    seen = []
    monkeypatch.setattr(accumulator, "merge", lambda parts, *_: seen.append(len(parts)))
    monkeypatch.setattr(accumulator, "MOST_WAITING", most_waiting)
    joined = Accumulator(like := torch.empty(1, 4, 1, 8, dtype=torch.bfloat16))
    for _ in range(8):
        joined.add(range(4), torch.empty_like(like))
    joined.finish()
    assert seen == passes


@pytest.mark.parametrize("triton", ["", "3.6", "3.9"], ids=lambda version: version or "installed")
def test_the_kernel_compiles_once_for_all_lengths_and_does_not_spill(triton):
    (result,) = printed_by(Path(__file__).with_name("compile_merge.py"), triton=triton)
    assert result["spilled"] == [0, 0]
