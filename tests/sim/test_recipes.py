"""The CPU that stands in for the GPU must not show through torch's distributed internals."""

from datetime import timedelta

import pytest
import torch
import torch._dynamo  # Or each forked rank would import it.
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.nn.functional as differentiable
from forked import needs_fork, torchrun
from sim_recipes import RECIPES, resume_from_whole_state_dicts, sgd, sharded, step, tokens, transformer
from torch.distributed import tensor as dtensor
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from sparsemesh import sim, simulate


def _run(program, ranks=4, **options):
    return simulate(program, "h100-8", ranks=ranks, **options)


def _all_on_gloo(folder):
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    torch.save([recipe("cpu", folder) for recipe in RECIPES], folder / f"rank{dist.get_rank()}.pt")
    dist.barrier()


@pytest.fixture(scope="module")
def on_gloo(tmp_path_factory):
    torchrun(4, _all_on_gloo, folder := tmp_path_factory.mktemp("gloo"))
    return dict(zip(RECIPES, zip(*(torch.load(folder / f"rank{n}.pt") for n in range(4)), strict=True), strict=True))


@needs_fork
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_gives_what_it_gives_on_gloo(recipe, on_gloo, tmp_path):
    torch.testing.assert_close(_run(lambda: recipe("cuda", tmp_path)).returns, list(on_gloo[recipe]))


@pytest.mark.parametrize("values", [True, False])
def test_resharding_is_an_all_to_all(values):
    def program():
        rows = dtensor.ones(64, 64, device_mesh=init_device_mesh("cuda", (4,)), placements=[Shard(0)])
        return rows.redistribute(placements=[Shard(1)]).to_local().shape

    result = _run(program, values=values)
    assert result.returns == [(64, 16)] * 4
    assert {(op.op, op.bytes) for op in result.op_log if op.kind == "communication"} == {
        ("all_to_all", 3 * 16 * 16 * 4)
    }


DRAWS = {
    "in place": lambda **where: torch.nn.init.normal_(dtensor.empty(8, 8, **where)),
    "a factory": lambda **where: dtensor.randn(8, 8, **where),
    "dropout": lambda **where: torch.nn.functional.dropout(dtensor.ones(8, 8, **where)),
}


@pytest.mark.parametrize("is_seeded", [True, False])
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_shards_draw_apart_and_replicas_alike(draw, is_seeded):
    def program():
        if is_seeded:
            torch.manual_seed(0)
        where = {"device_mesh": init_device_mesh("cuda", (2, 2)), "placements": [Replicate(), Shard(0)]}
        return [str(draw(**where).to_local().tolist()) for _ in range(2)]

    first, second, *replicas = _run(program).returns
    assert (replicas, len({*first, *second})) == ([first, second], 4)


def test_checkpointing_draws_a_dtensors_dropout_again():
    def program():
        torch.manual_seed(0)
        x = dtensor.ones(64, device_mesh=init_device_mesh("cuda", (2,)), placements=[Shard(0)], requires_grad=True)
        (out := checkpoint(torch.nn.functional.dropout, x, use_reentrant=False)).sum().backward()
        return torch.equal(out.to_local(), x.grad.to_local())

    assert _run(program, ranks=2).returns == [True, True]


def test_an_offloaded_state_dict_is_a_copy():
    def program():
        model = sharded(transformer(), init_device_mesh("cuda", (2,)))
        offloaded = states.get_model_state_dict(model, options=states.StateDictOptions(cpu_offload=True))["2.weight"]
        copies = [offloaded.to_local(), model[2].weight.to_local().cpu()]
        before = model[2].weight.to_local().clone()
        step(model, sgd(model), tokens("cuda", 0))
        return [torch.equal(each, before) for each in (*copies, model[2].weight.to_local())]

    assert _run(program, ranks=2).returns == [[True, True, False]] * 2


def test_a_differentiable_gather_scatters_its_gradient_as_on_nccl():
    def program():
        sum(differentiable.all_gather(x := torch.ones(2, requires_grad=True))).sum().backward()
        return x.grad.tolist()

    result = _run(program)
    assert result.returns == [[4, 4]] * 4
    assert {op.op for op in result.op_log if op.kind == "communication"} == {"all_gather", "reduce_scatter"}


def test_what_only_nccl_offers_works():
    def program():
        pair = dist.split_group(split_ranks=[[0, 1], [2, 3]])
        with dist._coalescing_manager(pair, torch.device("cuda"), async_ops=True) as calls:
            dist.all_reduce(x := torch.tensor(float(dist.get_rank())), group=pair)
        calls.wait()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        model.register_comm_hook(None, bf16_compress_hook)
        model(x[None]).backward()
        return x.item(), model.module.weight.grad.item()

    assert _run(program).returns == [(1, 3), (1, 3), (5, 3), (5, 3)]


def test_each_rank_chooses_its_own_attention_kernel():
    def program():
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if dist.get_rank() else SDPBackend.MATH):
            dist.barrier()
            torch.nn.functional.scaled_dot_product_attention(*torch.ones(3, 1, 2, 8, 8, device="cuda"))

    assert [op.rank for op in _run(program, ranks=2).op_log if "flash" in op.op] == [1]
    assert torch.backends.cuda.flash_sdp_enabled()


def test_resuming_runs_on_shapes_alone(tmp_path):
    result = _run(lambda: resume_from_whole_state_dicts("cuda", tmp_path)["2.bias"].shape, values=False)
    assert result.returns == [(24,)] * 4


@pytest.mark.parametrize("values", [True, False])
def test_a_model_on_the_meta_device_takes_no_memory_and_no_time(values):
    def program():
        with torch.device("meta"):
            model = torch.nn.Linear(2**18, 2**18)
        return model.bfloat16().weight.is_meta

    result = _run(program, ranks=1, values=values)
    assert (result.returns, result.peak_memory, result.seconds) == ([True], [0], 0)


@pytest.mark.parametrize("values", [True, False])
def test_a_tensor_can_be_made_like_one_on_the_meta_device(values):
    result = _run(lambda: torch.zeros_like(torch.empty(256, device="meta"), device="cuda"), ranks=1, values=values)
    assert [(op.op, op.bytes) for op in result.op_log] == [("zeros_like", 1024)]


def test_saving_from_another_process_is_refused(tmp_path):
    with pytest.raises(sim.SimulationError, match="Leave out async_checkpointer_type"):
        _run(lambda: dcp.async_save({}, checkpoint_id=tmp_path, async_checkpointer_type=AsyncCheckpointerType.PROCESS))


def test_a_loss_scaler_steps_a_sharded_model():
    def program():
        model = fully_shard(torch.nn.Linear(4, 4), mesh=init_device_mesh("cuda", (2,)))
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.GradScaler("cuda")
        scaler.scale(model(torch.ones(3, 4, device="cuda")).sum()).backward()
        scaler.step(optimizer)
        return model.bias.grad.full_tensor().tolist()

    assert _run(program, ranks=2).returns == [[3] * 4] * 2


def test_stand_ins_take_torchs_keywords():
    def program():
        torch.cuda.manual_seed(seed=5)
        torch.cuda.set_rng_state(new_state=torch.cuda.get_rng_state(device=0))
        with torch.cuda.stream(stream=torch.cuda.Stream()):
            return torch.initial_seed(), torch.cuda.get_device_name(device=0) == torch.cuda.get_device_name()

    assert _run(program, ranks=1).returns == [(5, True)]
