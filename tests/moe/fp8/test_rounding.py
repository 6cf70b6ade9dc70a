"""The rounding of activations to FP8: its definition, and the kernels' bytes against it."""

import pytest
import torch
from moe_cases import HALF, KERNEL_DEVICE

from sparsemesh.moe.backends.triton.packing import pack_tokens
from sparsemesh.moe.quantized.activations import code_bytes, new_rows, pack, rounded, row_bytes, unpack


def awkward_rows(width, dtype):
    """Of every size that the dtype has, and then zeros, an outlier, ties, the dtype's limits, NaN and infinity."""
    generator, limits = torch.Generator().manual_seed(0), torch.finfo(dtype)
    sizes = torch.logspace(*torch.tensor([limits.tiny / 64, limits.max / 8]).log10().tolist(), 8, dtype=torch.float64)
    spread = 2 ** (-20 * torch.rand(16, width, generator=generator))
    rows = torch.randn(16, width, generator=generator).double() * spread
    rows[:8] *= sizes[:, None]
    rows[8], rows[9, 3], rows[10], rows[11] = 0, 30000, torch.arange(width) % 449, -torch.arange(width) / 1024
    rows[11, ::128], rows[12, 0], rows[13, 0], rows[14, -1], rows[15, 1] = 448, limits.max, 450, torch.nan, -torch.inf
    return rows.to(dtype)


def test_a_scale_is_the_least_power_of_two_that_fits_and_ties_go_to_even():
    rows = torch.zeros(4, 130)
    rows[0, :4], rows[1, :2], rows[2, 129] = torch.tensor([448, 17, 19, 2**-10]), torch.tensor([449, 2**-9]), -7
    assert pack(rows)[:, 256:264].view(torch.float32).log2().tolist() == [[0, -126], [1, -126], [-126, -6], [-126] * 2]
    assert rounded(rows)[:2, :4].tolist() == [[448, 16, 20, 0], [448, 0, 0, 0]]
    assert torch.equal(rounded(rows)[2:], rows[2:])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_rounding_twice_changes_nothing_and_only_a_block_that_is_not_finite_is_lost(dtype):
    rows = awkward_rows(2880, dtype)
    once, lost = rounded(rows), torch.zeros_like(rows, dtype=torch.bool)
    lost[14, 2816:] = lost[15, :128] = True
    assert torch.equal(~once.isfinite(), lost)
    for again in (rounded(once), unpack(pack(rows), 2880, dtype)):
        torch.testing.assert_close(again, once, rtol=0, atol=0, equal_nan=True)
    assert pack(rows).shape[1] == row_bytes(2880) == 2944 + 128


@pytest.mark.parametrize(("width", "dtype"), [(2880, HALF), (37, HALF), (449, torch.float32)])
def test_the_kernel_writes_the_same_bytes(width, dtype):
    rows = awkward_rows(width, dtype).to(KERNEL_DEVICE)
    out, used = new_rows(rows, len(rows), width, dtype, fp8=True).fill_(255), code_bytes(width) + 4 * -(-width // 128)
    pack_tokens(rows, out)
    assert torch.equal(out[:, :used].cpu(), pack(rows.cpu())[:, :used])
