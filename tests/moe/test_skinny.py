"""The skinny kernels on a GPU."""

import pytest
import torch
from hopper_cases import MENU, forced, launched, needs_hopper  # noqa: F401
from moe_cases import assert_same_bits, make_case
from skinny_cases import LAYERS, PIPELINE, SKINNY, case_for, forward

from sparsemesh import fused_moe

pytestmark = needs_hopper


@pytest.mark.usefixtures("dirty_memory")
@pytest.mark.parametrize("name", LAYERS)
def test_they_have_the_bits_of_the_pipeline_in_two_launches(name, launched):  # noqa: F811
    case = case_for(name, [17, 0, 1, 8, *[0] * 126, 125])
    results = forward(case, SKINNY)
    assert launched == ["skinny_up", "skinny_down"]
    assert_same_bits(results, forward(case, PIPELINE))


@pytest.mark.parametrize("tokens", [1, 16])
def test_layers_in_a_row_replay_on_new_tokens_beside_a_busy_stream(tokens):
    """Each kernel starts before the one ahead has ended, and the next layer takes the same scratch memory."""
    case, graph = make_case(tokens, 2048, 768, 32, 8), torch.cuda.CUDAGraph()
    noise, side = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16), torch.cuda.Stream()

    def layers(name):
        x = case.tensors["x"]
        for _ in range(4):
            x = case.call(fused_moe, case.tensors | {"x": x}, config=forced(MENU[name]))
        return x

    with torch.cuda.graph(graph):
        out = layers("hopper-8")
    for _ in range(200):
        case.tensors["x"].normal_(0, 4), case.indices.random_(-1, 32)
        with torch.cuda.stream(side):
            noise @ noise
        graph.replay()
        assert torch.equal(out, layers("hopper-16"))
