"""Context-parallel models, on the simulator, against the same models on one device."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers.masking_utils import create_causal_mask

import sparsemesh
from sparsemesh.hf import parallelize, shard_batch

pytestmark = pytest.mark.usefixtures("plain_cpu")
LENGTH = 29
SIZES = {
    **{"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2},
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "router_aux_loss_coef": 1.0}
HYBRID = MOE | {"layer_types": ["linear_attention", "full_attention"], "shared_expert_intermediate_size": 16}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 4}
PACKED = {"position_ids": torch.cat([torch.arange(length) for length in (3, 19, 7)]).expand(2, -1)}

REAL = torch.arange(LENGTH) < torch.tensor([[LENGTH - 2], [14]])


def _model(family="Llama", head="ForCausalLM", **options):
    torch.manual_seed(0)
    return getattr(transformers, family + head)(getattr(transformers, f"{family}Config")(**SIZES | options))


def _batch(rows=2):
    tokens = torch.randint(1, 50, (rows, LENGTH), generator=torch.Generator().manual_seed(1))
    return {"input_ids": tokens, "labels": tokens.masked_fill(torch.arange(LENGTH) < 11, -100), "use_cache": False}


def _padded(**extra):
    return {"attention_mask": REAL.long(), "labels": _batch()["labels"].masked_fill(~REAL, -100)} | extra


def _step(model, batch):
    (loss := model(**batch).loss).backward()
    return {"loss": loss.detach()} | {name: weight.grad for name, weight in model.named_parameters()}


def _mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("cp",))


@pytest.mark.parametrize(
    ("family", "options", "extra"),
    [
        ("Llama", {}, {"attention_mask": torch.ones(2, LENGTH, dtype=torch.int64)}),
        ("Llama", {}, PACKED | {"num_items_in_batch": 77}),
        ("Llama", {}, _padded(position_ids=(torch.arange(LENGTH) + 40 * (torch.arange(LENGTH) > 12))[None])),
        ("Qwen3Moe", MOE | {"output_router_logits": True}, {}),
        ("Mistral", {"sliding_window": 6}, PACKED),
        ("Qwen3", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}, {}),
        ("Qwen3Moe", MOE | {"output_router_logits": True}, _padded()),
        ("Llama", {}, _padded(position_ids=(REAL.cumsum(1) - 1).masked_fill(~REAL, 1))),
        ("Qwen3Next", HYBRID | {"output_router_logits": True}, _padded()),
    ],
    ids=[
        "llama",
        "packed",
        "a gap in the positions",
        "qwen3-moe",
        "window and packed",
        "a window in one layer",
        "padded",
        "padded positions",
        "linear attention",
    ],
)
def test_the_mean_of_the_ranks_loss_and_gradients_is_one_devices(family, options, extra):
    stock, batch = _model(family, **options), _batch() | extra

    def program():
        model = parallelize(copy.deepcopy(stock), mesh := _mesh())
        model.gradient_checkpointing_enable()
        return _step(model, shard_batch(batch, mesh))

    ranks = sparsemesh.simulate(program, "h100-8", ranks=3).returns
    means = {name: sum(rank[name] for rank in ranks) / 3 for name in ranks[0]}
    torch.testing.assert_close(means, _step(stock, batch), rtol=1e-4, atol=2e-6)


@pytest.mark.newest_only
def test_fsdp2_over_data_and_context_gives_one_devices_gradients():
    stock, batch = _model(), _batch()

    def program():
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "cp"))
        model = parallelize(copy.deepcopy(stock), mesh)
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.float64))
        row = mesh["dp"].get_local_rank()
        grads = _step(model, shard_batch({name: batch[name][row, None] for name in ("input_ids", "labels")}, mesh))
        return {name: grad.full_tensor() for name, grad in grads.items() if name != "loss"}

    ours, theirs = sparsemesh.simulate(program, "h100-8", ranks=4).returns[0], _step(stock, batch)
    torch.testing.assert_close(ours | {"loss": theirs["loss"]}, theirs, rtol=1e-4, atol=2e-6)


def test_a_batch_of_the_flattening_collator_keeps_its_documents():
    documents = [{"input_ids": list(range(1, length))} for length in (4, 9, 6)]
    batch = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(documents)

    def program():
        own = shard_batch(batch)
        plan = own["sequence_plan"]
        assert torch.equal(own["position_ids"][0], plan.positions)
        return plan.unshard(own["shift_labels"], 1)[0].tolist(), own["num_items_in_batch"]

    targets = [token for each in documents for token in (*each["input_ids"][1:], -100)]
    assert sparsemesh.simulate(program, "h100-8", ranks=2).returns == [(targets, 13 / 2)] * 2


def _run(model, mesh, **extra):
    return parallelize(model, mesh)(**shard_batch(_batch(), mesh) | extra)


def _custom_mask(mesh):
    config = parallelize(_model(), mesh).config
    create_causal_mask(config, torch.zeros(1, 4, 32), None, None, or_mask_function=lambda b, h, q, k: k == 0)


def _switch_attention(mesh):
    (model := parallelize(_model(), mesh)).set_attn_implementation("sdpa")
    model(**shard_batch(_batch(), mesh))


def _replace_linear_attention(mesh):
    model = parallelize(_model("Qwen3Next", **HYBRID), mesh)
    model.model.layers[0].linear_attn.forward = lambda hidden_states, **_: hidden_states
    model(**shard_batch(_batch(), mesh))


HOLED = torch.arange(LENGTH).expand(2, -1) > 0
DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}
REFUSALS = {
    "attention_mask hides tokens": lambda mesh: shard_batch(_batch() | {"attention_mask": HOLED}, mesh),
    "labels has targets on tokens": lambda mesh: shard_batch(_batch() | {"attention_mask": REAL}, mesh),
    r"must be a tensor of \[2, 29\]": lambda mesh: shard_batch(_batch() | {"attention_mask": REAL[:, None]}, mesh),
    "no dimension named 'cp'": lambda _: shard_batch(_batch(), init_device_mesh("cpu", (2,), mesh_dim_names=("ep",))),
    "only a context-parallel model": lambda mesh: _model()(**shard_batch(_batch(), mesh)),
    "attention was then changed to 'sdpa'": _switch_attention,
    "give it to shard_batch": lambda mesh: _run(_model(), mesh, attention_mask=torch.zeros(2, 1, 15, 15)),
    "more than causal with a window": _custom_mask,
    "no dropout": lambda mesh: _run(_model(attention_dropout=0.1), mesh),
    "capped scores": lambda mesh: _run(_model("Gemma2"), mesh),
    "cannot honour position_bias": lambda mesh: _run(_model(), mesh, position_bias=torch.zeros(1)),
    "dynamic RoPE": lambda mesh: parallelize(_model(**DYNAMIC), mesh),
    "ran without transformers' causal_conv1d_fn": _replace_linear_attention,
    "its head is not": lambda mesh: parallelize(_model(head="ForSequenceClassification"), mesh),
    "context-parallel already": lambda mesh: parallelize(parallelize(_model(), mesh), mesh),
    "keeps no KV cache": lambda mesh: _run(_model(), mesh, use_cache=True),
    "labels cannot be shifted": lambda mesh: parallelize(_model(), mesh)(**_batch()),
    "needs sequence_plan": lambda mesh: parallelize(_model(), mesh)(_batch()["input_ids"]),
    "how to shard token_type_ids": lambda mesh: shard_batch(_batch() | {"token_type_ids": HOLED}, mesh),
    "each row differently": lambda mesh: shard_batch(_batch() | {"position_ids": _batch()["input_ids"] % 2}, mesh),
    "each needs one": lambda mesh: shard_batch({"input_ids": torch.ones(1, 1, dtype=torch.int64)}, mesh),
}


def test_what_cannot_be_honoured_is_refused():
    def program():
        mesh = _mesh()
        for message, attempt in REFUSALS.items():
            with pytest.raises(ValueError, match=message):
                attempt(mesh)

    assert not [op for op in sparsemesh.simulate(program, "h100-8", ranks=2).op_log if op.op == "send"]


def _changed(name, column):
    batch = _batch()
    batch[name] = batch[name].clone()
    batch[name][1, column] += 1
    return batch


@pytest.mark.parametrize("is_first", [True, False], ids=["at once", "later"])
@pytest.mark.parametrize(
    "other",
    [
        {"input_ids": _batch()["input_ids"][:, :20]},
        _changed("input_ids", 0),
        _changed("labels", 20),
        _batch() | {"input_ids": _batch()["input_ids"].flip(0)},
    ],
    ids=["the length", "one token", "one label", "the rows' order"],
)
@pytest.mark.newest_only
def test_ranks_with_different_batches_are_all_refused(other, is_first):
    def program():
        model = parallelize(_model(), mesh := _mesh())
        if not is_first:
            model(**shard_batch(_batch(), mesh))
        with pytest.raises(ValueError, match=r"ranks 0 and 2 of `cp` gave shard_batch different batches"):
            model(**shard_batch(other if dist.get_rank() == 2 else _batch(), mesh))
        return model(**shard_batch(_batch(), mesh)).loss.item()

    losses = sparsemesh.simulate(program, "h100-8", ranks=3).returns
    assert sum(losses) / 3 == pytest.approx(_model()(**_batch()).loss.item(), rel=1e-5)


def test_another_model_of_the_same_config_stays_stock():
    model = _model()
    other = type(model)(model.config)
    sparsemesh.simulate(lambda: parallelize(model, _mesh()), "h100-8", ranks=1)
    assert (model.config._attn_implementation, other.config._attn_implementation) == ("sparsemesh_ring", "sdpa")
