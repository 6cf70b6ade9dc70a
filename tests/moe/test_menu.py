"""The menus against the shipped tables and the heuristic, and every config against the reference."""

from dataclasses import replace
from itertools import product, zip_longest

import pytest
import torch
from moe_cases import KERNEL_DEVICE, check, make_case
from tables import H100

from sparsemesh import MoEConfig
from sparsemesh.core.devices import INTERPRETER, TYPICAL_GPUS, gpu_of
from sparsemesh.moe.configs import MoEShape
from sparsemesh.moe.menu import BACKWARD, FORWARD, FP8_CONFIGS
from sparsemesh.moe.quantized.formats import FORMATS
from sparsemesh.tools.moe.layers import NAMED
from sparsemesh.tuning.table import SHIPPED

each_op = pytest.mark.parametrize("op", [FORWARD, BACKWARD], ids=lambda op: op.name)
SHAPES = [
    MoEShape(*sizes, format=format, fp8=fp8)
    for format, fp8 in (("", False), ("nf4", False), ("fp8", True), ("mxfp4", True))
    for sizes in product([1, *(3**n for n in range(2, 19))], (1, 8, 512), (2047, 2048), (768, 14336), (2, 4))
]


def _triton_configs(op):
    """Each once, whether it has a name of its own or only stands in for the Hopper kernels."""
    names = {replace(config, hopper=None): name for name, config in reversed(op.configs.items())}
    return {name: config for config, name in reversed(names.items()) if name not in FP8_CONFIGS}


def _shipped(op, gpu):
    table = op.table_file(SHIPPED, gpu).read()
    return table.rows() + table.rows(multi_rank=True)


@each_op
@pytest.mark.parametrize("gpu", [*TYPICAL_GPUS.values(), H100._replace(arch=120)], ids=lambda gpu: gpu.target)
def test_rows_and_the_heuristic_use_the_whole_menu_and_nothing_else(op, gpu):
    uses = [(MoEShape(**row["shape"]), row["config"]) for row in _shipped(op, gpu)]
    uses += [(shape, op.heuristic(shape, gpu)) for shape in SHAPES]
    menu = op.menu(gpu)
    assert {name for _, name in uses} == menu.keys()
    assert [(shape, name) for shape, name in uses if not menu[name].suits(shape)] == []


def test_every_shipped_table_is_one_that_was_just_tested():
    known = {op.table_file(SHIPPED, gpu).path for op in (FORWARD, BACKWARD) for gpu in TYPICAL_GPUS.values()}
    assert set(SHIPPED.glob("moe_*.json")) <= known


@each_op
def test_the_h100s_table_has_every_named_layer_from_1_to_32768_tokens(op):
    for layer, power in product(NAMED.values(), range(16)):
        shape = layer.shape(2**power)
        row = op.choose(shape, H100).row
        assert (row["shape"], row["ms"].keys()) == (shape._asdict(), {"even", "skewed"})
        assert row["machine"].keys() >= {"card", "sparsemesh", "torch", "triton"}


@each_op
@pytest.mark.parametrize("format", FORMATS)
def test_each_format_has_rows_of_its_own(op, format):
    for name, power in product(("qwen3-30b", "gpt-oss-20b"), range(16)):
        shape = NAMED[name].quantize(format).shape(2**power)
        assert MoEShape(**op.choose(shape, H100).row["shape"]) == shape


@each_op
def test_a_name_means_one_config_in_every_menu(op):
    assert all(option.config == op.configs[name] for menu in op.menus.values() for name, option in menu.items())
    assert len(set(op.configs.values())) == len(op.configs)


@pytest.mark.usefixtures("dirty_memory")
@pytest.mark.parametrize(("forward", "backward"), list(zip_longest(*map(_triton_configs, (FORWARD, BACKWARD)))))
def test_every_triton_config_of_every_architecture_is_right(forward, backward):
    gpu = gpu_of(torch.device(KERNEL_DEVICE))
    if gpu != INTERPRETER and gpu.shared_memory < H100.shared_memory:
        pytest.skip("the large tiles do not fit this GPU; `sparsemesh check moe` runs its own menu")
    config = MoEConfig(_triton_configs(FORWARD)[forward], _triton_configs(BACKWARD).get(backward))
    check(make_case(85, 136, 72, 2, 2, bias=True), config=config)
