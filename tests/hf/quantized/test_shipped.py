"""Checkpoints in the layouts that large models ship in, against their makers' own dequantization."""

import pickle
import re

import pytest
import torch
from adapted import TOKENS, assert_match, results
from families import tiny
from quantized_models import rewrite
from shipped import (
    FP8,
    NAMES,
    block_fp8,
    checkpoint,
    dequantized,
    differences,
    load,
    packed_weights,
    plain,
    settings_of,
    stored,
    unpacked,
    write,
)
from sparse_models import GROUPED_MODELS, build, needs
from transformers import AutoConfig, AutoModel, FineGrainedFP8Config, Mxfp4Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from sparsemesh.hf import ExpertsQuantConfig
from sparsemesh.hf.experts.forward import experts_of
from sparsemesh.hf.experts.packed import has_packed, packings

pytestmark = pytest.mark.usefixtures("plain_cpu")


def makers_weights(name):
    if name != "qwen3-vl-fp8":
        return dequantized(checkpoint(name)).state_dict()
    # transformers' loader leaves out the scales of stacked experts, so its function gets them from us.
    tensors = stored(checkpoint(name))
    for key in [key for key in tensors if f"{key}_scale_inv" in tensors]:
        tensors[key] = Fp8Dequantize(None)._dequantize_one(tensors[key], tensors[f"{key}_scale_inv"], torch.bfloat16).mT
    return tensors


@pytest.mark.parametrize("name", NAMES)
def test_the_weights_are_the_makers_and_are_saved_as_they_came(name, tmp_path):
    model, report = load(checkpoint(name), output_loading_info=True)
    assert not any(report.values())
    assert all(len(packings(each)) == 2 for each in experts_of(model))
    expected, found = makers_weights(name), model.state_dict() | packed_weights(model, torch.bfloat16)
    matrices = [key for key in found if found[key].dim() > 1 and not key.endswith("_scales")]
    assert [key for key in matrices if not found[key].bfloat16().equal(expected[key].bfloat16())] == []
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert differences(stored(tmp_path), stored(checkpoint(name))) == []
    assert (
        settings_of(tmp_path)["quantization_config"].items()
        >= settings_of(checkpoint(name))["quantization_config"].items()
    )
    assert load(tmp_path)(TOKENS).logits.equal(model(TOKENS).logits)


@pytest.mark.parametrize("family", ["qwen3_moe", pytest.param("granitemoe", marks=pytest.mark.newest_only)])
def test_what_transformers_quantized_to_fp8_and_saved(family, tmp_path, monkeypatch):
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)  # It asks for a GPU.
    source = plain("w4a16")
    if family == "granitemoe":
        tiny(family, hidden_size=128, intermediate_size=64).bfloat16().save_pretrained(source := tmp_path / "plain")
    settings = FineGrainedFP8Config(weight_block_size=(32, 32))
    theirs = load(source, quantization_config=settings, experts_implementation=None, device_map="cpu")
    theirs.save_pretrained(tmp_path / "theirs")
    model, state = load(tmp_path / "theirs"), theirs.state_dict()
    found, decode = packed_weights(model, torch.float32), Fp8Dequantize(None)._dequantize_one
    assert len(found) == 4
    assert (
        differences(found, {key: decode(state[key], state[f"{key}_scale_inv"], torch.float32) for key in found}) == []
    )
    model.save_pretrained(tmp_path / "ours")
    assert differences(stored(tmp_path / "ours"), stored(tmp_path / "theirs")) == []
    if any(key.endswith("_proj_scale_inv") for key in stored(tmp_path / "theirs")):  # Older releases split them too.
        with pytest.raises(ValueError, match=r"would not apply the checkpoint's .*down_proj_scale_inv"):
            load(tmp_path / "theirs", quantization_config=FineGrainedFP8Config(dequantize=True))


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_dequantizing_applies_the_scales_of_stacked_experts(place, tmp_path):
    name, settings = "qwen3-vl-fp8", FineGrainedFP8Config(dequantize=True)
    places = {"device_map": {"model": place, "lm_head": "cpu"}, "offload_folder": tmp_path}
    model = load(checkpoint(name), quantization_config=settings, **places)
    with torch.no_grad():
        assert model(TOKENS).logits.equal(load(checkpoint(name))(TOKENS).logits)


@pytest.mark.parametrize("width", [48, 80])  # Two blocks that could be 24 wide, and three that could not be alike.
def test_dequantizing_applies_the_scales_of_a_matrix_whose_last_block_is_short(width, tmp_path):
    tiny("qwen3_moe", hidden_size=width, moe_intermediate_size=40).save_pretrained(tmp_path)
    convert = block_fp8(torch.float32, 32)
    tensors = {key: each for pair in stored(tmp_path).items() for key, each in convert(*pair).items()}
    write(tmp_path, tensors, settings_of(tmp_path) | {"quantization_config": FP8 | {"weight_block_size": [32, 32]}})
    model = load(tmp_path, quantization_config=FineGrainedFP8Config(dequantize=True))
    assert differences(model.state_dict(), unpacked(load(tmp_path)).state_dict()) == []


@pytest.mark.parametrize(("name", "dtype"), [
    ("deepseek-v4", torch.float16), ("gpt-oss", torch.float32), ("kimi-k2", torch.float32)
])  # fmt: skip
def test_dequantizing_gives_the_dtypes_that_our_loader_does(name, dtype):
    config = AutoConfig.from_pretrained(checkpoint(name))
    config.quantization_config["dequantize"] = True
    found, expected = (load(checkpoint(name), dtype=dtype, **each).state_dict() for each in ({"config": config}, {}))
    for key, each in expected.items():
        if not key.endswith("_scales"):
            assert found[key].dtype == (dtype if f"{key}_scales" in expected else each.dtype), key


@pytest.mark.parametrize(("kind", "dtype"), [
    ("deepseek_v32", torch.float16), *[("qwen4_exp", torch.float32)] * ("qwen4_exp" in GROUPED_MODELS)
])  # fmt: skip
def test_dequantizing_casts_what_is_not_quantized_as_any_loading_does(kind, dtype, tmp_path):
    """One keeps a weight in float32, which must not be rounded on the way. The other joins an embedding's parts."""
    build(kind).to(torch.bfloat16 if dtype == torch.float32 else torch.float32).save_pretrained(tmp_path)
    rewrite(tmp_path, block_fp8(torch.float32, pattern=r"o_proj\.weight$"), quantization_config=FP8)
    model = load(tmp_path, quantization_config=FineGrainedFP8Config(dequantize=True), dtype=dtype)
    assert differences(model.state_dict(), load(tmp_path, dtype=dtype).state_dict()) == []


@pytest.mark.parametrize("kind", [needs("qwen4_exp")])
def test_dequantizing_refuses_to_pass_over_the_scales_of_a_linear_layer(kind, tmp_path):
    build(kind).save_pretrained(tmp_path)
    convert = block_fp8(torch.float32, pattern=r"block_inject_weight\.weight$")
    tensors = {key: each for pair in stored(tmp_path).items() for key, each in convert(*pair).items()}
    write(tmp_path, tensors, settings_of(tmp_path) | {"quantization_config": FP8})
    with pytest.raises(ValueError, match=r"would not apply .*block_inject_weight"):
        load(tmp_path, quantization_config=FineGrainedFP8Config(dequantize=True))


@pytest.mark.newest_only
@pytest.mark.parametrize("name", ["gpt-oss", "qwen3-fp8", "kimi-k2"])
def test_it_trains_what_is_not_packed_and_generates(name):
    model = load(checkpoint(name), dtype=torch.float32)
    found, expected = results(model), results(twin := unpacked(model))
    assert_match(found, {key: each for key, each in expected.items() if not re.search(r"\.experts\.\w+proj$", key)})
    options = {"max_new_tokens": 3, "do_sample": False}
    assert model.generate(TOKENS[:1], **options).equal(twin.generate(TOKENS[:1], **options))


@pytest.mark.newest_only
def test_a_pair_of_packed_matrices_compiles_without_a_graph_break():
    experts, *_ = experts_of(load(checkpoint("qwen3-fp8"), dtype=torch.float32))
    arguments = torch.randn(3, 256), torch.tensor([[0, 1], [3, 2], [1, 3]]), torch.rand(3, 2)
    torch.compiler.reset()
    assert torch.compile(experts, fullgraph=True, backend="aot_eager")(*arguments).equal(experts(*arguments))


@pytest.mark.newest_only
@pytest.mark.parametrize("name", ["qwen3-fp8", "kimi-k2", "deepseek-v4"])
def test_no_cast_touches_data_or_scales(name, tmp_path):
    model = load(checkpoint(name))
    before = packed_weights(model, torch.float64)
    pickle.loads(pickle.dumps(model)).float().save_pretrained(tmp_path)
    assert differences(stored(tmp_path), stored(checkpoint(name))) == []
    model = model.half().to("cpu", torch.float32)
    assert differences(packed_weights(model, torch.float64), before) == []
    assert_match({"logits": model(TOKENS).logits}, {"logits": unpacked(model)(TOKENS).logits})
    with pytest.raises(TypeError, match=r"gate_up_proj has been cast to torch\.float32"):
        model.type(torch.float32)(TOKENS)


@pytest.mark.parametrize("name", ["deepseek-v3", "gpt-oss"])
@pytest.mark.filterwarnings("ignore:Attempting to save")
def test_layers_on_disk_run_and_are_saved(name, tmp_path):
    model = load(checkpoint(name))
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    offloaded = load(checkpoint(name), device_map=places | {"model.layers": "disk"}, offload_folder=tmp_path / "disk")
    assert all(each.down_proj.is_meta for each in experts_of(offloaded))
    with torch.no_grad():
        assert offloaded(TOKENS).logits.equal(model(TOKENS).logits)
    offloaded.save_pretrained(tmp_path / "saved", max_shard_size="50KB")
    assert differences(stored(tmp_path / "saved"), stored(checkpoint(name))) == []


def test_an_automatic_device_map_counts_the_packed_bytes(tmp_path):
    size = (checkpoint("gpt-oss") / "model.safetensors").stat().st_size
    assert (plain("gpt-oss") / "model.safetensors").stat().st_size > 2.5 * size
    model = load(checkpoint("gpt-oss"), device_map="auto", max_memory={"cpu": 2 * size}, offload_folder=tmp_path)
    assert not any(each.is_meta for each in model.parameters())


@pytest.mark.parametrize("name", ["qwen3-fp8", "w4a16"])
def test_a_weight_that_was_trained_is_saved_in_16_bits_and_stock_is_told(name, tmp_path):
    model, path = load(checkpoint(name)), "model.layers.0.self_attn.q_proj"
    model.get_submodule(path).weight.data += 0.01
    model.save_pretrained(tmp_path)
    assert {key.rpartition(".")[0] for key in differences(stored(tmp_path), stored(checkpoint(name)))} == {path}
    scheme = settings_of(tmp_path)["quantization_config"]
    assert {path, "lm_head"} <= set(scheme.get("ignore") or scheme["modules_to_not_convert"])
    assert model.config.quantization_config == settings_of(checkpoint(name))["quantization_config"]
    for again in (load(tmp_path), dequantized(tmp_path)):
        assert again.get_submodule(path).weight.equal(model.get_submodule(path).weight)


def test_load_state_dict_takes_what_was_saved_as_trainer_gives_it_and_no_floats_for_codes(tmp_path):
    def damaged(model):
        for each in model.parameters():
            each.data = each.data.roll(1)
        return model

    source, options = plain("fp8-in-32"), {"quantization_config": ExpertsQuantConfig("fp8")}
    (ours := load(source, **options)).save_pretrained(tmp_path)
    (again := damaged(load(source, **options))).load_state_dict(stored(tmp_path), strict=False)
    assert differences(again.state_dict(), ours.state_dict()) == []
    with pytest.raises(ValueError, match=r"state_dict has .*gate_up_proj in torch\.bfloat16"):
        ours.load_state_dict(load(source).state_dict(), strict=False)
    for name in ("deepseek-v4", "w4a16"):  # The first is stored under other names than the model's.
        model = load(checkpoint(name))
        expected = {key: each.clone() for key, each in model.named_parameters() if each.requires_grad}
        damaged(model).load_state_dict(stored(checkpoint(name)), strict=False)
        assert differences({key: model.get_parameter(key) for key in expected}, expected) == []


def test_a_matrix_that_its_makers_spared_stays_in_16_bits(tmp_path):
    source, is_spared = checkpoint("fp8-in-32"), re.compile(r"layers\.0\..*down_proj").search
    tensors = {key: each for key, each in stored(source).items() if not is_spared(key)}
    tensors |= {key: each for key, each in stored(plain("fp8-in-32")).items() if is_spared(key)}
    model = load(write(tmp_path / "in", tensors, settings_of(source)), dtype=torch.float32)
    assert [list(packings(each)) for each in experts_of(model)] == [["gate_up_proj"], ["gate_up_proj", "down_proj"]]
    found, expected = results(model), results(unpacked(model))
    assert_match(found, {key: expected[key] for key in [*found, "model.layers.0.mlp.experts.down_proj"]})
    model.save_pretrained(tmp_path / "out")
    assert differences(stored(tmp_path / "out"), tensors) == []


def test_another_head_and_a_config_in_the_text_model(tmp_path):
    config = settings_of(source := checkpoint("qwen3-vl-fp8"))
    config["text_config"]["quantization_config"] = config.pop("quantization_config")
    body = AutoModel.from_pretrained(write(tmp_path, stored(source), config), experts_implementation="sparsemesh")
    assert differences(body.state_dict(), load(source).model.state_dict()) == []


def test_a_model_that_does_not_ask_or_is_dequantized_is_transformers_own():
    assert not has_packed(load(checkpoint("fp8-in-32"), experts_implementation="eager"))
    for name, kind in (("fp8-in-32", FineGrainedFP8Config), ("gpt-oss", Mxfp4Config)):
        model = load(checkpoint(name), quantization_config=kind(dequantize=True))
        assert all(each.down_proj.requires_grad for each in experts_of(model))
        assert has_packed(load(checkpoint(name), quantization_config=kind()))
