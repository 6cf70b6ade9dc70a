"""A, B, the output and each tensor map have types of their own, on the CPU emulator and under NVRTC."""

from itertools import pairwise

import cuda_on_cpu
import pytest
import torch

from sparsemesh.core.devices import TYPICAL_GPUS
from sparsemesh.hopper import driver, pipeline
from sparsemesh.hopper.compiler import compile_source, source_of
from sparsemesh.hopper.descriptors import Launch, TensorMap, box_width
from sparsemesh.hopper.launch import view
from sparsemesh.moe.backends.hopper import gemms
from sparsemesh.moe.weights import ExpertMatrix

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
OFFSETS = torch.tensor([0, 21, 21, 24], dtype=torch.int32)
GPU = TYPICAL_GPUS["sm_90"]._replace(sms=2)

emulated = pytest.mark.skipif(bool(cuda_on_cpu.why_missing()), reason=str(cuda_on_cpu.why_missing()))


def planned(gemm):
    (launch,) = pipeline.launches([gemm], view(OFFSETS), None, 1, GPU, overlap=False)
    return launch


def row_gemm(rows, matrices, out):
    """Rows that are not gathered need only the tile's height of their layer."""
    layer, matrices = gemms.Layer(None, None, None, block_n=16), tuple(map(view, matrices))
    epilogue = gemms._rows(view(out))
    return gemms._row_gemm(
        "project", layer, view(rows), None, ExpertMatrix(*matrices), out.dtype, epilogue, transpose=False
    )


def projection(a, b, d):
    """The launch of `out = rows @ weights`, and those three."""
    torch.manual_seed(0)
    weights, rows, out = torch.randn(3, 136, 72).to(a), torch.randn(24, 136).to(b), torch.zeros(24, 72, dtype=d)
    return planned(row_gemm(rows, [weights], out)), weights, rows, out


@emulated
@pytest.mark.parametrize(("operands", "output"), [(BF16, FP16), (FP16, BF16)], ids=str)
def test_the_result_is_rounded_once_to_its_own_type(operands, output):
    launch, weights, rows, out = projection(operands, operands, output)
    cuda_on_cpu.start(launch, seed=0)
    groups = zip(pairwise(OFFSETS.tolist()), weights.double(), strict=True)
    truth = torch.cat([rows[start:end].double() @ matrix for (start, end), matrix in groups])
    # Half an ulp of the output. A pass through bfloat16 would cost float16 eight times that.
    torch.testing.assert_close(out.double(), truth, rtol=torch.finfo(output).eps / 2, atol=1e-5)


@pytest.mark.parametrize(("operands", "output"), [(BF16, FP16), (FP16, BF16)], ids=str)
def test_nvrtc_compiles_an_output_of_another_type(operands, output):
    mixed, same = (compile_source(projection(operands, operands, d)[0].source) for d in (output, operands))
    assert (mixed.spilled, mixed.serialized) == (0, False)
    assert mixed.cubin != same.cubin


@pytest.mark.parametrize(
    ("types", "error", "message"),
    [
        ((BF16, FP16, BF16), RuntimeError, "no mainloop for these operand types"),
        ((FP32, FP32, BF16), RuntimeError, "no mainloop for these operand types"),
        ((BF16, BF16, FP32), RuntimeError, "no mainloop for this output type"),
        ((torch.float8_e5m2fnuz, BF16, BF16), TypeError, "type for ElementA = torch.float8_e5m2fnuz"),
    ],
)
def test_types_without_a_mainloop_do_not_compile(types, error, message):
    with pytest.raises(error, match=message):
        compile_source(projection(*types)[0].source)


def test_wgmma_refuses_types_that_it_has_no_instruction_for(tmp_path):
    (tmp_path / "mixed.cu").write_text("""#include "wgmma.cuh"
    extern "C" __global__ void mixed() { float acc[4]; wgmma<Bfloat16, Float16, false, false>(acc, 0, 0, false); }""")
    with pytest.raises(RuntimeError, match="no wgmma for these operand types"):
        compile_source(source_of(tmp_path / "mixed.cu", {}))


def test_tensors_that_share_a_type_in_the_kernel_must_share_a_dtype():
    rows = torch.empty(8, 8, dtype=BF16)
    with pytest.raises(TypeError, match="needs one dtype"):
        row_gemm(rows, [torch.empty(3, 8, 8, dtype=dtype) for dtype in (BF16, FP16)], rows)


@pytest.mark.parametrize(("dtype", "width"), [(torch.uint8, 128), (BF16, 64), (FP32, 32)], ids=str)
def test_the_driver_encodes_a_map_by_its_dtype(monkeypatch, dtype, width):
    def refuse(*arguments):
        raise LookupError(*arguments)

    monkeypatch.setattr(driver.cuda, "cuTensorMapEncodeTiled", refuse)
    with pytest.raises(LookupError) as caught:
        driver._encode(TensorMap(1024, dtype, (256, 8, 2), (256, 2048), (8, 1)))
    kind, _, _, _, strides, box, *_ = caught.value.args
    assert kind.name.endswith(f"UINT{8 * dtype.itemsize}")
    assert list(map(int, strides)) == [256 * dtype.itemsize, 2048 * dtype.itemsize]
    assert list(map(int, box)) == [width, 8, 1]


COPY = """#include "copies.cuh"
struct Copy { TensorMap from; char* to; int x; };
struct Shared { alignas(1024) char row[128]; Barrier landed; };
extern "C" __global__ void copy_box(const __grid_constant__ Copy job) {
  Shared& shared = aligned_shared<Shared>();
  if (threadIdx.x > 0) return;
  shared.landed.init(1);
  shared.landed.arrive_expecting(128);
  job.from.load(shared.row, shared.landed, job.x, 1, 0);
  shared.landed.wait(0);
  for (int at = 0; at < 128; ++at) job.to[at] = shared.row[at];
}
"""


@emulated
@pytest.mark.parametrize("dtype", [torch.uint8, BF16, FP32], ids=str)
def test_the_emulator_copies_a_box_by_its_dtype(tmp_path, dtype):
    (tmp_path / "copy_box.cu").write_text(COPY)
    values, out = torch.arange(96).view(2, 48).to(dtype), torch.ones(box_width(dtype), dtype=dtype)
    tensor_map = TensorMap(values.data_ptr(), dtype, (48, 2, 1), (48, 96), (1, 1))
    launch = Launch(source_of(tmp_path / "copy_box.cu", {}), 1, 32, 2048, (tensor_map,), (out.data_ptr(), 32))
    cuda_on_cpu.start(launch, seed=0)
    assert out.tolist() == [*range(80, 96), *[0] * (len(out) - 16)]
