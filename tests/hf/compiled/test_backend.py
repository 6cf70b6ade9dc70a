"""Backward takes forward's choices, and does not make them again."""

import shutil
from functools import partial
from unittest import mock

import pytest
import torch
from adapted import adapt, assert_match, base, results
from moe_cases import KERNEL_DEVICE
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import BackendCompilerFailed
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.decomposition import select_decomp_table

from sparsemesh.hf import patch
from sparsemesh.hf.compiled import backend
from sparsemesh.hf.compiled.partitioners import CannotRecomputeError, KeepChoices, KeepOnlyChoices

pytestmark = pytest.mark.newest_only


def route(scores):
    """Backward needs the scores anyway, so a partitioner gains by choosing again."""
    return scores.sin().gather(1, scores.argmax(1, keepdim=True)) * (scores > 0.5)


def choices_in_backward(partition):
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return lambda *arguments: graph(*arguments)

    compiler = aot_autograd(fw_compiler=keep, partition_fn=partition, decompositions=select_decomp_table())
    torch.compile(route, backend=compiler)(torch.rand(8, 4, requires_grad=True)).sum().backward()
    return {str(node.target) for node in graphs[-1].graph.nodes} & {"aten.argmax.default", "aten.gt.Scalar"}


@pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")
def test_the_choices_that_torch_would_recompute_are_saved():
    assert choices_in_backward(min_cut_rematerialization_partition)
    assert not choices_in_backward(KeepChoices())


def recomputing(graphs):
    """Our backend without Inductor's kernels, which take a minute."""

    def keep(graph, inputs):
        graphs.append(graph)
        return make_boxed_func(graph)

    compiler = aot_autograd(fw_compiler=keep, partition_fn=KeepOnlyChoices(), decompositions=select_decomp_table())
    return lambda graph, inputs, *_: compiler(graph, inputs)


def targets(graph):
    return " ".join(str(node.target) for node in graph.graph.nodes)


@pytest.mark.usefixtures("plain_cpu")
@pytest.mark.filterwarnings("error:sparsemesh")
def test_a_checkpointed_layer_saves_only_its_choices_and_gives_stocks_gradients(monkeypatch):
    monkeypatch.setattr(backend, "lower", recomputing(graphs := []))
    stock, ours = (adapt(base(), target_modules=["q_proj", "v_proj"]).train() for _ in range(2))
    patch(ours, compile=True).gradient_checkpointing_enable({"use_reentrant": False})
    tokens = torch.randint(3, 30, (2, 9), generator=torch.Generator().manual_seed(0))
    assert_match(results(ours, tokens), results(stock, tokens))
    forward, backward = graphs
    _, _, *saved = (node for node in forward.graph.output_node().all_input_nodes if node.op != "placeholder")
    tensors = [node for node in saved if isinstance(node.meta["val"], torch.Tensor)]
    assert {node.args[0].target for node in tensors} == {torch.ops.aten.topk.default}
    assert "moe_recompute" in targets(backward)
    assert not any(name in targets(backward) for name in ("topk", "moe_forward"))


@pytest.mark.gpu
def test_dropout_is_recomputed_from_its_seed():
    x, lower = torch.rand(64, 64, device=KERNEL_DEVICE, requires_grad=True), partial(backend.lower, recomputes=True)
    out = torch.compile(lambda x: torch.dropout(x, 0.5, True) ** 2, backend=lower, dynamic=True)(x)
    out.sum().backward()
    torch.testing.assert_close(x.grad * x, 2 * out)
    assert 0.4 < (out == 0).float().mean() < 0.6


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_a_convolutions_backward_serves_every_length():
    lower = mock.Mock(wraps=backend.lower, __name__="lower")
    convolve = torch.compile(lambda x: torch.conv1d(x, weight, groups=4), backend=lower, dynamic=True)
    weight = torch.rand(4, 1, 3)
    for length in (7, 9):
        convolve(torch.rand(2, 4, length, requires_grad=True)).sum().backward()
    lower.assert_called_once()


@torch.library.custom_op("tests::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


noisy.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    "layer",
    [lambda x: x * ((x @ x.mT) > 1).sum(-1, keepdim=True), lambda x: x * noisy(x.detach()), lambda x: x * x.argsort()],
    ids=["a mask of all pairs", "another library's operator", "wide indices"],
)
def test_a_layer_that_would_save_much_is_left_to_a_checkpoint(layer):
    torch._dynamo.mark_dynamic(x := torch.rand(2, 4, 64, requires_grad=True), 1)
    with pytest.raises(BackendCompilerFailed, match=CannotRecomputeError.__name__):
        torch.compile(layer, backend=recomputing([]))(x)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:sparsemesh")
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_inductor_gives_stocks_gradients(is_reentrant):
    stock, ours = (adapt(base(), target_modules="all-linear").to(KERNEL_DEVICE).train() for _ in range(2))
    patch(ours, compile=True).gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    for length in (32, 19):
        tokens = torch.randint(3, 30, (2, length), generator=torch.Generator().manual_seed(0)).to(KERNEL_DEVICE)
        assert_match(results(ours, tokens), results(stock, tokens), tolerance=1e-3)
