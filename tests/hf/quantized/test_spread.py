"""Packed experts on a mesh, against one device."""

import math
from unittest import mock

import pytest
import torch
from adapted import adapt, assert_match, results
from shipped import checkpoint, differences, load, plain, settings_of, stored, unpacked, write
from spread_models import empty_like, mesh_of, needs_packed_shards, spread, tensors_of
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

from sparsemesh import hf, simulate
from sparsemesh.hf.quantized import matrices

pytestmark = pytest.mark.usefixtures("plain_cpu")
EMPTY = {"device_map": "meta", "use_kernels": False}


def on_ranks(program, ranks=2):
    return simulate(program, "h100-8", ranks=ranks).returns[-1]


def last_layer_of(folder, place):
    """A checkpoint of that layer alone, since the simulator takes long for each tensor."""
    config = settings_of(folder)
    last = f".layers.{config['num_hidden_layers'] - 1}."
    tensors = {
        key.replace(last, ".layers.0."): each
        for key, each in stored(folder).items()
        if last in key or "layers" not in key
    }
    config |= {key: each[-1:] for key, each in config.items() if key.endswith("layer_types")}
    return write(place, tensors, config | {"num_hidden_layers": 1, "first_k_dense_replace": 0})


def whole(found):
    return {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in found.items()}


@needs_packed_shards
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("gpt-oss", {"ep": 2}),
        pytest.param("fp8-in-32", {"dp": 2, "ep": 2}, marks=pytest.mark.newest_only),
        pytest.param("kimi-k2", {"dp": 3}, marks=pytest.mark.newest_only),
    ],
)
def test_load_keeps_them_packed_and_save_gives_the_checkpoint_back(name, sizes, tmp_path):
    folder, ranks = last_layer_of(checkpoint(name), tmp_path / "in"), math.prod(sizes.values())
    expected, empties = tensors_of(load(folder)), [load(folder, **EMPTY) for _ in range(ranks)]
    assert "model.layers.0.mlp.experts.down_proj_scales" in expected

    def program():
        hf.load(model := spread(empties.pop().requires_grad_(False), mesh_of(**sizes)), folder)
        hf.save(model, tmp_path / "out")
        return tensors_of(model)

    assert differences(on_ranks(program, ranks), expected) == []
    assert differences(stored(tmp_path / "out"), stored(folder)) == []
    assert settings_of(tmp_path / "out")["quantization_config"] == settings_of(folder)["quantization_config"]


@pytest.mark.newest_only
@needs_packed_shards
def test_a_rank_quantizes_only_its_own_experts(tmp_path, monkeypatch):
    """In float16, whose scales are held in a dtype of their own."""
    folder, other = (last_layer_of(each("fp8-in-32"), tmp_path / each.__name__) for each in (plain, checkpoint))
    options = {"quantization_config": hf.ExpertsQuantConfig("int4"), "dtype": torch.float16}
    expected, calls, quantize = tensors_of(load(folder, **options)), [], matrices.quantize
    monkeypatch.setattr(matrices, "quantize", lambda w, *a, **k: calls.append(not w.is_meta) or quantize(w, *a, **k))

    def program():
        hf.load(model := spread(load(folder, **EMPTY, **options), mesh_of(ep=2)), folder)
        hf.save(model, tmp_path / "out")
        with pytest.raises(ValueError, match="not quantized as the model's are"):
            hf.load(model, other)
        with pytest.raises(ValueError, match="that ExpertsQuantConfig quantized"):
            hf.load(spread(empty_like(load(folder)), mesh_of(ep=2)), tmp_path / "out")
        return tensors_of(model)

    assert differences(on_ranks(program), expected) == []
    assert sum(calls) == 2 * 4
    assert differences(tensors_of(load(tmp_path / "out")), expected) == []


@pytest.mark.newest_only
def test_load_dequantizes_stacked_experts_for_a_model_that_is_not_packed():
    folder = checkpoint("qwen3-vl-fp8")
    expected = unpacked(load(folder))

    def program():
        hf.load(model := hf.parallelize(empty_like(expected), mesh_of(ep=1)), folder)
        return tensors_of(model)

    assert differences(on_ranks(program, 1), tensors_of(expected)) == []


@pytest.mark.newest_only
def test_load_dequantizes_a_ranks_own_experts_to_the_models_dtype():
    expected = unpacked(load(folder := checkpoint("kimi-k3"), dtype=torch.float32))

    def program():
        hf.load(model := hf.parallelize(empty_like(expected), mesh_of(ep=2)), folder)
        return tensors_of(model)

    assert differences(on_ranks(program), tensors_of(expected)) == []


@pytest.mark.newest_only
def test_a_torch_whose_fsdp_takes_no_integers_is_named():
    model = load(checkpoint("fp8-in-32"))

    def program():
        mesh = mesh_of(dp=1)
        with mock.patch.object(torch, "__version__", "2.11.0"), pytest.raises(ValueError, match="install torch>="):
            hf.fully_shard(model, mesh)

    on_ranks(program, 1)


def one_layer(name):
    kinds = {"layer_types": ["full_attention"]} if name == "gpt-oss" else {}
    return load(checkpoint(name), dtype=torch.float32, num_hidden_layers=1, **kinds)


@pytest.mark.newest_only
@needs_packed_shards
def test_lora_takes_one_devices_step(tmp_path):
    one, *models = (adapt(one_layer("qwen3-fp8"), target_modules=["o_proj"]) for _ in range(5))

    def program():
        found = whole(results(model := spread(models.pop(), mesh_of(dp=2, ep=2))))
        hf.save(model, tmp_path / "mesh")
        return found

    assert_match(on_ranks(program, 4), results(one))
    one.save_pretrained(tmp_path / "one")
    assert differences(stored(tmp_path / "mesh"), stored(tmp_path / "one")) == []


@pytest.mark.newest_only
@pytest.mark.parametrize(("name", "dimension"), [("fp8-in-32", "ep"), ("gpt-oss", "dp")])
@needs_packed_shards
def test_mixed_precision_gives_what_it_gives_unpacked(name, dimension):
    pairs = [(model := one_layer(name), unpacked(model)) for _ in range(2)]
    for _, twin in pairs:
        twin.set_experts_implementation("sparsemesh")
    pairs = [[adapt(each) for each in pair] for pair in pairs]

    def program():
        mesh, policy = mesh_of(**{dimension: 2}), MixedPrecisionPolicy(torch.bfloat16)
        return [whole(results(spread(each, mesh, mp_policy=policy))) for each in pairs.pop()]

    found, expected = on_ranks(program)
    assert found["logits"].dtype == torch.bfloat16
    assert differences(found, expected) == []
