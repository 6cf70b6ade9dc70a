"""`ExpertsQuantConfig`, against `quantize` on what `from_pretrained` gives."""

import family_table
import pytest
import torch
from adapted import TOKENS
from families import CannotBuild, expert_families, tiny
from shipped import differences, load, packed_weights, plain, settings_of, stored, write
from torch.utils._python_dispatch import TorchDispatchMode

from sparsemesh import quantize
from sparsemesh.hf import ExpertsQuantConfig
from sparsemesh.hf.experts.forward import experts_of, is_experts, matrix_names
from sparsemesh.hf.experts.gates import find_gate

pytestmark = [pytest.mark.usefixtures("plain_cpu"), pytest.mark.filterwarnings("ignore:sparsemesh")]
FORMATS = ["fp8", "mxfp4", "int4", "nf4"]
ODD = {"aria_text", "ernie4_5_vl_moe", "granitemoe", "inkling_mm_model", "nemotron_h", "qwen3_vl_moe", "step3p7"}
"""These store their experts in unusual ways, so they are saved and run as well."""


@torch.no_grad()
def round_experts(model, format, block=None):
    """In place. Gives the matrices."""
    rounded = {}
    for path, module in ((path, each) for path, each in model.named_modules() if is_experts(each)):
        for name in matrix_names(module):
            weight = getattr(module, name).mT if module.is_transposed else getattr(module, name)
            weight.copy_(quantize(weight, format, block=block).dequantize(weight.dtype))
            rounded[f"{path}.{name}"] = getattr(module, name).detach()
    return rounded


class Largest(TorchDispatchMode):
    """The most experts in any new tensor of 16 bits or more that is of a matrix's size."""

    most = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        if type(out) is torch.Tensor and out.dim() == 3 and out.is_floating_point() and out.itemsize > 1:
            self.most = max(self.most, 0 if function.is_view or out.is_meta or out[0].numel() < 2048 else len(out))
        return out


@pytest.mark.parametrize(
    ("name", "format", "block", "dtype"),
    [
        *(("fp8-in-32", format, None, torch.bfloat16) for format in FORMATS),
        ("fp8-in-32", "int4", 128, torch.float16),
        ("gpt-oss", "fp8", 32, torch.float32),
    ],
)
def test_an_expert_at_a_time_is_quantized_and_what_is_saved_loads_again(name, format, block, dtype, tmp_path):
    folder, options = plain(name), {"dtype": dtype, "experts_implementation": None}
    with Largest() as largest:
        model = load(folder, quantization_config=ExpertsQuantConfig(format, block=block), **options)
    with Largest() as usual:
        stock = load(folder, dtype=dtype)
    assert largest.most <= 1
    assert usual.most == 4 or name == "gpt-oss"  # Whose experts are stored stacked.
    expected = round_experts(stock, format, block)
    assert differences(packed_weights(model, dtype), expected) == []
    # Packed matrices are never transposed, and some CPUs' GEMMs add up the two layouts in different orders.
    for module in (each for each in stock.modules() if is_experts(each) and each.is_transposed):
        for weight in map(module.get_parameter, matrix_names(module)):
            weight.data = weight.data.mT.contiguous().mT
    assert model(TOKENS).logits.equal(stock(TOKENS).logits)
    model.save_pretrained(tmp_path / "first")
    again = load(tmp_path / "first", **options)
    assert differences(again.state_dict(), model.state_dict()) == []
    again.save_pretrained(tmp_path / "second")
    assert differences(stored(tmp_path / "second"), stored(tmp_path / "first")) == []


def test_what_it_saved_is_not_misread(tmp_path):
    load(plain("fp8-in-32"), quantization_config=ExpertsQuantConfig("fp8")).save_pretrained(tmp_path / "ours")
    tensors, config = stored(tmp_path / "ours"), settings_of(tmp_path / "ours")
    # What transformers sees without sparsemesh: it skips a method that it does not know.
    unknown = config | {"quantization_config": config["quantization_config"] | {"quant_method": "unknown"}}
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        load(write(tmp_path / "stock", tensors, unknown), experts_implementation="eager")
    with pytest.raises(ValueError, match="quantized already, with sparsemesh fp8"):
        load(tmp_path / "ours", quantization_config=ExpertsQuantConfig("nf4"))
    del tensors[key := "model.layers.1.mlp.experts.down_proj_scales"]
    with pytest.raises(ValueError, match=f"no {key}"):
        load(write(tmp_path / "short", tensors, config))


@pytest.mark.newest_only
def test_scales_in_float16_are_not_taken_for_bfloat16():
    options = {"quantization_config": ExpertsQuantConfig("int4")}
    half, brain = (load(plain("fp8-in-32"), dtype=each, **options) for each in (torch.float16, torch.bfloat16))
    before = packed_weights(half, torch.float64)
    assert differences(packed_weights(half.bfloat16(), torch.float64), before) == []
    for model, other in ((half, brain), (brain, half)):
        with pytest.raises(ValueError, match="gate_up_proj_scales in another dtype"):
            model.load_state_dict(other.state_dict())


def test_a_weight_that_is_not_finite_is_named(tmp_path):
    tensors = stored(plain("fp8-in-32"))
    tensors[key] = tensors[key := "model.layers.1.mlp.experts.3.down_proj.weight"] / 0
    with pytest.raises(ValueError, match=r"expert 3 of model\.layers\.1\.mlp\.experts\.down_proj is not finite"):
        load(write(tmp_path, tensors, settings_of(plain("fp8-in-32"))), quantization_config=ExpertsQuantConfig("nf4"))


@pytest.mark.newest_only
@pytest.mark.families
@pytest.mark.parametrize("family", expert_families())
@torch.no_grad()
def test_every_family_is_right_or_refused_by_name(family, tmp_path):
    try:
        (source := tiny(family)).save_pretrained(tmp_path / "plain")
    except CannotBuild as error:
        pytest.skip(str(error))
    format, modules = FORMATS[len(family) % 4], experts_of(source)
    options = {"quantization_config": ExpertsQuantConfig(format), "attn_implementation": "eager"}
    if not modules or not all(map(find_gate, modules)) or family == "diffusion_gemma":
        with pytest.raises(ValueError, match=r"has no experts|that the fused experts lack|model ties"):
            type(source).from_pretrained(tmp_path / "plain", **options)
        family_table.hold(family_table.QUANTIZED, {family: False})
        return
    model, report = type(source).from_pretrained(tmp_path / "plain", **options, output_loading_info=True)
    expected = round_experts(source, format)
    assert differences(packed_weights(model, torch.float32), expected) == []
    assert not any(report.values())
    family_table.hold(family_table.QUANTIZED, {family: True})
    if family not in ODD:
        return
    model.save_pretrained(tmp_path / "packed")
    assert differences(type(source).from_pretrained(tmp_path / "packed").state_dict(), model.state_dict()) == []
    logits = source(input_ids=TOKENS[:1], use_cache=False).logits
    torch.testing.assert_close(model(input_ids=TOKENS[:1], use_cache=False).logits, logits, atol=1e-4, rtol=1e-4)
