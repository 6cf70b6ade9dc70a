"""The quick launch must find another binary wherever Triton would."""

from types import SimpleNamespace

import torch

from sparsemesh.core.fma import with_fma


class Kernel:
    """It stands in for a `triton.jit` function and for its binaries, and notes each launch."""

    def __init__(self):
        self.launches, self.function, self.packed_metadata = [], "function", "metadata"

    def run(self, *arguments):
        self.launches.append(arguments)

    def __getitem__(self, grid):
        return lambda *arguments, **options: self.launches.append((grid, arguments, options)) or self


def tensor(address=256, dtype=torch.int64, device=0):
    return SimpleNamespace(data_ptr=lambda: address, dtype=dtype, get_device=lambda: device)


def test_a_binary_is_reused_only_for_the_same_device_dtypes_alignment_constants_and_warps(monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: f"stream of {device}", raising=False)
    kernel = with_fma(inner := Kernel())

    def goes_through_triton(given, scalar=1, constant=8, warps=4):
        kernel.launch(3, [given], [scalar], (constant,), warps)
        return inner.launches[-1][2] == {"num_warps": warps, "maxnreg": 255, "enable_fp_fusion": True}

    assert goes_through_triton(tensor())
    assert not goes_through_triton(tensor(512), scalar=16)
    assert inner.launches[-1] == (3, 1, 1, "stream of 0", "function", "metadata", None, None, None, 512, 16, 8)
    others = tensor(264), tensor(dtype=torch.int32), tensor(device=1), tensor(device=-1), tensor(device=-1)
    assert all(map(goes_through_triton, others))
    assert goes_through_triton(tensor(), constant=9)
    assert goes_through_triton(tensor(), warps=8)
