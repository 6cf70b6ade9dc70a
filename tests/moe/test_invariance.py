"""A token has the same bits in any batch, under the automatic configs. Only a GPU's sums can show that."""

import pytest
import torch
from hopper_cases import LAYOUTS
from moe_cases import make_case

from sparsemesh import fused_moe

pytestmark = pytest.mark.gpu

TOKENS = (1, 2, 5, 16, 64, 200, 512, 1500)
LAYERS = {
    **{name: (layout, None) for name, layout in LAYOUTS.items()},
    "one step of K": ({"width": 128, "inner": 128, "bias": True}, None),
    "float16": ({"dtype": torch.float16}, None),
    "float32": ({"dtype": torch.float32}, None),
    "lora": ({"ranks": (16, 80)}, None),
    **{format: ({}, format) for format in ("fp8", "mxfp4", "int4", "nf4")},
    "mxfp4-lora": ({"ranks": (8, 8)}, "mxfp4"),
    **{f"{format}-rounded": ({"fp8": True}, format) for format in ("fp8", "mxfp4")},
    "float16-int4": ({"dtype": torch.float16}, "int4"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_token_has_the_same_bits_at_any_count_with_or_without_gradients(name):
    layout, format = LAYERS[name]
    case = make_case(8192, experts=64, top_k=8, **{"width": 2048, "inner": 768} | layout)
    case = case.quantize(format) if format else case
    whole = case.call(fused_moe, case.leaves()).detach()
    differ = []
    for count in TOKENS:
        tokens = torch.randperm(8192, generator=torch.Generator().manual_seed(count))[:count]
        part = case.of_tokens(tokens)
        outs = (part.call(fused_moe, given) for given in (part.tensors, part.leaves()))
        differ += [count for out in outs if not torch.equal(out, whole[tokens])]
    assert differ == []
