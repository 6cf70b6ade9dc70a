"""Checkpoints in the formats that large models ship in, made from a tiny model's."""

import json

import pytest
import torch
from families import tiny
from safetensors.torch import load_file, save_file

WIDE = {"hidden_size": 64, "intermediate_size": 32}
GROUP = 8


def rewrite(folder, convert, **settings):
    """Replace each stored tensor by the dict that `convert` gives for it, and add the settings to the config."""
    stored = load_file(file := folder / "model.safetensors")
    changed = {key: each.contiguous() for name, old in stored.items() for key, each in convert(name, old).items()}
    file.unlink()
    save_file(changed, file, metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))


def _is_linear(name):
    return name.endswith("_proj.weight")


def fp8(folder):
    def convert(name, weight):
        if not _is_linear(name):
            return {name: weight}
        blocks = weight.float().unflatten(1, (-1, 8)).unflatten(0, (-1, 8))
        scales = blocks.abs().amax((1, 3)) / 448
        values = (blocks / scales[:, None, :, None]).reshape_as(weight)
        return {name: values.to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}

    (model := tiny("qwen3_moe", experts=6).bfloat16()).save_pretrained(folder)
    rewrite(folder, convert, quantization_config={"quant_method": "fp8", "weight_block_size": [8, 8]})
    return model


def mxfp4(folder):
    def convert(name, weight):
        if not name.endswith(("gate_up_proj", "down_proj")):
            return {name: weight}
        experts, inputs, outputs = weight.shape
        scales = torch.randint(120, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
        return {f"{name}_blocks": torch.randint(256, (*scales.shape, 16), dtype=torch.uint8), f"{name}_scales": scales}

    (model := tiny("gpt_oss", experts=6, **WIDE).bfloat16()).save_pretrained(folder)
    rewrite(folder, convert, quantization_config={"quant_method": "mxfp4"})
    return model


def int4(folder):
    pack = pytest.importorskip("compressed_tensors.compressors", reason="needs the dev extra").pack_to_int32

    def convert(name, weight):
        if not _is_linear(name):
            return {name: weight}
        groups = weight.unflatten(1, (-1, GROUP))
        scales = groups.abs().amax(2) / 7
        packed = pack((groups / scales[..., None]).round().flatten(1).to(torch.int8), 4)
        return {f"{name}_packed": packed, f"{name}_scale": scales, f"{name}_shape": torch.tensor(weight.shape)}

    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP}
    scheme = {
        "quant_method": "compressed-tensors", "format": "pack-quantized", "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}, "ignore": ["lm_head"],
    }  # fmt: skip
    (model := tiny("qwen3_moe", experts=6, **WIDE).bfloat16()).save_pretrained(folder)
    rewrite(folder, convert, quantization_config=scheme)
    return model
