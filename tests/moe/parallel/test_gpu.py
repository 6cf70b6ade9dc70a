"""`ExpertParallel` on one GPU: as processes, which take turns on it, and as streams, which race."""

from dataclasses import replace
from functools import partial

import experts_ranks
import pytest
import torch
from racing import race
from transformers import AutoConfig, AutoModelForCausalLM

from sparsemesh.core.launch import plan_job, run_ranks
from sparsemesh.tools.check.gate import Outcome, Planted
from sparsemesh.tools.moe.cases import Layer
from sparsemesh.tools.moe.parallel.shared_gpu import shared_gpu_worker
from sparsemesh.tools.moe.parallel.spread import Scenario
from sparsemesh.tools.moe.parallel.transports import scenarios

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0), reason="not sm_90"),
]

GPU = torch.device("cuda", 0)
# The layer of `check moe`, whose binaries it shares. An expert has rows enough for the configs that training takes.
USUAL, *_, ADAPTED = scenarios(on_gpu=True)


@pytest.fixture(scope="module")
def worker():
    with shared_gpu_worker(300, GPU) as found:
        yield found


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_ranks_as_streams_keep_their_bits_through_500_delays(worker, ranks):
    assert worker.call(race, replace(USUAL, is_ragged=ranks == 4), ranks, 500, 3, GPU) is None


@pytest.mark.parametrize(
    ("ranks", "waves", "scenario"),
    [
        (1, None, USUAL),
        (4, 1, replace(USUAL, hosts="the last")),
        (2, 2, Scenario(Layer(264, 136, 4, 2, torch.float32, bias=True), 300)),
        (2, 2, Scenario(Layer(264, 136, 4, 2, torch.float16, pair=True), 300)),
        (4, 2, Scenario(Layer(264, 136, 16, 2), 60)),
    ],
    ids=["one-rank", "one-wave", "float32", "float16", "few-rows"],
)
def test_other_layers_as_streams(worker, ranks, waves, scenario):
    assert worker.call(race, scenario, ranks, 10, waves, GPU) is None


@pytest.mark.parametrize(
    ("ranks", "waves", "scenario"),
    [
        (4, 3, ADAPTED),
        (2, 1, replace(ADAPTED, is_ragged=False, hosts="the last")),
        (2, 2, Scenario(Layer(264, 136, 4, 2, torch.float16, pair=True, ranks=(16, 0)), 300)),
    ],
    ids=["ragged", "one-wave", "float16"],
)
def test_lora_as_streams(worker, ranks, waves, scenario):
    assert worker.call(race, scenario, ranks, 20, waves, GPU) is None


def test_lora_in_a_graph_and_compiled_in_two_processes():
    for (found,) in told(experts_ranks.lora_on_two_gpus, 2):
        assert found.pop("waits") == {"symmetric": 0, "collectives": 2}
        assert found == dict.fromkeys(("graph", "compiled symmetric", "compiled collectives"), True)


@pytest.mark.parametrize("kernel", ["fetch", "collect"])
def test_a_missing_wait_is_caught(worker, kernel, tmp_path):
    assert worker.call(experts_ranks.race_without_a_wait, kernel, tmp_path / "kernels", USUAL, GPU) is not None


def told(body, ranks):
    with run_ranks(plan_job("nccl", ranks, 240), body) as outcome:
        assert outcome.fault is None, outcome.fault.message
        return outcome.told


def test_four_processes_on_nccl_and_on_symmetric_memory():
    found = told(experts_ranks.check_on_gpu, 4)[0]
    assert [item for item in found if isinstance(item, str)] == []
    assert [item.caught for item in found if isinstance(item, Planted)] == [True] * 6
    assert [item.finding for item in found if isinstance(item, Outcome)] == [None] * 13


def test_qlora_on_collectives_in_two_processes():
    layer = Layer(256, 128, 4, 2, bias=True, format="mxfp4", ranks=(8, 8))
    assert told(partial(experts_ranks.padded_and_replayed, layer, 601), 2) == [[None], [None]]


def test_a_pools_life_graphs_and_compiling_in_two_processes():
    for (found,) in told(experts_ranks.on_two_gpus, 2):
        experts_ranks.assert_lived(found)
        assert (found["graph"], found["waits"]) == (True, {"symmetric": 0, "collectives": 2})
        assert found["autocast"] is None
    assert "did not answer in 2 s" in found["late"]


def test_failures_spare_the_weights_and_first_calls_in_a_graph_in_two_processes():
    stepped = (False, False, 0, False)  # It raised, `check` raised, the flag, and the weights are as they were.
    for crossed, collapsed, first in told(experts_ranks.failing_on_two_gpus, 2):
        assert "the same forwards and backwards" in crossed["crossed"]
        assert collapsed["eager steps"] == [stepped, (True, True, 1, True), stepped]
        assert collapsed["replayed steps"] == [stepped, (False, True, 1, True), stepped]
        assert "which a CUDA graph cannot" in first["refusals"][0]
        assert "call it, or .reserve(), before" in first["refusals"][1]
        assert first["reserved"] is True, first["reserved"]


def test_a_model_beside_fsdp2_takes_the_stock_step_on_symmetric_memory(tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 64, "moe_intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts": 4, "num_experts_per_tok": 2}
    stock = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_moe", initializer_range=0.1, **sizes))
    stock.save_pretrained(tmp_path / "before")
    told(partial(experts_ranks.step_of_a_model, tmp_path), 4)
    experts_ranks.descend(stock, experts_ranks.TOKENS)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "after")
    torch.testing.assert_close(saved.state_dict(), stock.state_dict(), rtol=1e-4, atol=1e-4)
