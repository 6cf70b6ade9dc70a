"""`load` on checkpoints and models of every state, against `from_pretrained`."""

import copy
import json
import shutil

import pytest
import quantized_models
import torch
from context_steps import IS_OLD
from families import tiny
from quantized_models import rewrite
from spread_models import assert_same_bits, empty_like, mesh_of, spread, tensors_of
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM, Mxfp4Config

from sparsemesh import hf, simulate

pytestmark = pytest.mark.usefixtures("plain_cpu")
TOKENS = torch.randint(3, 30, (2, 24), generator=torch.Generator().manual_seed(0))


def on_ranks(program, ranks=2):
    return simulate(program, "h100-8", ranks=ranks).returns[-1]


def saved(folder, family="qwen3_moe", **settings):
    tiny(family, **settings).save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder)


def from_its_config(folder, **options):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), **options)


@pytest.mark.parametrize("write", [quantized_models.fp8, quantized_models.mxfp4, quantized_models.int4])
def test_a_quantized_checkpoint_is_dequantized_and_saved_as_what_it_then_is(write, tmp_path):
    source = write(tmp_path / "packed")
    config = AutoConfig.from_pretrained(tmp_path / "packed")
    config.quantization_config["dequantize"] = True
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "packed", config=config)
    expected = {name: each for name, each in tensors_of(stock).items() if name in tensors_of(source)}
    if write is not quantized_models.mxfp4:  # Whose values are drawn, and not rounded.
        torch.testing.assert_close(expected, tensors_of(source), atol=0.06, rtol=0, check_dtype=False)

    sizes = {"ep": 2} if IS_OLD else {"dp": 2, "ep": 2}  # All that `dp` adds is how FSDP2 cuts a tensor.

    def program():
        hf.load(model := spread(from_its_config(tmp_path / "packed"), mesh_of(**sizes)), tmp_path / "packed")
        hf.save(model, tmp_path / "plain")
        return tensors_of(model)

    assert_same_bits(on_ranks(program, 2 * len(sizes)), expected)
    assert "quantization_config" not in json.loads((tmp_path / "plain" / "config.json").read_text())
    assert_same_bits(tensors_of(AutoModelForCausalLM.from_pretrained(tmp_path / "plain")), expected)


def test_a_model_that_from_pretrained_dequantized_is_saved_whole(tmp_path):
    quantized_models.mxfp4(tmp_path)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=Mxfp4Config(dequantize=True))
    on_ranks(lambda: hf.save(spread(copy.deepcopy(stock), mesh_of(ep=2)), tmp_path))
    assert_same_bits(tensors_of(AutoModelForCausalLM.from_pretrained(tmp_path)), tensors_of(stock))


class Stacks(TorchDispatchMode):
    """The most experts that any new tensor has had."""

    most = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        if type(out) is torch.Tensor and out.dim() == 3 and out.numel() > 99 and not (function.is_view or out.is_meta):
            self.most = max(self.most, len(out))
        return out


@pytest.mark.parametrize(
    "write", [lambda folder: saved(folder, "mixtral", experts=6), quantized_models.fp8, quantized_models.mxfp4]
)
def test_a_rank_converts_only_its_own_experts(write, tmp_path):
    write(tmp_path)

    def program():
        model = hf.parallelize(from_its_config(tmp_path), mesh_of(ep=3))
        with Stacks() as stacks:
            hf.load(model, tmp_path)
        return stacks.most

    assert on_ranks(program, 3) == 2


@pytest.mark.parametrize("options", [{}, {"offload_policy": CPUOffloadPolicy()}], ids=["on the device", "offloaded"])
@pytest.mark.parametrize("state", ["meta", "with weights", "after a step", "after a forward"])
@pytest.mark.newest_only
def test_whatever_the_model_held_an_older_optimizer_takes_stocks_step(state, options, tmp_path):
    stock = saved(tmp_path, tie_word_embeddings=True).train()

    def step(model, optimizer):
        optimizer.zero_grad()
        model(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
        optimizer.step()

    def program():
        model = empty_like(stock) if state == "meta" else type(stock)(copy.deepcopy(stock.config))
        optimizer = torch.optim.SGD(spread(model, mesh_of(ep=2), **options).parameters(), lr=1)
        if state == "after a step":
            step(model, optimizer)
        if state == "after a forward":
            model(TOKENS, use_cache=False)
        hf.load(model, tmp_path)
        step(model, optimizer)
        return tensors_of(model)

    found = on_ranks(program)
    step(stock, torch.optim.SGD(stock.parameters(), lr=1))
    torch.testing.assert_close(found, tensors_of(stock), rtol=1e-4, atol=1e-5)


def test_every_rank_loads_in_the_environment_of_accelerates_launcher(tmp_path, monkeypatch):
    stock = saved(tmp_path)
    for name, value in {"ACCELERATE_USE_FSDP": "1", "FSDP_CPU_RAM_EFFICIENT_LOADING": "1", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)

    def program():
        hf.load(model := spread(empty_like(stock), mesh_of(ep=2)), tmp_path)
        return tensors_of(model)

    assert_same_bits(on_ranks(program), tensors_of(stock))


def test_dynamic_rope_starts_afresh(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    stock = saved(tmp_path, rope_parameters=rope, max_position_embeddings=8)

    def program():
        model = hf.parallelize(copy.deepcopy(stock), mesh_of(ep=2))
        model(TOKENS)
        hf.load(model, tmp_path)
        return model(TOKENS[:, :16]).logits

    torch.testing.assert_close(on_ranks(program), stock(TOKENS[:, :16]).logits, rtol=1e-4, atol=1e-5)


def test_it_reads_the_file_that_the_checkpoints_config_names(tmp_path):
    stock = saved(tmp_path)
    shutil.copy(tmp_path / "model.safetensors", tmp_path / "tuned.safetensors")
    rewrite(tmp_path, lambda name, each: {name: each + 1}, transformers_weights="tuned.safetensors")

    def program():
        hf.load(model := spread(empty_like(stock), mesh_of(ep=2)), tmp_path)
        return tensors_of(model)

    assert_same_bits(on_ranks(program), tensors_of(stock))


@pytest.mark.parametrize("family", ["deepseek_v3", "ernie4_5_moe"])
def test_what_from_pretrained_keeps_in_float32_stays_so(family, tmp_path):
    saved(tmp_path, family)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert torch.float32 in {each.dtype for each in stock.state_dict().values()}

    def program():
        model = from_its_config(tmp_path, dtype=torch.bfloat16)
        for name, each in stock.named_parameters():
            model.get_parameter(name).requires_grad_(each.dtype != torch.float32)
        hf.load(spread(model, mesh_of(ep=2)), tmp_path)
        model(TOKENS, labels=TOKENS).loss.backward()
        return tensors_of(model)

    assert_same_bits(on_ranks(program), tensors_of(stock))


def test_a_router_that_was_cast_for_fsdp2_takes_only_values_that_it_can_hold(tmp_path):
    (source := tiny("ernie4_5_moe")).save_pretrained(tmp_path / "float32")
    source.bfloat16().save_pretrained(tmp_path / "bfloat16")

    def program():
        model = spread(from_its_config(tmp_path / "bfloat16").bfloat16(), mesh_of(ep=2))
        with pytest.raises(ValueError, match=r"keeps .*gate.* in torch.float32, .* would round it"):
            hf.load(model, tmp_path / "float32")
        hf.load(model, tmp_path / "bfloat16")
        return {name: each.full_tensor() for name, each in model.named_parameters()}

    assert_same_bits(on_ranks(program), dict(source.named_parameters()))


@pytest.mark.parametrize(("usual", "other"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)])
def test_a_parameter_that_the_user_cast_changes_no_other_and_is_not_rounded_on_the_way(usual, other, tmp_path):
    expected = saved(tmp_path).to(usual)
    expected.model.embed_tokens.weight.data = saved(tmp_path).model.embed_tokens.weight.data.to(other)
    (tmp_path / "config.json").unlink()  # The weights alone will do.
    (tmp_path / "generation_config.json").unlink()

    def program():
        model = empty_like(expected, dtype=usual)
        model.model.embed_tokens.to(other).requires_grad_(False)
        hf.load(spread(model, mesh_of(ep=2)), tmp_path)
        return {name: each.full_tensor() for name, each in model.named_parameters()}

    assert_same_bits(on_ranks(program), dict(expected.named_parameters()))


def test_tensors_that_the_model_has_no_place_for_are_named(tmp_path):
    stock = saved(tmp_path)
    rewrite(tmp_path, lambda name, each: {name: each, "draft.weight": torch.ones(2), "draft.weight_scale": each + 1})
    with pytest.warns(RuntimeWarning, match=r"no place for 2 of .* draft\.weight"):
        on_ranks(lambda: hf.load(spread(empty_like(stock), mesh_of(ep=2)), tmp_path))


def _with(name, change):
    return lambda folder: rewrite(folder, lambda key, each: change(key, each) if name in key else {key: each})


def _cut_short(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])


MISFITS = {
    "would not apply model.layers.0": _with("q_proj", lambda key, each: {key: each, f"{key}_scale_inv": each + 1}),
    "would not apply model.layers.1": _with("1.mlp.experts", lambda key, each: {key: each, f"{key}_scale": each + 1}),
    "has no model.norm.weight": _with("model.norm", lambda *_: {}),
    "has no model.layers.1.mlp.experts": _with("1.mlp.experts", lambda *_: {}),
    r"down_proj as \[3, ": _with("1.mlp.experts.0.down", lambda *_: {}),
    r"o_proj.weight as \[1, ": _with("1.self_attn.o_proj", lambda key, each: {key: each[:1]}),
    "cannot make model.layers.1": _with("1.mlp.experts.0.up", lambda *_: {}),
    "tie_word_embeddings=False": _with("embed", lambda key, each: {key: each, "lm_head.weight": each + 1}),
    "quantized with gptq": lambda folder: rewrite(
        folder, lambda key, each: {key: each}, quantization_config={"quant_method": "gptq", "bits": 4}
    ),
    "cannot be read, so fetch or save it again": _cut_short,
}


@pytest.mark.parametrize("message", MISFITS)
def test_a_checkpoint_that_does_not_fit_is_refused_and_the_weights_stay(message, tmp_path):
    stock = tiny("qwen3_moe", tie_word_embeddings=True)
    stock.save_pretrained(tmp_path)
    rewrite(tmp_path, lambda name, each: {name: each + 1})
    MISFITS[message](tmp_path)

    def program():
        model = spread(copy.deepcopy(stock), mesh_of(ep=2))
        with pytest.raises((ValueError, OSError), match=message):
            hf.load(model, tmp_path)
        return tensors_of(model)

    assert_same_bits(on_ranks(program), tensors_of(stock))
