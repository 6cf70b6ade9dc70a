"""Recognising activations by what they compute."""

import math
from types import MethodType, SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from transformers import MixtralConfig
from transformers.integrations.moe import use_experts_implementation
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Experts
from transformers.models.minimax_m3_vl.modeling_minimax_m3_vl import MiniMaxM3VLExperts
from transformers.models.mixtral.modeling_mixtral import MixtralExperts
from transformers.models.openai_privacy_filter.modeling_openai_privacy_filter import OpenAIPrivacyFilterExperts
from transformers.models.step3p7.modeling_step3p7 import Step3p7Experts

from sparsemesh.hf.experts import gates
from sparsemesh.hf.experts.forward import experts_forward
from sparsemesh.hf.experts.gates import find_gate
from sparsemesh.tools.check.accuracy import kept_bytes

pytestmark = pytest.mark.filterwarnings("ignore:sparsemesh")


def mixtral(gate=None, **settings):
    module = MixtralExperts(MixtralConfig(hidden_size=16, intermediate_size=8, num_local_experts=2))
    if gate is not None:
        module._apply_gate = MethodType(gate, module)
    for name, value in settings.items():
        setattr(module, name, value)
    return module


@pytest.mark.parametrize(
    ("owner", "settings", "expected"),
    [
        (MixtralExperts, {"limit": 3.0}, ("swiglu", None, None, None, False)),
        (DeepseekV4Experts, {"limit": 10}, ("swiglu", 10.0, None, None, False)),
        (MiniMaxM3VLExperts, {"swiglu_limit": 5.0, "swiglu_alpha": 1.5}, ("gpt_oss", 5.0, 1.5, None, False)),
        (Step3p7Experts, {"limit": math.inf}, ("swiglu", None, None, None, False)),
        (Step3p7Experts, {"limit": 7.0}, ("swiglu_clamp_after", None, None, None, False)),
        (Step3p7Experts, {"limit": 4}, ("swiglu_clamp_after", 4.0, None, None, False)),
        (Step3p7Experts, {"limit": 4, "act_fn": torch.nn.GELU()}, None),
    ],
)
def test_gates_of_real_models(owner, settings, expected):
    assert find_gate(mixtral(owner._apply_gate, **settings)) == expected


@pytest.mark.parametrize(
    "gate",
    [
        lambda self, pre: F.silu(pre.chunk(2, -1)[1]) * pre.chunk(2, -1)[0],
        lambda self, pre: F.silu(pre.chunk(2, -1)[0]) * pre.chunk(2, -1)[1].clamp(-5e4, 5e4),
        lambda self, pre: F.dropout(F.silu(pre.chunk(2, -1)[0]) * pre.chunk(2, -1)[1], 0.1),
        lambda self, pre: F.silu(pre.view(-1, 2, 8)[:, 0]) * pre.view(-1, 2, 8)[:, 1] * torch.arange(8),
        lambda self, pre: pre @ torch.ones(16, 8),
        lambda self, pre: F.silu(pre.chunk(2, -1)[0]) * pre.chunk(2, -1)[1] * getattr(self, "hidden_dim", 1),
    ],
    ids=["swapped", "far-clamp", "dropout", "per-unit", "fixed-width", "optional-setting"],
)
def test_lookalikes_are_not_taken_for_swiglu(gate):
    assert find_gate(mixtral(gate)) is None


def test_a_changed_module_is_probed_again():
    module = mixtral(DeepseekV4Experts._apply_gate, limit=4.0)
    assert find_gate(module)[1] == 4
    module.limit = 2.0
    assert find_gate(module)[1] == 2
    module.limit = torch.tensor(2.0, requires_grad=True)
    assert find_gate(module) is None
    module.limit = 2.0
    module.act_fn = torch.nn.GELU("tanh")
    assert find_gate(module)[0] == "geglu_tanh"
    module.act_fn.approximate = "none"
    assert find_gate(module)[0] == "geglu"
    module.act_fn.register_forward_hook(lambda module, inputs, output: 2 * output)
    assert find_gate(module) is None


def _against_eager(module, forward, device):
    torch.manual_seed(0)
    for parameter in module.to(device).parameters():
        torch.nn.init.normal_(parameter)
    x, weights = torch.randn(21, 16, device=device), torch.rand(21, 2, device=device)
    routed = (x, torch.tensor([[0, 1]] * 21, device=device), weights)
    results = [forward(module, *routed), type(module).forward.__wrapped__(module, *routed)]
    ours, theirs = ([out, *torch.autograd.grad(out.square().sum(), module.parameters())] for out in results)
    for mine, expected in zip(ours, theirs, strict=True):
        assert (mine - expected).norm() < 1e-5 * expected.norm()


def _config(hidden_act="silu", **settings):
    return SimpleNamespace(hidden_size=16, intermediate_size=8, num_local_experts=2, hidden_act=hidden_act, **settings)


def test_the_transposed_layout_in_halves(device):
    _against_eager(OpenAIPrivacyFilterExperts(_config(swiglu_alpha=1.702, swiglu_limit=7.0)), experts_forward, device)


@pytest.mark.newest_only
def test_a_clamp_after_the_curve(device):
    config = _config(moe_intermediate_size=8, swiglu_limits=[0, 2], limit_after_act=True)
    _against_eager(module := Step3p7Experts(config, 1), experts_forward, device)
    assert find_gate(module)[:2] == ("swiglu_clamp_after", 2)


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_soft_caps_are_read_again_when_they_change(device, is_compiled):
    inkling = pytest.importorskip("transformers.models.inkling2.modeling_inkling2", reason="needs a later transformers")
    config = _config(moe_intermediate_size=8, n_routed_experts=2, mlp_gate_softcap=4.0, mlp_up_softcap=25.0)
    module = inkling.Inkling2Experts(config)
    torch.compiler.reset()
    forward = torch.compile(experts_forward, fullgraph=True, backend="eager") if is_compiled else experts_forward
    for cap, expected in ((25.0, (None, None, None)), (3, (4, None, 3))):
        module.act_fn.up_softcap.softcap = cap
        assert find_gate(module) == ("swiglu_softcap", *expected, False)
        _against_eager(module, forward, device)
    module.act_fn.gate_softcap.register_forward_hook(lambda module, inputs, output: 2 * output)
    assert find_gate(module) is None


@pytest.mark.parametrize("inner", [8, 7], ids=["aligned", "odd"])
def test_a_norm_after_each_expert_is_not_dropped(inner):
    ergo = pytest.importorskip("transformers.models.ergo.modeling_ergo", reason="needs a later transformers")
    module = ergo.ErgoExperts(ergo.ErgoConfig(hidden_size=16, moe_intermediate_size=inner, num_experts=2))
    _against_eager(module, experts_forward, "cpu")


def test_an_option_that_a_later_release_adds_is_not_dropped(monkeypatch):
    @use_experts_implementation
    class Doubling(MixtralExperts):
        doubles = True

        def forward(self, *routed):
            return 2 * MixtralExperts.forward.__wrapped__(self, *routed)

    monkeypatch.setattr(gates, "_OTHER_OPTIONS", (("doubles", False),))
    with pytest.warns(RuntimeWarning, match="Doubling sets doubles"):
        _against_eager(Doubling(MixtralConfig(hidden_size=16, intermediate_size=7)), experts_forward, "cpu")


@pytest.mark.newest_only
def test_clamped_swiglu_compiled_once_for_layers_with_different_limits(device):
    torch.compiler.reset()
    compiled = torch.compile(experts_forward, fullgraph=True, backend="aot_eager")
    for limit in (1.0, 2.0, 3.0):
        _against_eager(DeepseekV4Experts(_config(swiglu_limit=limit)), compiled, device)


@pytest.mark.usefixtures("plain_cpu")
@pytest.mark.newest_only
def test_equal_layers_share_compiled_code_and_different_ones_do_not():
    torch.compiler.reset()
    compiled = torch.compile(experts_forward, fullgraph=True, backend="aot_eager")
    for name in ("silu", "gelu_pytorch_tanh", "gelu", "gelu_python"):
        for stance in ("default", "fail_on_recompile"):
            with torch.compiler.set_stance(stance):
                _against_eager(MixtralExperts(_config(hidden_act=name)), compiled, "cpu")


def test_autocast_keeps_no_copy_of_narrow_tokens(device):
    module, x = mixtral().to(device), torch.zeros(64, 16, device=device, dtype=torch.float16)
    routed = (x, torch.zeros(64, 1, dtype=torch.int64, device=device), torch.ones(64, 1, device=device))
    with torch.autocast(device, torch.float16):
        kept = kept_bytes(lambda *_: experts_forward(module, *routed), [*routed, *module.parameters()])
    assert kept == 64 * 16 * 2 + 2 * 64 * 4 + 3 * 4
