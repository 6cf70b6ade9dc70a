"""Tiny checkpoints with the names, shapes, dtypes and `quantization_config` that large quantized models ship with."""

import atexit
import copy
import json
import re
import shutil
import tempfile
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers
from families import tiny
from safetensors.torch import load_file, save_file
from transformers.initialization import no_init_weights

from sparsemesh import hf  # noqa: F401
from sparsemesh.hf.experts.packed import matrix_of, packings

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_SPARED = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", "re:.*mlp\\.(gate|up|gate_up|down)_proj.*"]
_LINEAR = r"(_proj|_proj_with_mqa)\.weight$"


def stored(folder):
    return {key: each for file in folder.glob("*.safetensors") for key, each in load_file(file).items()}


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())


def write(folder, tensors, config):
    folder.mkdir(exist_ok=True)
    save_file({key: each.contiguous() for key, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def bits(tensors):
    return {
        key: (each.dtype, each.shape, each.detach().contiguous().flatten().view(torch.uint8).numpy().tobytes())
        for key, each in tensors.items()
    }


def differences(found, expected):
    found, expected = bits(found), bits(expected)
    return sorted(key for key in found.keys() | expected.keys() if found.get(key) != expected.get(key))


def _fp8(weight, dtype=torch.float32, block=128):
    """Each block's scale is drawn, so that taking a neighbour's shows."""
    rows, columns = weight.shape[-2:]
    scales = (2 ** (3 * torch.rand(*weight.shape[:-2], -(-rows // block), -(-columns // block)) - 9)).to(dtype)
    factors = scales.float().repeat_interleave(block, -2).repeat_interleave(block, -1)[..., :rows, :columns]
    return (weight / factors).clamp(-448, 448).to(torch.float8_e4m3fn), scales


def _mxfp4(*shape):
    scales = torch.randint(119, 123, (*shape[:-1], shape[-1] // 32), dtype=torch.uint8)
    return torch.randint(256, (*scales.shape, 16), dtype=torch.uint8), scales


def block_fp8(dtype, block=128, pattern=_LINEAR):
    def convert(name, weight):
        if not re.search(pattern, name):
            return {name: weight}
        return dict(zip((name, f"{name}_scale_inv"), _fp8(weight, dtype, block), strict=True))

    return convert


def _stacked_fp8(name, weight):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: weight}
    weight = weight if weight.shape[1] == (256 if "gate_up" in name else 64) else weight.mT
    return dict(zip((name, f"{name}_scale_inv"), _fp8(weight), strict=True))


def _gpt_oss(name, weight):
    if not name.endswith(("gate_up_proj", "down_proj")):
        return {name: weight}
    return dict(zip((f"{name}_blocks", f"{name}_scales"), _mxfp4(*weight.mT.shape), strict=True))


def _deepseek_v4(name, weight):
    name = name.removeprefix("model.").replace("embed_tokens", "embed")
    if ".experts." in name:
        data, scales = _mxfp4(*weight.shape)
        data, scales = data.flatten(1).view(torch.int8), scales.view(torch.float8_e8m0fnu)
    elif re.search(r"attn\.(wq_a|wq_b|wkv|wo_a|wo_b)\.weight|shared_experts", name):
        data, scales = _fp8(weight, torch.float8_e8m0fnu)
    else:
        return {name: weight.float() if re.search("hc_|sink|ape|gate.bias", name) else weight}
    return {name: data, name.replace(".weight", ".scale"): scales}


def _compressed(pattern, group):
    def convert(name, weight):
        pack = pytest.importorskip("compressed_tensors.compressors", reason="needs the dev extra").pack_to_int32
        if not re.search(pattern, name):
            return {name: weight}
        if group == "mxfp4":
            data, scales = _mxfp4(*weight.shape)
            return {f"{name}_packed": data.flatten(1), f"{name}_scale": scales}
        groups = weight.unflatten(1, (-1, group))
        scales = groups.abs().amax(2) / 7.5
        data = pack((groups / scales[..., None]).round().clamp(-8, 7).flatten(1).to(torch.int8), 4)
        shape = torch.tensor(weight.shape, dtype=torch.int32)
        return {f"{name}_packed": data, f"{name}_scale": scales, f"{name}_shape": shape}

    return convert


def _compressed_config(ignore, format="pack-quantized", **changes):
    weights = {
        "actorder": None, "block_structure": None, "dynamic": False, "group_size": 32, "num_bits": 4,
        "observer": "minmax", "observer_kwargs": {}, "strategy": "group", "symmetric": True, "type": "int",
    }  # fmt: skip
    group = {"input_activations": None, "output_activations": None, "targets": ["Linear"], "weights": weights | changes}
    return {
        "config_groups": {"group_0": group}, "format": format, "ignore": ignore, "kv_cache_scheme": None,
        "quant_method": "compressed-tensors", "quantization_status": "compressed",
    }  # fmt: skip


_GPT_OSS_SPARED = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
_NARROW = {"hidden_size": 64, "moe_intermediate_size": 32}
_RECIPES = {
    "gpt-oss": (
        "gpt_oss", {"hidden_size": 96, "intermediate_size": 96}, _gpt_oss,
        {"quant_method": "mxfp4", "modules_to_not_convert": _GPT_OSS_SPARED},
    ),
    "deepseek-v3": ("deepseek_v3", {"hidden_size": 256, "moe_intermediate_size": 128}, block_fp8(torch.float32), FP8),
    # Its blocks do not divide an expert's width.
    "qwen3-fp8": ("qwen3_moe", {"hidden_size": 256, "moe_intermediate_size": 24}, block_fp8(torch.bfloat16), FP8),
    "fp8-in-32": ("qwen3_moe", _NARROW, block_fp8(torch.float32, 32), FP8 | {"weight_block_size": [32, 32]}),
    "qwen3-vl-fp8": ("qwen3_vl_moe", {"hidden_size": 256, "moe_intermediate_size": 64}, _stacked_fp8, FP8),
    "deepseek-v4": ("deepseek_v4", _NARROW, _deepseek_v4, FP8 | {"scale_fmt": "ue8m0"}),
    "kimi-k2": ("deepseek_v3", _NARROW, _compressed(r"\.experts\.", 32), _compressed_config(_SPARED)),
    "kimi-k3": (
        "deepseek_v3", _NARROW, _compressed(r"\.experts\.", "mxfp4"),
        _compressed_config(_SPARED, "mxfp4-pack-quantized", type="float", scale_dtype="torch.uint8"),
    ),
    "w4a16": (
        "qwen3_moe", {"hidden_size": 128, "moe_intermediate_size": 128, "head_dim": 32}, _compressed(_LINEAR, 128),
        _compressed_config(["lm_head", "re:.*mlp.gate$"], group_size=128),
    ),
}  # fmt: skip
NAMES = list(_RECIPES)


@cache
def _root():
    atexit.register(shutil.rmtree, root := Path(tempfile.mkdtemp()), ignore_errors=True)
    return root


@cache
def plain(name):
    """The folder of the bfloat16 model that a checkpoint is made from. Tests share it, so do not write to it."""
    family, sizes, *_ = _RECIPES[name]
    tiny(family, **sizes).bfloat16().save_pretrained(folder := _root() / f"{name}-plain")
    return folder


@cache
def checkpoint(name):
    """Its folder, which tests share too."""
    _, _, convert, scheme = _RECIPES[name]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        tensors = {key: each for item in sorted(stored(plain(name)).items()) for key, each in convert(*item).items()}
    extra = {"expert_dtype": "fp4"} if name == "deepseek-v4" else {}
    return write(_root() / name, tensors, settings_of(plain(name)) | extra | {"quantization_config": scheme})


def load(folder, **options):
    """With the one line."""
    head = getattr(transformers, settings_of(folder)["architectures"][0])
    return head.from_pretrained(folder, **{"experts_implementation": "sparsemesh"} | options)


def dequantized(folder, **options):
    """By transformers, or by compressed-tensors for it, on transformers' own experts."""
    config = transformers.AutoConfig.from_pretrained(folder)
    config.quantization_config["dequantize"] = True
    return load(folder, config=config, experts_implementation="eager", **options)


def packed_weights(model, dtype):
    """Each packed matrix, dequantized, as its parameter would hold it."""
    found = {}
    for path, module in model.named_modules():
        for name in packings(module):
            parts = matrix_of(module, name, is_spread=False)
            whole = torch.cat([each.dequantize(dtype) for each in (parts if type(parts) is tuple else [parts])], 1)
            found[f"{path}.{name}"] = whole.mT if module.is_transposed else whole
    return found


def unpacked(model):
    """A model on transformers' own experts, with the values that this one's codes stand for."""
    config = copy.deepcopy(model.config)
    with no_init_weights():
        twin = type(model)._from_config(config, experts_implementation="eager", dtype=model.dtype).eval()
    del twin.config.quantization_config
    state = model.state_dict() | packed_weights(model, model.dtype)
    twin.load_state_dict({name: state[name].contiguous().clone() for name in twin.state_dict()}, assign=True)
    return twin
