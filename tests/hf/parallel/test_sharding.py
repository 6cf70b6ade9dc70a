"""`fully_shard`, `clip_grad_norm_` and `pool_router_loss` on simulated ranks, against stock on one device."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from spread_models import mesh_of
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from transformers import AutoConfig, AutoModelForCausalLM

from sparsemesh import hf, simulate

pytestmark = pytest.mark.usefixtures("plain_cpu")

SIZES = {
    "vocab_size": 50, "hidden_size": 16, "moe_intermediate_size": 8, "intermediate_size": 8, "num_hidden_layers": 2,
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "num_local_experts": 2,
    "num_experts_per_tok": 1, "initializer_range": 0.3, "router_aux_loss_coef": 1.0, "output_router_logits": True,
}  # fmt: skip
TOKENS = torch.randint(50, (4, 10), generator=torch.Generator().manual_seed(0))


def build(model_type="qwen3_moe", **sizes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SIZES | sizes)
    return AutoModelForCausalLM.from_config(config, experts_implementation="eager")


@pytest.mark.parametrize("sizes", [{"ep": 2}, {"ep": 2, "cp": 2}], ids=str)
@pytest.mark.newest_only
def test_the_clipped_gradients_are_one_devices(sizes):
    stock, ranks, cp = build(), math.prod(sizes.values()), sizes.get("cp", 1)

    def program():
        model, mesh = copy.deepcopy(stock), mesh_of(**sizes)
        if "ep" in sizes:
            hf.parallelize(model, mesh)
        model.gradient_checkpointing_enable()
        hf.pool_router_loss(hf.fully_shard(model, mesh, mp_policy=MixedPrecisionPolicy(torch.float64)), mesh)
        tokens = TOKENS.chunk(ranks // cp)[dist.get_rank() // cp]
        batch = {"input_ids": tokens, "labels": tokens, "use_cache": False}
        (loss := model(**(hf.shard_batch(batch, mesh) if cp > 1 else batch)).loss).backward()
        norm = hf.clip_grad_norm_(model.parameters(), 0.5)
        held = model.model.layers[0].mlp.experts.down_proj
        assert held.to_local().numel() == held.numel() / ranks
        return loss.item(), norm, {name: each.grad.full_tensor() for name, each in model.named_parameters()}

    result = simulate(program, "h100-8", ranks=ranks)
    losses, norms, grads = zip(*result.returns, strict=True)
    # Up to the clipping, FSDP2 gathers the root once, and each layer and its experts once in each direction.
    own = [op.op for op in result.op_log if op.rank == 0 and op.bytes > 1000]
    assert own[: own.index("_foreach_norm")].count("all_gather") == (9 if cp > 1 else 5)
    (loss := stock(TOKENS, labels=TOKENS).loss).backward()
    norm = torch.nn.utils.clip_grad_norm_(stock.parameters(), 0.5)
    assert norm > 1
    assert sum(losses) / ranks == pytest.approx(loss.item(), rel=1e-6)
    torch.testing.assert_close(norms, (norm,) * ranks)
    torch.testing.assert_close(grads[-1], {name: each.grad for name, each in stock.named_parameters()})


def test_the_pooled_router_loss_leaves_out_padding_and_the_unpooled_one_differs():
    stock, mask = build(), (torch.arange(10) < torch.tensor([[10], [9], [2], [4]])).long()

    def program():
        model, own = copy.deepcopy(stock), (each.chunk(2)[dist.get_rank()] for each in (TOKENS, mask))
        tokens, kept = own
        return model(tokens, kept).aux_loss.item(), hf.pool_router_loss(model)(tokens, kept).aux_loss.item()

    apart, pooled = torch.tensor(simulate(program, "h100-8", ranks=2).returns).mean(0).tolist()
    assert pooled == pytest.approx(stock(TOKENS, mask).aux_loss.item(), rel=1e-6)
    assert apart != pytest.approx(pooled, rel=1e-3)


@pytest.mark.parametrize("sizes", [{"ep": 2}, pytest.param({"cp": 2, "ep": 2}, marks=pytest.mark.newest_only)], ids=str)
@pytest.mark.parametrize("is_counted", [True, False], ids=["with num_items_in_batch", "without"])
def test_a_rank_that_has_only_padding_adds_nothing_to_a_copy_of_the_pooled_model(sizes, is_counted):
    stock, tokens, mask = build(), TOKENS[:2], (torch.arange(10) < torch.tensor([[7], [0]])).long()
    whole = {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}

    def program():
        mesh = mesh_of(**sizes)
        pooled = hf.pool_router_loss(hf.parallelize(copy.deepcopy(stock), mesh), mesh)
        model = hf.fully_shard(copy.deepcopy(pooled), mesh)
        batch = {name: each[mesh["ep"].get_local_rank(), None] for name, each in whole.items()}
        batch |= {"num_items_in_batch": 6 / 2} if is_counted else {}
        (loss := model(**hf.shard_batch(batch, mesh) if "cp" in sizes else batch).loss).backward()
        return loss.item(), {name: each.grad.full_tensor() for name, each in model.named_parameters()}

    losses, grads = zip(*simulate(program, "h100-8", ranks=2 * len(sizes)).returns, strict=True)
    # Left to take its own mean, the one rank that has labels counts for half.
    (loss := stock(**whole, num_items_in_batch=6 if is_counted else 12).loss).backward()
    assert sum(losses) / len(losses) == pytest.approx(loss.item(), rel=1e-5)
    expected = {name: each.grad for name, each in stock.named_parameters()}
    torch.testing.assert_close(grads[0], expected, rtol=1e-4, atol=1e-5)


def test_a_refusal_names_the_cause_and_leaves_the_model_as_it_was():
    def program():
        mesh, model = mesh_of(cp=3, ep=1), build("gpt_oss")
        model.config.attn_logit_softcapping, before = 30.0, dict(model.named_parameters())
        mixed = build()
        mixed.model.layers[1].mlp.gate.double()
        refusals = {
            r"layers\.1\.mlp\.gate\.weight in torch\.float64": lambda: hf.fully_shard(mixed, mesh["cp"]),
            "capped scores": lambda: hf.parallelize(model, mesh),
            "call parallelize first": lambda: hf.fully_shard(model, mesh),
            "do not divide in any dimension": lambda: hf.fully_shard(hf.parallelize(build(), mesh), mesh),
            "over another mesh": lambda: hf.fully_shard(hf.parallelize(build(), mesh), mesh["cp"]),
            "under FSDP2 already": lambda: hf.fully_shard(hf.fully_shard(build(), mesh["cp"]), mesh["cp"]),
            "no load-balancing loss": lambda: hf.pool_router_loss(model.model),
            "pooled already": lambda: hf.pool_router_loss(hf.pool_router_loss(build())),
            "max_norm must be positive": lambda: hf.clip_grad_norm_(model.parameters(), -1),
        }
        for message, attempt in refusals.items():
            with pytest.raises(ValueError, match=message):
                attempt()
        assert all(each is before[name] for name, each in model.named_parameters())
        assert model.config._experts_implementation == "eager"
        mixed.model.layers[1].mlp.gate.requires_grad_(False)
        assert isinstance(hf.fully_shard(mixed, mesh["cp"]), FSDPModule)

    simulate(program, "h100-8", ranks=3)
