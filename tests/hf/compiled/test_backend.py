"""Backward takes forward's choices, and does not make them again."""

import pytest
import torch
from adapted import adapt, assert_match, base, results
from moe_cases import KERNEL_DEVICE
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.decomposition import select_decomp_table

from sparsemesh.hf import patch
from sparsemesh.hf.compiled import backend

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
    assert not choices_in_backward(backend.KeepChoices())


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:sparsemesh")
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_inductor_gives_stocks_gradients(is_reentrant):
    stock, ours = (adapt(base(), target_modules="all-linear").to(KERNEL_DEVICE).train() for _ in range(2))
    patch(ours, compile=True).gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    for length in (32, 19):
        tokens = torch.randint(3, 30, (2, length), generator=torch.Generator().manual_seed(0)).to(KERNEL_DEVICE)
        assert_match(results(ours, tokens), results(stock, tokens), tolerance=1e-3)
