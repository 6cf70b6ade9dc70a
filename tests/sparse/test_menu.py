"""The menus of sparse attention: what the rules choose, and that every config compiles."""

from itertools import product
from pathlib import Path

import pytest
import torch
from menus import printed_by

from sparsemesh.core.devices import TYPICAL_GPUS
from sparsemesh.core.fp8 import E4M3
from sparsemesh.hopper.compiler import compile_source
from sparsemesh.hopper.launch import view
from sparsemesh.sparse.backends.hopper import attention, backward, scoring
from sparsemesh.sparse.configs import AttendShape, ScoreShape
from sparsemesh.sparse.menu import ATTEND, GRADIENT, OPS, SCORE
from sparsemesh.sparse.problem import KVCache, Scales, Scoring
from sparsemesh.tuning.table import SHIPPED

H100 = TYPICAL_GPUS["sm_90"]


def test_a_name_means_one_config_in_every_menu():
    for op in OPS:
        assert all(line.config == op.configs[name] for menu in op.menus.values() for name, line in menu.items())


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_the_shipped_rows_name_configs_that_suit_them(op):
    rows, menu = op.table_file(SHIPPED, H100).read().rows(), op.menu(H100)
    assert rows
    assert [row for row in rows if not menu[row["config"]].suits(op.shape_type(**row["shape"]))] == []


def test_the_models_get_the_hopper_kernels_and_any_shape_gets_some_config():
    scorers = [SCORE.heuristic(ScoreShape(1, t, 2**15, h, 128, 2), H100) for t, h in product((1, 2, 4096), (32, 64))]
    assert scorers == ["hopper-1", "hopper-1", "hopper-2", "hopper-2", "hopper-8", "hopper-4"]
    for op, dim in product((ATTEND, GRADIENT), (512, 576)):
        assert op.heuristic(AttendShape(1, 2048, 64, dim, 512, 2), H100) == "hopper"
    for gpu, op in product(TYPICAL_GPUS.values(), (ATTEND, GRADIENT)):
        shape = AttendShape(1, 1, 1, 3, 2, 4)
        assert op.menu(gpu)[op.heuristic(shape, gpu)].suits(shape)


@pytest.mark.parametrize(("menu", "triton"), [("sm_90", "3.6"), ("sm_100", "3.9"), ("portable", "")])
def test_every_config_compiles_fits_and_does_not_spill(menu, triton):
    kernels = printed_by(Path(__file__).with_name("compile_menu.py"), menu, triton=triton)
    assert [kernel for kernel in kernels if kernel["misfit"] or kernel["spilled"]] == []
    assert len({kernel["kernel"] for kernel in kernels}) == 9 + 4 * (menu == "sm_90")
    assert all(kernel["tensor_cores"] for kernel in kernels if kernel["kernel"] == "score")


@pytest.mark.parametrize(
    ("dim", "result", "index"), [(576, torch.bfloat16, torch.int32), (512, torch.float32, torch.int64)]
)
def test_ptxas_neither_spills_nor_serialises_hopper_attention(dim, result, index):
    layouts = [((1, 1, 128, dim), torch.bfloat16), ((9, 48, dim), torch.bfloat16), ((1, 1, 99), index), ((1, 9), index)]
    layouts += [((1, 1, 128, 512), result), ((1, 1, 128), torch.float32), ((1, 2, 2), torch.bfloat16)]
    *lists, out, lse, scratch = (view(torch.empty(shape, dtype=dtype, device="meta")) for shape, dtype in layouts)
    lists = attention.Lists(*lists)
    launches = attention._plan_forward(lists, out, lse, 0.1, 1, 132)
    launches += backward._plan_chunks(lists, (0,) * 7, scratch, 0, 0, 0.1, 132)
    launches += backward._plan_fused(lists, (0,) * 7, 0, 0, 0, 0.1, 132)
    compiled = [compile_source(launch.source) for launch in launches]
    assert [(each.spilled, each.serialized) for each in compiled] == [(0, False)] * 5


def test_hopper_scoring_takes_no_more_keys_than_it_can_count():
    q, weights, keys = (
        torch.empty(shape, dtype=torch.bfloat16, device="meta")
        for shape in ((1, 32, 8, 64), (1, 32, 8), (1, 2**28, 64))
    )
    calls = [Scoring(q, KVCache(keys[:, :length]), weights, None, 0, 1, 0.1) for length in (2**27, 2**27 + 1)]
    assert list(map(scoring.can_score, calls)) == [True, False]


def test_hopper_scoring_takes_fp8_rows_at_multiples_of_16_bytes_whose_scales_it_can_reach():
    def takes(row_bytes, scale_stride):
        q, rows = (torch.empty(shape, dtype=E4M3, device="meta") for shape in ((1, 1, 8, 128), (1, 3, row_bytes)))
        weights, scales = (torch.empty(shape, device="meta") for shape in ((1, 1, 8), (1, 3, scale_stride)))
        call = Scoring(q, KVCache(rows[..., :128]), weights, None, 0, 1, 0.1)
        return scoring.can_score(call, Scales(weights, scales[..., 0]))

    assert [takes(144, 36), takes(136, 34), takes(128, 2**31 - 1), takes(128, 2**31)] == [True, False, True, False]


@pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3], ids=str)
def test_the_models_widest_tile_of_scores_stays_in_registers(dtype):
    layouts = [((1, 9, 64, 128), dtype), ((1, 99, 128), dtype), ((1, 9, 64), torch.float32), ((1, 99), torch.float32)]
    q, keys, weights, key_scales = (view(torch.empty(shape, dtype=each, device="meta")) for shape, each in layouts)
    scales = (weights, key_scales) if dtype == E4M3 else (None, None)
    (launch,) = scoring._plan(q, keys, None, weights, None, weights, *scales, 0, 1, 0.1, 4, 132)
    compiled = compile_source(launch.source)
    assert (compiled.spilled, compiled.serialized) == (0, False)
