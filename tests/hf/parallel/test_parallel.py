"""`parallelize`, `load` and `save` on simulated ranks, against stock transformers on one device."""

import copy

import pytest
import torch
import torch.distributed as dist
from families import tiny
from spread_models import mesh_of
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoConfig, AutoModelForCausalLM

from sparsemesh import hf, simulate
from sparsemesh.hf.experts.forward import experts_of
from sparsemesh.sim import RankError

pytestmark = pytest.mark.usefixtures("plain_cpu")

SIZES = {
    "vocab_size": 64, "hidden_size": 32, "intermediate_size": 256, "moe_intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "num_experts_per_tok": 2,
    "initializer_range": 0.1, "pad_token_id": 0, "eos_token_id": None,
}  # fmt: skip
# One keeps each expert apart in its checkpoints. The other stacks them, transposed and with biases.
MODELS = {"qwen3_moe": {"num_experts": 4, "tie_word_embeddings": True}, "gpt_oss": {"num_local_experts": 4}}
TOKENS = torch.randint(1, 64, (4, 1, 12), generator=torch.Generator().manual_seed(0))


def build(model_type="qwen3_moe", **sizes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SIZES | MODELS.get(model_type, {}) | sizes)
    return AutoModelForCausalLM.from_config(config, experts_implementation="eager")


def step(model, tokens):
    """Not Adam, which would hide a gradient of the wrong scale."""
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()


@pytest.mark.parametrize(
    ("model_type", "replicas"), [pytest.param("qwen3_moe", 2, marks=pytest.mark.newest_only), ("gpt_oss", 1)]
)
def test_loaded_from_the_meta_device_trained_and_saved_it_is_the_stock_model(model_type, replicas, tmp_path):
    stock, ranks = build(model_type, num_hidden_layers=4), 2 * replicas
    stock.save_pretrained(tmp_path / "before")

    def program():
        mesh, everyone = mesh_of(dp=replicas, ep=2), mesh_of(all=ranks)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path / "before"))
        hf.parallelize(model, mesh)
        if replicas == 1:
            fully_shard(model, mesh=everyone, ignored_params={p for p in model.parameters() if isinstance(p, DTensor)})
        else:
            for layer in model.model.layers:
                fully_shard(layer.mlp.experts, mesh=mesh["dp"])
            fully_shard(model, mesh=everyone)
        hf.load(model, tmp_path / "before")
        peak = torch.cuda.max_memory_allocated()
        step(model, TOKENS[dist.get_rank()])
        hf.save(model, tmp_path / "after")
        return peak, model.model.layers[0].mlp.experts.down_proj.to_local().shape[0]

    peak, held = simulate(program, "h100-8", ranks=ranks).returns[-1]
    assert held == 4 // ranks
    if model_type == "qwen3_moe":  # The simulator counts views of the file, which for gpt-oss are whole layers.
        assert peak < sum(each.nbytes for name, each in stock.named_parameters() if ".experts." in name) / 2
    step(stock, TOKENS[:ranks, 0])
    saved, report = AutoModelForCausalLM.from_pretrained(tmp_path / "after", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(saved.state_dict(), stock.state_dict(), rtol=1e-4, atol=1e-4)


def test_a_model_with_weights_generates_as_before():
    stock = build().eval()

    def program():
        model = hf.parallelize(copy.deepcopy(stock), mesh_of(ep=2), waves=2)
        assert isinstance(model.model.layers[1].mlp.experts.gate_up_proj, DTensor)
        return model.generate(TOKENS[dist.get_rank()], max_new_tokens=3, do_sample=False)

    expected = stock.generate(TOKENS[:2, 0], max_new_tokens=3, do_sample=False)
    assert torch.equal(torch.cat(simulate(program, "h100-8", ranks=2).returns), expected)


def test_tied_experts_stay_tied():
    def count(model):
        return len({id(module.down_proj) for module in experts_of(model)}), len(experts_of(model))

    stock = tiny("diffusion_gemma")
    assert count(stock)[0] < count(stock)[1]
    found = simulate(lambda: count(hf.parallelize(copy.deepcopy(stock), mesh_of(ep=2))), "h100-8", ranks=2)
    assert found.returns[0] == count(stock)


def test_experts_and_context_together_take_one_devices_step():
    stock = build()

    def program():
        mesh = mesh_of(cp=2, ep=2)
        model = hf.parallelize(copy.deepcopy(stock), mesh)
        for layer in model.model.layers:
            fully_shard(layer.mlp.experts, mesh=mesh["cp"])
        fully_shard(model, mesh=mesh_of(all=4))
        tokens = TOKENS[mesh["ep"].get_local_rank()]
        model(**hf.shard_batch({"input_ids": tokens, "labels": tokens, "use_cache": False}, mesh)).loss.backward()
        return {name: parameter.grad.full_tensor() for name, parameter in model.named_parameters()}

    found = simulate(program, "h100-8", ranks=4).returns[0]
    stock(TOKENS[:2, 0], labels=TOKENS[:2, 0]).loss.backward()
    torch.testing.assert_close(
        found, {name: each.grad for name, each in stock.named_parameters()}, rtol=1e-4, atol=1e-5
    )


def load_another(folder):
    with torch.device("meta"):
        model = build(num_hidden_layers=3)
    hf.load(hf.parallelize(model, mesh_of(ep=2)), folder)


def step_an_older_optimizer(_):
    optimizer = torch.optim.SGD((model := build()).parameters())
    hf.parallelize(model, mesh_of(ep=2))(TOKENS[0], labels=TOKENS[0]).loss.backward()
    optimizer.step()


def switch_the_experts_back(_):
    (model := hf.parallelize(build(), mesh_of(ep=2))).set_experts_implementation("eager")
    model(TOKENS[0])


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda _: hf.parallelize(build(), mesh_of(dp=2)), "needs a dimension named 'ep' or 'cp'"),
        (lambda _: hf.parallelize(build(num_experts=3), mesh_of(ep=2)), "2 ranks do not divide"),
        (lambda _: hf.parallelize(hf.parallelize(build(), mesh_of(ep=2)), mesh_of(ep=2)), "sharded already"),
        (lambda _: hf.parallelize(build("llama"), mesh_of(ep=2)), "has no experts"),
        (lambda folder: hf.save(hf.parallelize(build(), mesh_of(ep=2)), folder / "config.json"), "could not save"),
        (load_another, "has no model.layers.2"),
        (step_an_older_optimizer, r"holds a model\.layers\.0\.mlp\.experts\.gate_up_proj .* make the optimizer after"),
        (switch_the_experts_back, "which 'eager' cannot run"),
        (lambda _: DistributedDataParallel(hf.parallelize(build(), mesh_of(ep=2))), "call sparsemesh.hf.fully_shard"),
    ],
)
def test_a_mistake_is_named(program, message, tmp_path):
    build().save_pretrained(tmp_path)
    with pytest.raises(RankError, match=message):
        simulate(lambda: program(tmp_path), "h100-8", ranks=2)
