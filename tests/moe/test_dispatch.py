"""Which layers take the Hopper kernels, and what is planned for them. Meta tensors stand in, so no GPU is needed."""

import subprocess
from dataclasses import replace
from functools import partial

import pytest
import torch
import triton
from moe_cases import make_case
from tables import H100

from sparsemesh import ForwardConfig, HopperConfig
from sparsemesh.core import backends
from sparsemesh.core.backends import path_for
from sparsemesh.core.devices import INTERPRETER, TYPICAL_GPUS
from sparsemesh.core.notices import warn_once
from sparsemesh.hopper import launch
from sparsemesh.hopper.compiler import compile_source
from sparsemesh.hopper.launch import views
from sparsemesh.moe.api import as_experts
from sparsemesh.moe.backends.hopper.steps import most_rows, readable_rows
from sparsemesh.moe.backends.triton import routing
from sparsemesh.moe.backends.triton.steps import TritonBackend
from sparsemesh.moe.configs import from_numbers, to_numbers
from sparsemesh.moe.menu import BACKWARD, FORWARD

FORWARD_KERNELS = ["sort", "up", "project", "combine"]
BACKWARD_KERNELS = ["activation_backward", "weight_gradient", "weight_gradient", "project", "combine"]


@pytest.fixture
def planned(monkeypatch):
    """The Hopper launches of one pass. None if Triton's pass ran instead."""

    found = []
    monkeypatch.setattr(routing._sort_few_kernel, "launch", lambda *arguments: None)
    monkeypatch.setattr(launch, "run", lambda plan, device, *arguments: found.append(plan(*arguments)))
    for step in TritonBackend.__base__.__abstractmethods__ | {"gather"}:
        monkeypatch.setattr(TritonBackend, step, lambda *arguments, **options: None)
    monkeypatch.setattr(TritonBackend, "finish", lambda backend: found.append(None))

    def planned(case, backward=False, gpu=H100, name="hopper-2x128"):
        case.bare_pass(backward, gpu)((BACKWARD if backward else FORWARD).configs[name])
        return found.pop()

    return planned


def layer(**options):
    return make_case(device="meta", **{"dtype": torch.bfloat16} | options)


def names(launches):
    return launches and [each.source.path.stem for each in launches]


@pytest.mark.parametrize("layout", [{}, {"transposed": True}, {"interleaved": True}, {"activation": "relu2"}], ids=str)
def test_every_aligned_layout_takes_them(planned, layout):
    assert names(planned(layer(**layout))) == FORWARD_KERNELS
    assert names(planned(layer(**layout), backward=True)) == BACKWARD_KERNELS


@pytest.mark.parametrize(
    "restride",
    [
        lambda t: t.new_empty(t.numel() + 4)[4:].view(t.shape),
        lambda t: t.new_empty(*t.shape[:2], t.shape[2] + 4)[..., :-4],
        lambda t: t.new_empty(*t.shape, 8)[..., 0],
        lambda t: t[:1].expand(t.shape),
    ],
    ids=["misaligned", "odd-stride", "no-unit-stride", "broadcast"],
)
@pytest.mark.parametrize("matrix", ["gate", "up", "down"])
def test_a_matrix_that_tma_cannot_read_goes_to_triton(planned, matrix, restride):
    case = layer(pair=True)
    assert planned(case)
    case.tensors[matrix] = restride(case.tensors[matrix])
    assert planned(case) is planned(case, backward=True) is None


def test_so_do_other_gpus_dtypes_and_widths(planned):
    assert [planned(layer(), gpu=gpu) for gpu in (INTERPRETER, TYPICAL_GPUS["sm_100"])] == [None, None]
    assert [planned(layer(**odd)) for odd in ({"dtype": torch.float32}, {"width": 68}, {"inner": 44})] == [None] * 3
    assert names(planned(layer(dtype=torch.float16))) == FORWARD_KERNELS
    assert planned(layer(dtype=torch.float16), backward=True) is None
    assert planned(layer(), name="16x128") is None


def test_so_do_buffers_that_their_offsets_cannot_reach():
    def takes(count, width, inner, rows):
        empty = partial(torch.empty, dtype=torch.bfloat16, device="meta")
        experts = as_experts(empty(count, 2 * inner, width), empty(count, width, inner))
        return [
            rows <= most_rows(experts.with_tensors(views(*experts.tensors)), backward) for backward in (False, True)
        ]

    for width, inner in ((4096, 64), (64, 2048)):
        assert [takes(8, width, inner, rows) for rows in (2**23, 2**23 + 1)] == [[True, True], [False, False]]
    assert [takes(count, 4096, 2048, 1) for count in (1024, 1025)] == [[True, True], [True, False]]


def test_tokens_spread_past_their_reach_are_copied():
    near, far = (torch.empty(2**10, 2**25 + more, dtype=torch.bfloat16, device="meta")[:, :64] for more in (0, 8))
    assert readable_rows(near) is near
    assert readable_rows(far).is_contiguous()


def test_without_nvrtc_triton_runs_after_one_warning(planned, monkeypatch):
    monkeypatch.setattr(backends, "why_missing", lambda: "it is gone")
    warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="it is gone") as caught:
        assert planned(layer()) is planned(layer(), backward=True) is None
    assert len(caught) == 1


def test_the_path_says_whether_they_can_run(monkeypatch):
    monkeypatch.setattr(backends, "gpu_of", lambda device: H100)
    monkeypatch.setattr(backends, "_path_on", backends._path_on.__wrapped__)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    half, full = (path_for(torch.device("cuda"), dtype) for dtype in (torch.bfloat16, torch.float32))
    assert (str(half), str(full)) == ("Hopper and Triton kernels (sm_90)", "Triton kernels (sm_90)")
    monkeypatch.setattr(backends, "why_missing", lambda: "it is gone")
    assert str(half) == "Triton kernels (sm_90; it is gone)"


def test_only_the_gradients_of_both_matrices_and_of_x_overlap_and_each_has_its_own_counter(planned):
    *products, _ = planned(layer(pair=True), backward=True)
    _, counters, _, order = zip(*(product.words[:4] for product in products), strict=True)
    assert order == (0, 1, 2, 2, 2)  # pipeline.cuh's FIRST, LATER and INDEPENDENT
    assert len(set(counters)) == 5
    assert not any(product.words[3] for product in planned(layer())[:2])


def test_the_products_have_next_to_no_multiplications_that_stop_the_tensor_cores(planned, tmp_path):
    """With plain indexing, those that gather have about 30 each."""
    case, binary = layer(top_k=8, experts=8), tmp_path / "product.cubin"
    for product in [*planned(case)[1:-1], *planned(case, backward=True)[:-1]]:
        binary.write_bytes(compile_source(product.source).cubin)
        code = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "--print-code", binary], text=True)
        assert "HGMMA" in code
        assert code.count(" IMAD.WIDE") <= 2, product.source.path.name


@pytest.mark.parametrize("op", [FORWARD, BACKWARD], ids=lambda op: op.name)
def test_every_config_passes_through_an_operator_whole(op):
    assert all(from_numbers(op.config_type, *to_numbers(config)) == config for config in op.configs.values())


def test_a_hopper_config_can_be_forced_as_json(monkeypatch):
    tile = '{"block_m": 64, "block_n": 64, "block_k": 64}'
    for text, expected in {'{"rows": 96}': HopperConfig(96, 2), "null": None}.items():
        monkeypatch.setenv(FORWARD.variable, f'{{"up": {tile}, "down": {tile}, "hopper": {text}}}')
        assert FORWARD.from_environment().config.hopper == expected
    for text, message in {'{"rows": 100}': "rows must be one of", "true": "hopper: Input should be an object"}.items():
        monkeypatch.setenv(FORWARD.variable, f'{{"up": {tile}, "down": {tile}, "hopper": {text}}}')
        with pytest.raises(ValueError, match=message):
            FORWARD.from_environment()
    with pytest.raises(TypeError, match=f"{ForwardConfig.__name__}.hopper must be a HopperConfig"):
        replace(FORWARD.configs["16x128"], hopper=True)
