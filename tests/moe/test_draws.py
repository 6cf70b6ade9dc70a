"""The accuracy rule over many small draws, where the worst row is a matter of chance."""

from dataclasses import replace

import pytest
import torch
from moe_cases import assert_accurate, make_case

from sparsemesh import MoEConfig
from sparsemesh.moe import reference
from sparsemesh.moe.menu import BACKWARD, FORWARD
from sparsemesh.tools.check.accuracy import inaccuracy

ULP = torch.finfo(torch.bfloat16).eps


def count_unlucky(draws, *sizes, config=None, **options):
    """Hold each draw to the rule. Return how many of their results needed its slack."""
    unlucky = 0
    for seed in range(draws):
        case = make_case(*sizes, dtype=torch.bfloat16, seed=seed, **options)
        if seed % 2:
            case.tensors["weights"] = case.tensors["weights"].float()
        results = case.run(config=config), case.run(reference.fused_moe), case.double().run(reference.fused_moe)
        assert_accurate(*results, row_slack=ULP)
        unlucky += sum(inaccuracy(name, *(each[name] for each in results)) is not None for name in results[0])
    return unlucky


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_the_rule_holds_in_every_draw_and_a_few_need_its_slack(plain_cpu, one_thread):
    """The plain path rounds the same intermediates to bfloat16 as the Hopper kernels do."""
    assert 0 < count_unlucky(400, 128, 32, 16, 2, 1, device="cpu") <= 20


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0), reason="not sm_90")
@pytest.mark.parametrize("kernels", ["hopper", "largest-triton-tiles"])
def test_the_rule_holds_in_every_draw_on_the_kernels_that_round_most(kernels):
    halves = (op.configs["hopper-2x128"] for op in (FORWARD, BACKWARD))
    config = MoEConfig(*(half if kernels == "hopper" else replace(half, hopper=None) for half in halves))
    assert count_unlucky(1000, 256, 64, 48, 2, 1, config=config) <= 50


def test_the_slack_does_not_hide_a_row_that_is_three_percent_off(plain_cpu):
    case = make_case(dtype=torch.bfloat16, device="cpu")
    ours, plain, truth = (
        each["weights"] for each in (case.run(), *(c.run(reference.fused_moe) for c in (case, case.double())))
    )
    ours[truth.norm(dim=1).argmax()] *= 1.03
    assert inaccuracy("weights", ours, plain, truth, row_slack=ULP) is not None
