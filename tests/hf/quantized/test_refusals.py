"""What cannot stay packed, or does not fit, is refused by name."""

from types import MethodType

import pytest
import torch
from adapted import TOKENS
from shipped import checkpoint, load, plain, settings_of, stored, write
from transformers import AutoConfig

from sparsemesh.hf import ExpertsQuantConfig

pytestmark = pytest.mark.usefixtures("plain_cpu")
EXPERT = "model.layers.1.mlp.experts.2.up_proj"
QUERY = "model.layers.0.self_attn.q_proj"
STACK = "model.layers.0.mlp.experts.down_proj"


def group(**changes):
    return lambda scheme: scheme["config_groups"]["group_0"]["weights"].update(changes)


def setting(**changes):
    return lambda scheme: scheme.update(changes)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("fp8-in-32", setting(quant_method="gptq"), "quant_method='gptq'.*leave experts_implementation out"),
        ("fp8-in-32", setting(quant_method="modelopt"), "quant_method='modelopt'"),
        ("fp8-in-32", setting(weight_block_size=None), r"weight_block_size=None.*FP8Config\(dequantize=True\)"),
        ("fp8-in-32", setting(weight_block_size=[1, 32]), r"weight_block_size=\[1, 32\]"),
        ("fp8-in-32", setting(weight_block_size=[128, 128]), r"scale_inv is \[1, 2\], .* 128 x 128 needs \[1, 1\]"),
        ("fp8-in-32", setting(activation_scheme="static"), "activation_scheme='static'"),
        ("kimi-k2", setting(format="nvfp4-pack-quantized"), "format='nvfp4-pack-quantized'"),
        ("kimi-k2", setting(transform_config={"config_groups": {}}), "transform_config="),
        ("kimi-k2", group(symmetric=False), "symmetric=False.*load the 16-bit checkpoint"),
        ("kimi-k2", group(num_bits=8), "num_bits=8"),
        ("kimi-k2", group(group_size=64), "group_size=64"),
        ("kimi-k2", group(actorder="group"), "actorder='group'"),
    ],
)
def test_an_unknown_scheme(name, change, message, tmp_path):
    change((config := settings_of(checkpoint(name)))["quantization_config"])
    with pytest.raises(ValueError, match=message):
        load(write(tmp_path, stored(checkpoint(name)), config))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("fp8-in-32", {f"{EXPERT}.weight_scale_inv": None}, f"no {EXPERT}.weight_scale_inv"),
        ("fp8-in-32", {f"{QUERY}.weight_scale_inv": None}, f"no {QUERY}.weight_scale_inv"),
        ("fp8-in-32", {f"{QUERY}.weight": None}, f"no {QUERY}.weight;"),
        ("fp8-in-32", {f"{EXPERT}.weight": None, f"{EXPERT}.weight_scale_inv": None}, "needs 4, .* expert 2"),
        ("fp8-in-32", {f"{EXPERT}.weight": lambda each: each[1:]}, rf"{EXPERT}.weight is \[31, 64\]"),
        ("fp8-in-32", {f"{EXPERT}.weight_scale_inv": lambda each: each.T}, rf"{EXPERT}.weight_scale_inv is \[2, 1\]"),
        ("fp8-in-32", {f"{QUERY}.weight_scale_inv": lambda each: each[:, :1]}, f"{QUERY}.weight_scale_inv is"),
        ("fp8-in-32", {f"{EXPERT}.weight": torch.Tensor.bfloat16}, f"{EXPERT}.weight is torch.bfloat16"),
        ("fp8-in-32", {f"{EXPERT}.weight_scale_inv": torch.Tensor.bfloat16}, "needs one format"),
        (
            "fp8-in-32",
            {f"{EXPERT}.weight": torch.Tensor.bfloat16, f"{EXPERT}.weight_scale_inv": None},
            f"its {EXPERT}.weight is not",
        ),
        ("gpt-oss", {f"{STACK}_scales": None}, f"no {STACK}_scales"),
        ("gpt-oss", {f"{STACK}_scales": None, f"{STACK}_blocks": None}, f"nothing for {STACK}"),
        ("gpt-oss", {f"{STACK}_blocks": lambda each: each[1:]}, rf"{STACK}_blocks is \[3, 96, 3, 16\]"),
        ("deepseek-v4", {"layers.1.ffn.experts.0.w2.scale": None}, "layers.1.ffn.experts.0.w2.weight, but no"),
        ("deepseek-v4", {"layers.1.attn.wkv.scale": torch.Tensor.squeeze}, r"layers.1.attn.wkv.scale is \[\]"),
        ("gpt-oss", {f"{QUERY}.weight": lambda each: each.to(torch.int8)}, f"{QUERY}.weight is torch.int8"),
        ("kimi-k2", {f"{EXPERT}.weight_scale": None}, f"no {EXPERT}.weight_scale"),
        ("kimi-k2", {f"{EXPERT}.weight_shape": lambda each: each - 1}, rf"{EXPERT}.weight_shape says \[31, 63\]"),
        ("kimi-k2", {f"{EXPERT}.weight_zero_point": lambda _: torch.ones(1)}, f"{EXPERT}.weight_zero_point"),
    ],
)
def test_a_missing_or_wrong_tensor(name, changes, message, tmp_path):
    tensors = stored(checkpoint(name))
    for key, change in changes.items():
        old = tensors.pop(key, None)
        tensors |= {key: change(old)} if change else {}
    with pytest.raises(ValueError, match=message):
        load(write(tmp_path, tensors, settings_of(checkpoint(name))))


@pytest.mark.filterwarnings("ignore:sparsemesh")
def test_what_from_pretrained_is_given():
    folder, nf4 = checkpoint("fp8-in-32"), ExpertsQuantConfig("nf4")
    with pytest.raises(ValueError, match=r"Qwen3MoeExperts has an activation .* that the fused experts lack"):
        load(folder, hidden_act="mish")
    with pytest.raises(ValueError, match="quantized already, with fp8"):
        load(folder, quantization_config=nf4)
    with pytest.raises(ValueError, match="experts_implementation='eager' cannot run"):
        load(plain("fp8-in-32"), quantization_config=nf4, experts_implementation="eager")
    with pytest.raises(ValueError, match="not from state_dict"):
        type(load(folder)).from_pretrained(
            None,
            config=AutoConfig.from_pretrained(folder),
            state_dict=stored(folder),
            experts_implementation="sparsemesh",
        )
    with pytest.raises(TypeError, match="quantization_config must be a config"):
        load(plain("fp8-in-32"), quantization_config="nf4")
    with pytest.raises(ValueError, match="format must be one of"):
        ExpertsQuantConfig("int8")
    with pytest.raises(ValueError, match="block must be 32 or 128"):
        ExpertsQuantConfig("int4", block=64)


def test_nothing_else_gets_to_read_the_codes(tmp_path, monkeypatch):
    model = load(checkpoint("gpt-oss"))
    with pytest.raises(ValueError, match="quantized, which 'eager' cannot run"):
        model.set_experts_implementation("eager")
    with pytest.raises(ValueError, match="leave save_original_format out"):
        model.save_pretrained(tmp_path, save_original_format=False)
    with pytest.raises(ValueError, match="a part of a model"):
        model.model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    model.config._experts_implementation = "grouped_mm"
    with pytest.raises(ValueError, match="quantized, which 'grouped_mm' cannot run"):
        model(TOKENS)
    monkeypatch.setattr(type(block := model.model.layers[0].mlp), "kernel_layer_name", "Theirs", raising=False)
    model.set_experts_implementation("sparsemesh")
    block.forward = MethodType(lambda _, hidden: (hidden, None), block)
    with pytest.raises(ValueError, match="use_kernels=False"):
        model(TOKENS)
