"""`MoE` and the reference, against transformers' own blocks."""

import pytest
import torch
from transformers import DeepseekV2Config, DeepseekV3Config, GptOssConfig, Qwen3MoeConfig
from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2Moe
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock, load_balancing_loss_func

from sparsemesh import MoE
from sparsemesh.moe import reference

SIZES = {"hidden_size": 32, "moe_intermediate_size": 16, "num_experts_per_tok": 3, "experts_implementation": "eager"}
GROUPS = {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "n_shared_experts": 2}
OUR_GROUPS = {"num_groups": 4, "top_groups": 2, "scale": 2.5, "shared_intermediate_size": 32}


def randomize(module):
    torch.manual_seed(0)
    for tensor in module.state_dict().values():
        tensor.normal_(std=0.3)
    return module


def twin_of(block, **options):
    theirs = randomize(block).state_dict()
    state = {"router.weight": theirs["gate.weight"], "gate_up": theirs["experts.gate_up_proj"]}
    state["down"] = theirs["experts.down_proj"]
    if options.get("selection_bias"):
        state["router.selection_bias"] = theirs["gate.e_score_correction_bias"]
    if options.get("shared_intermediate_size"):
        state["shared.gate_up.weight"] = torch.cat([theirs[f"shared_experts.{n}_proj.weight"] for n in ("gate", "up")])
        state["shared.down.weight"] = theirs["shared_experts.down_proj.weight"]
    layer = MoE(32, 16, 12, 3, **options)
    layer.load_state_dict(state)
    return layer


BLOCKS = {
    "softmax": (lambda: Qwen3MoeSparseMoeBlock(Qwen3MoeConfig(num_experts=12, **SIZES)), {"renormalize": False}),
    "renormalized": (lambda: Qwen3MoeSparseMoeBlock(Qwen3MoeConfig(num_experts=12, norm_topk_prob=True, **SIZES)), {}),
    "deepseek-v2": (
        lambda: DeepseekV2Moe(DeepseekV2Config(topk_method="group_limited_greedy", **GROUPS, **SIZES)),
        {"renormalize": False, **OUR_GROUPS},
    ),
    "deepseek-v3": (
        lambda: DeepseekV3MoE(DeepseekV3Config(**GROUPS, **SIZES)),
        {"score": "sigmoid", "selection_bias": True, **OUR_GROUPS},
    ),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_the_layer_matches_transformers(device, name):
    make, options = BLOCKS[name]
    block = make()
    layer = twin_of(block, **options).to(device)
    x = torch.randn(2, 20, 32, device=device, requires_grad=True)
    ours, theirs = layer(x), block.to(device)(x)
    upstream = torch.randn_like(ours)
    torch.testing.assert_close(
        (ours, *torch.autograd.grad(ours, (x, layer.router.weight, layer.gate_up), upstream)),
        (theirs, *torch.autograd.grad(theirs, (x, block.gate.weight, block.experts.gate_up_proj), upstream)),
        atol=1e-3,
        rtol=1e-4,
    )


def test_the_reference_matches_gpt_oss():
    config = GptOssConfig(hidden_size=32, intermediate_size=16, num_local_experts=4, experts_implementation="eager")
    theirs = randomize(GptOssExperts(config)).double()
    routed = (4 * torch.randn(30, 32).double(), torch.randn(30, 4).topk(2).indices, torch.rand(30, 2).double())
    ours = reference.fused_moe(
        *routed, theirs.gate_up_proj.mT, theirs.down_proj.mT, activation="gpt_oss", interleaved=True,
        gate_up_bias=theirs.gate_up_proj_bias, down_bias=theirs.down_proj_bias,
    )  # fmt: skip
    torch.testing.assert_close(ours, theirs(*routed))


@pytest.mark.usefixtures("plain_cpu")
@pytest.mark.parametrize("mask", [None, torch.arange(20) < torch.tensor([[20], [7]])], ids=["all", "padded"])
def test_the_balance_loss_matches_transformers_up_to_top_k(mask):
    layer, x = randomize(MoE(32, 16, 12, 3)), torch.randn(2, 20, 32)
    _, ours = layer(x, return_loss=True, mask=mask)
    theirs = load_balancing_loss_func((x.view(40, 32) @ layer.router.weight.T,), 12, 3, mask) / 3
    torch.testing.assert_close(*[(loss, *torch.autograd.grad(loss, layer.router.weight)) for loss in (ours, theirs)])


@pytest.mark.usefixtures("plain_cpu")
def test_padding_takes_no_expert_and_no_tokens_give_no_loss():
    layer, x, mask = MoE(32, 16, 12, 3, bias=True), torch.randn(6, 32), torch.arange(6) < 4
    x[5] = torch.nan
    out, loss = layer(x, mask=mask, return_loss=True)
    assert torch.autograd.grad(out.sum() + loss, layer.router.weight)[0].isfinite().all()
    torch.testing.assert_close(out[:4], layer(x[:4]))
    assert not out[4:].any()
    assert layer(x[:0], return_loss=True)[1] == 0


def test_the_layer_compiles_under_autocast(device):
    torch.compiler.reset()
    layer = MoE(32, 16, 12, 3, score="sigmoid", selection_bias=True, device=device, **OUR_GROUPS)
    x = torch.randn(2, 20, 32, device=device)
    with torch.autocast(device, torch.float16):
        compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")(x, return_loss=True)
        torch.testing.assert_close(compiled, layer(x, return_loss=True))


@pytest.mark.usefixtures("plain_cpu")
def test_the_selection_bias_stays_float32_when_the_layer_is_narrowed():
    layer = MoE(32, 16, 12, 3, selection_bias=True)
    layer.router.selection_bias.fill_(1.001)
    layer.bfloat16()
    assert layer.router.selection_bias[0] == torch.tensor(1.001)
    assert layer(torch.randn(4, 32).bfloat16()).dtype == torch.bfloat16


def test_the_layer_runs_on_the_meta_device():
    assert MoE(32, 16, 12, 3, device="meta")(torch.empty(2, 5, 32, device="meta")).shape == (2, 5, 32)


def test_the_checkpoint_layout():
    layer = MoE(8, 4, 3, 2, selection_bias=True, shared_intermediate_size=5, bias=True)
    assert {name: tuple(tensor.shape) for name, tensor in layer.state_dict().items()} == {
        "router.weight": (3, 8), "router.selection_bias": (3,),
        "gate_up": (3, 8, 8), "gate_up_bias": (3, 8), "down": (3, 8, 4), "down_bias": (3, 8),
        "shared.gate_up.weight": (10, 8), "shared.gate_up.bias": (10,),
        "shared.down.weight": (8, 5), "shared.down.bias": (8,),
    }  # fmt: skip


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"top_k": 13}, ValueError),
        ({"top_k": 4, "num_groups": 4, "top_groups": 1}, ValueError),
        ({"num_groups": 5}, ValueError),
        ({"top_groups": 2}, ValueError),
        ({"score": "tanh"}, ValueError),
        ({"scale": float("nan")}, ValueError),
        ({"hidden_size": 32.0}, TypeError),
        ({"renormalize": "no"}, TypeError),
        ({"shared_intermediate_size": -1}, ValueError),
    ],
)
def test_a_bad_setting_is_named(changes, error):
    with pytest.raises(error, match=f"^{next(iter(changes))} must"):
        MoE(**{"hidden_size": 32, "intermediate_size": 16, "num_experts": 12, "top_k": 3} | changes)


def test_a_bad_input_is_named():
    layer = MoE(32, 16, 12, 3)
    with pytest.raises(ValueError, match="hidden_size = 32"):
        layer(torch.zeros(4, 31))
    with pytest.raises(ValueError, match="mask must have"):
        layer(torch.zeros(4, 32), mask=torch.ones(3))
