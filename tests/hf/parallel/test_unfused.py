"""Experts that run unfused, spread over ranks on gloo, against stock transformers on one device."""

import copy
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from families import tiny
from forked import needs_fork, torchrun
from peft import LoraConfig, get_peft_model
from spread_models import assert_close, assert_same_bits, empty_like, gradients, mesh_of, spread, tensors_of
from torch.distributed.tensor import DTensor

from sparsemesh import hf
from sparsemesh.hf.experts import gates
from sparsemesh.hf.experts.forward import experts_of

pytestmark = [needs_fork, pytest.mark.usefixtures("plain_cpu"), pytest.mark.filterwarnings("ignore:sparsemesh")]
TOKENS = torch.randint(3, 30, (4, 12), generator=torch.Generator().manual_seed(0))


def on_ranks(count, program, *arguments):
    torchrun(count, _in_group, program, *arguments)


def _in_group(program, *arguments):
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    program(*arguments)
    dist.destroy_process_group()


def with_prelu(**settings):
    """Its gate has one parameter, which all experts share."""
    return tiny("mixtral", hidden_act="prelu", **settings)


def with_biases():
    """Transposed and interleaved too. The probe does not take a limit that is a tensor."""
    model = tiny("gpt_oss")
    for module in experts_of(model):
        module.limit = torch.tensor(2.0)
    return model


def _train(stocks, folder):
    mesh, rank = mesh_of("cpu", dp=2, ep=2), dist.get_rank()
    for (name, (stock, loss)), is_reentrant in zip(stocks.items(), (True, False), strict=True):
        hf.load(model := spread(empty_like(stock), mesh), folder / name)
        model.train().gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        (own := model(TOKENS[rank, None], labels=TOKENS[rank, None], use_cache=False).loss).backward()
        dist.all_reduce(own := own.detach() / 4)
        assert float(own) == pytest.approx(loss, rel=1e-5)
        assert_close(gradients(model), expected := gradients(stock))
        norm = torch.nn.utils.get_total_norm(expected.values())
        torch.testing.assert_close(hf.clip_grad_norm_(model.parameters(), 1), norm, rtol=1e-4, atol=0)
        hf.save(model, folder / f"{name}-saved")


@pytest.mark.newest_only
def test_a_norm_after_each_expert_trains_under_fsdp2_and_checkpointing(tmp_path, monkeypatch):
    """Ergo's has a row for each expert. Muse Spark's experts share theirs."""
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")
    stocks = {}
    for name in ("ergo", "muse_spark"):
        (stock := tiny(name)).save_pretrained(tmp_path / name)
        (loss := stock.train()(TOKENS, labels=TOKENS, use_cache=False).loss).backward()
        assert any("post_expert_norm" in each and grad.any() for each, grad in gradients(stock).items())
        stocks[name] = stock, loss.item()
    on_ranks(4, _train, stocks, tmp_path)
    for name, (stock, _) in stocks.items():
        assert_same_bits(tensors_of(type(stock).from_pretrained(tmp_path / f"{name}-saved")), tensors_of(stock), name)


ROUTINGS = {
    "a rank without tokens": ([[0, 3], [2, 1], [3, 2]], []),
    "a rank without rows": ([[0, 1]], [[1, 0], [0, 1]]),
    "experts without rows, and slots without an expert": ([[3, 4], [0, 3]], [[4, 4], [4, 0]]),
    "no tokens at all": ([], []),
}


def _routed(choices, width):
    """Each rank's tokens, indices and weights."""
    generator = torch.Generator().manual_seed(0)
    indices = [torch.tensor(each, dtype=torch.int64).view(-1, 2) for each in choices]
    return [
        (torch.randn(len(each), width, generator=generator), each, torch.rand(each.shape, generator=generator))
        for each in indices
    ]


def _results(experts, x, indices, weights, needs_x=True):
    experts.zero_grad()
    x, weights = x.clone().requires_grad_(needs_x), weights.clone().requires_grad_()
    (out := experts(x, indices, weights)).square().sum().backward()
    return {"out": out.detach(), "weights": weights.grad} | ({"x": x.grad} if needs_x else {})


def _take_any_routing(stocks):
    mesh, rank = mesh_of("cpu", ep=2), dist.get_rank()
    for stock, needs_x in stocks:
        theirs, ours = (experts_of(each)[0] for each in (stock, hf.parallelize(copy.deepcopy(stock), mesh)))
        assert ours.down_proj.to_local().shape[0] == 2
        for choices in ROUTINGS.values():
            routed = _routed([*choices, [[0, 1]]], stock.config.hidden_size)
            found = _results(ours, *routed[rank], needs_x)
            # Stock takes no empty batch, so it gets one more token. That one and slots without an expert weigh 0.
            x, indices, weights = (torch.cat(each) for each in zip(*routed, strict=True))
            is_used = (indices < 4).index_fill(0, torch.tensor(len(x) - 1), False)
            whole = _results(theirs, x, indices % 4, weights * is_used, needs_x)
            whole["weights"] *= is_used
            first = len(choices[0]) * rank
            assert_close(found, {name: each[first : first + len(choices[rank])] for name, each in whole.items()})
            assert_close(gradients(ours), {name: each / 2 for name, each in gradients(theirs).items()})


def test_any_routing_gives_one_devices_results():
    frozen = with_prelu(intermediate_size=7)  # Which no grouped GEMM takes.
    experts_of(frozen)[0].gate_up_proj.requires_grad_(False)
    on_ranks(2, _take_any_routing, [(with_prelu(), True), (with_biases(), True), (frozen, False)])


def _make_mistakes(stock):
    experts, rank = experts_of(hf.parallelize(stock, mesh_of("cpu", ep=2)))[0], dist.get_rank()
    x, indices, weights = _routed([[[0, 3]]], stock.config.hidden_size)[0]
    with pytest.raises(ValueError, match=r"disagree on x\.requires_grad"):
        experts(x.clone().requires_grad_(rank == 1), indices, weights)
    with pytest.raises(ValueError, match="take hidden_states" if rank else "rank 1 of the group refused"):
        experts(x[:, rank:], indices, weights)
    experts.act_fn.weight.requires_grad_(rank == 1)
    with pytest.raises(ValueError, match="disagree on the parameters that need a gradient"):
        experts(x, indices, weights)
    experts.act_fn.weight.requires_grad_()
    outs = [experts(x, indices, weights).sum() for _ in range(2)]
    with pytest.raises(RuntimeError, match="in the backward of forward"):
        outs[rank].backward()
    assert gradients(experts) == {}
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(experts(x, indices, weights).sum(), experts.act_fn.weight, create_graph=True)


def test_ranks_that_disagree_or_cross_their_backwards_all_raise():
    on_ranks(2, _make_mistakes, with_prelu())


def _be_refused(stock):
    mesh, lora = mesh_of("cpu", ep=2), {"r": 2, "target_modules": [], "target_parameters": ["experts.down_proj"]}
    adapted = get_peft_model(copy.deepcopy(stock), LoraConfig(**lora))
    with pytest.raises(ValueError, match="they run unfused"):
        hf.parallelize(adapted, mesh)
    with pytest.raises(ValueError, match="they run unfused"):
        get_peft_model(hf.parallelize(copy.deepcopy(stock), mesh), LoraConfig(**lora))
    with pytest.raises(ValueError, match="transport='symmetric' cannot take"):
        hf.parallelize(stock, mesh, transport="symmetric", max_tokens=8)
    gates._OTHER_OPTIONS, experts_of(stock)[0].doubles = (("doubles", False),), True
    with pytest.raises(ValueError, match="MixtralExperts sets doubles"):
        hf.parallelize(stock, mesh)
    assert not any(isinstance(each, DTensor) for model in (stock, adapted) for each in model.parameters())


def test_what_cannot_be_right_is_refused():
    on_ranks(2, _be_refused, with_prelu())
