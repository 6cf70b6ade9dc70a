"""Small transformers models on our experts, against transformers' `eager`."""

import copy
import warnings

import pytest
import torch
from moe_cases import KERNEL_DEVICE
from transformers import AutoConfig, AutoModelForCausalLM

import sparsemesh.hf  # noqa: F401
from sparsemesh.core.notices import warn_once
from sparsemesh.hf.experts import forward

COMMON = {
    "vocab_size": 96, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2,
    "num_key_value_heads": 2, "num_experts_per_tok": 2, "initializer_range": 0.3,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None,
}  # fmt: skip
MODELS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 24, "head_dim": 16},
    "granitemoe": {"num_local_experts": 4},
    "deepseek_v3": {
        "n_routed_experts": 8, "n_group": 2, "topk_group": 1, "moe_intermediate_size": 24, "first_k_dense_replace": 0,
        "kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8,
    },
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16, "initializer_range": 0.7},  # Large enough to reach the clamps.
    "nemotron_h": {
        "layers_block_type": ["attention", "moe"], "num_hidden_layers": 2, "n_routed_experts": 4, "head_dim": 16,
        "moe_intermediate_size": 24, "moe_shared_expert_intermediate_size": 24,
    },
}  # fmt: skip


def build(model_type, device, **overrides):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **COMMON | MODELS[model_type] | overrides)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager", attn_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            torch.nn.init.normal_(parameter)
    return model.to(device)


def with_sparsemesh(model):
    twin = copy.deepcopy(model)
    twin.set_experts_implementation("sparsemesh")
    return twin


def tokens(device):
    return torch.randint(2, 96, (2, 19), generator=torch.Generator().manual_seed(1)).to(device)


def logits_and_gradients(model):
    ids = tokens(model.device)
    model.zero_grad()
    out = model(ids, labels=ids, use_cache=False)
    out.loss.backward()
    return {"logits": out.logits.detach()} | {n: p.grad for n, p in model.named_parameters() if p.grad is not None}


def assert_match(ours, theirs, tolerance=1e-4):
    assert ours.keys() == theirs.keys()
    for name in theirs:
        assert (ours[name] - theirs[name]).norm() <= tolerance * theirs[name].norm() + 1e-8, name


@pytest.fixture
def fused_calls(monkeypatch):
    """The arguments of each call that reaches `fused_moe`."""
    calls, fused_moe = [], forward.fused_moe
    monkeypatch.setattr(forward, "fused_moe", lambda *a, **k: calls.append((a, k)) or fused_moe(*a, **k))
    return calls


@pytest.mark.parametrize("model_type", MODELS)
def test_logits_and_all_gradients(device, model_type, fused_calls):
    stock = build(model_type, device)
    ours = with_sparsemesh(stock)
    assert_match(logits_and_gradients(ours), logits_and_gradients(stock))
    ((arguments, _),) = fused_calls
    assert {arguments[3].data_ptr(), arguments[4].data_ptr()} <= {p.data_ptr() for p in ours.parameters()}, "copied"


@pytest.mark.parametrize(
    ("name", "kind"), [("gelu_pytorch_tanh", "geglu_tanh"), ("gelu", "geglu"), ("relu2", "reglu2")]
)
def test_other_activations(device, name, kind, fused_calls):
    stock = build("mixtral", device, hidden_act=name)
    assert_match(logits_and_gradients(with_sparsemesh(stock)), logits_and_gradients(stock))
    assert fused_calls[0][1]["activation"].kind == kind


@pytest.mark.parametrize("inner", [24, 21], ids=["aligned", "odd"])
@pytest.mark.parametrize("name", ["mish", "prelu"])
def test_an_unknown_activation_is_right_and_warns_once(inner, name, fused_calls):
    stock = build("mixtral", KERNEL_DEVICE, hidden_act=name, intermediate_size=inner, num_hidden_layers=2)
    warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours = logits_and_gradients(with_sparsemesh(stock))
    assert_match(ours, logits_and_gradients(stock))
    assert ["MixtralExperts" in str(w.message) for w in caught if "sparsemesh:" in str(w.message)] == [True]
    assert not fused_calls


def test_from_pretrained_and_generate(device, tmp_path, fused_calls):
    stock = build("qwen3_moe", device).eval()
    stock.save_pretrained(tmp_path)
    ours = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="sparsemesh").to(device)
    options = {"max_new_tokens": 5, "do_sample": False}
    assert torch.equal(ours.generate(tokens(device), **options), stock.generate(tokens(device), **options))
    assert len(fused_calls) == (3 if device == "cuda" else 5)  # There the last two steps are replayed.


def test_gradient_checkpointing_and_autocast(device):
    stock = build("granitemoe", device, initializer_range=0.05)
    ours = with_sparsemesh(stock)
    ours.gradient_checkpointing_enable()
    with torch.autocast(device, torch.float16):
        assert_match(logits_and_gradients(ours), logits_and_gradients(stock), tolerance=1e-2)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_a_whole_model_compiles_without_a_graph_break(device, model_type):
    stock = build(model_type, device)
    ours = with_sparsemesh(stock)
    torch.compiler.reset()
    ours.model.compile(fullgraph=True, backend="aot_eager")
    assert_match(logits_and_gradients(ours), logits_and_gradients(stock))
