"""The two models that a trial makes of its options."""

import pytest
import shipped
import torch
from families import tiny

from sparsemesh.hf.compiled.obstacles import find_obstacle
from sparsemesh.hf.experts.packed import has_packed
from sparsemesh.trial import recipe
from sparsemesh.trial.models import code_path, config_of
from sparsemesh.trial.packed import stored_format
from sparsemesh.trial.recipe import Recipe, prepare

pytestmark = pytest.mark.usefixtures("plain_cpu")
TOKENS = torch.arange(3, 11)[None]


def sides(name, wanted):
    return [prepare(str(name), wanted, torch.device("cpu"), torch.float32, is_ours) for is_ours in (False, True)]


def learning(model):
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


# Transposed with biases; gate and up in blocks of their own; and quantized as it loads.
@pytest.mark.parametrize(("name", "format"), [("gpt-oss", None), ("qwen3-fp8", None), ("fp8-in-32", "int4")])
def test_stock_gets_the_values_of_the_packed_experts_and_trains_the_same_parameters(name, format):
    folder = shipped.plain(name) if format else shipped.checkpoint(name)
    stock, ours = sides(folder, Recipe(format=format or stored_format(config_of(str(folder)))))
    assert (has_packed(stock), has_packed(ours), code_path(stock).split()[0]) == (False, True, "transformers")
    assert learning(stock).keys() == learning(ours).keys()
    torch.testing.assert_close(ours.eval()(TOKENS).logits, stock.eval()(TOKENS).logits, atol=1e-4, rtol=1e-4)


def test_both_sides_get_the_adapter_the_checkpointing_and_the_compiler(monkeypatch):
    calls = []
    monkeypatch.setattr(recipe, "compile_layers", lambda model: calls.append((model, {})))
    monkeypatch.setattr(recipe.hf, "patch", lambda model, **options: calls.append((model, options)) or model)
    stock, ours = sides("tiny", Recipe(lora=2, compile=True, checkpointing=True))
    assert calls == [(stock, {}), (ours, {"compile": True})]
    assert all(side.model.layers[0].gradient_checkpointing for side in (stock, ours))
    assert stock.model.layers[0].block_sparse_moe.experts.forward._torchdynamo_disable
    assert find_obstacle(stock.model.layers[0]) is None
    torch.testing.assert_close(learning(ours), learning(stock), atol=0, rtol=0)
    assert [sum(part in name for name in learning(ours)) for part in ("attn", "experts", "")] == [16, 8, 24]


@pytest.mark.filterwarnings("ignore:sparsemesh")
def test_experts_that_all_run_unfused_are_reported_without_a_fused_path():
    model = tiny("ergo")
    model.set_experts_implementation("sparsemesh")
    assert code_path(model) == "unfused"
