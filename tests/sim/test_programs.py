"""Ordinary rank programs get the values that real ranks would."""

import gc
import os
import random
import sys
import threading
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import init_process_group
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from sparsemesh import sim, simulate


def _model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16))


def _batch(step):
    return torch.randn(8, 16, generator=torch.Generator().manual_seed(step))


def _train(model, share):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(3):
        model(share(_batch(step))).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model(_batch(9)).detach()


def _ddp():
    return nn.parallel.DistributedDataParallel(_model().cuda(), device_ids=[dist.get_rank()])


def _hybrid_fsdp():
    model, mesh = _model(), init_device_mesh("cuda", (2, 2), mesh_dim_names=("replicate", "shard"))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


@pytest.mark.parametrize("wrap", [_ddp, _hybrid_fsdp])
def test_data_parallel_training_equals_one_device(wrap):
    result = simulate(lambda: _train(wrap(), lambda batch: batch.chunk(4)[dist.get_rank()].cuda()), "h100-8", ranks=4)
    for out in result.returns:
        torch.testing.assert_close(out, _train(_model(), lambda batch: batch))


def test_tensor_parallel_training_equals_one_device():
    def program():
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        return _train(parallelize_module(_model(), init_device_mesh("cuda", (4,)), plan), lambda batch: batch) + 0

    for out in simulate(program, "h100-8", ranks=4).returns:
        torch.testing.assert_close(out, _train(_model(), lambda batch: batch))


def test_backward_communicates_on_its_ranks_thread():
    class Summed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.thread = threading.get_ident()
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            assert threading.get_ident() == ctx.thread
            dist.all_reduce(gradient := gradient.clone())
            return gradient

    def program():
        x = torch.ones(2, requires_grad=True)
        (Summed.apply(x) * (dist.get_rank() + 1)).sum().backward()
        return x.grad.tolist()

    assert simulate(program, "h100-8", ranks=3).returns == [[6, 6]] * 3


@pytest.mark.parametrize("backend", ["nccl", "gloo", "cpu:gloo,cuda:nccl"])
def test_any_backend_is_the_simulator(backend):
    def program():
        dist.destroy_process_group()
        init_process_group(backend, device_id=torch.device("cuda", int(os.environ["LOCAL_RANK"])))
        odd = dist.new_group([1, 9], backend=backend)
        if dist.get_rank() in (1, 9):
            dist.all_gather_object(seen := [None, None], os.environ["GROUP_RANK"], group=odd)
            return dist.get_backend(odd), seen

    assert [each for each in simulate(program, "h100-2x8", ranks=10).returns if each] == [("sim", ["0", "1"])] * 2


def test_a_missing_wait_shows_as_stale_data():
    def program():
        work = dist.all_reduce(x := torch.ones(1), async_op=True)
        early = x.item()
        work.wait()
        return early, x.item()

    assert simulate(program, "h100-8", ranks=2).returns[0] == (1, 2)


def _draws():
    return torch.rand(1).item(), random.random(), np.random.rand()


def test_each_rank_has_its_own_random_state():
    def program():
        apart = _draws()
        torch.manual_seed(5), random.seed(5), np.random.seed(5)
        dist.barrier()
        return apart, _draws()

    (first, seeded), (second, also_seeded) = simulate(program, "h100-8", ranks=2).returns
    assert seeded == also_seeded
    assert not set(first) & set(second)


def test_a_run_repeats():
    def program():
        return _train(_hybrid_fsdp(), lambda batch: batch + sum(_draws())).tolist(), time.perf_counter()

    first, second = (simulate(program, "h100-8", ranks=4) for _ in range(2))
    assert first == second


def _global_state():
    modules = (dist, dist.Backend, torch.cuda, torch.cpu, torch.accelerator, torch.autocast, torch.UntypedStorage, time)
    return (
        [dict(vars(each)) for each in modules],
        (torch.compile, init_process_group, sys.excepthook, list(dist.Backend.backend_list), dist.is_initialized()),
        (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist(), dict(os.environ)),
        (os.getcwd(), sys.stdout, torch.get_float32_matmul_precision(), torch.backends.cuda.matmul.fp32_precision),
        (torch.get_default_dtype(), torch.is_grad_enabled(), gc.isenabled(), threading.active_count()),
    )


@pytest.mark.parametrize("fails", [False, True])
def test_no_global_state_is_left(fails):
    def program():
        os.environ["LEFT_BEHIND"] = "1"
        torch.set_default_dtype(torch.float64)
        torch.set_grad_enabled(False)
        torch.set_float32_matmul_precision("high")
        os.chdir("/")
        sys.stdout = None
        dist.barrier(dist.new_group())
        assert not (fails and dist.get_rank() == 1)
        dist.barrier()
        return _draws()

    before = _global_state()
    if fails:
        with pytest.raises(sim.RankError):
            simulate(program, "h100-8", ranks=3)
    else:
        simulate(program, "h100-8", ranks=3)
    assert _global_state() == before


def test_a_real_group_outside_goes_on_working():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert simulate(dist.get_world_size, "h100-8", ranks=2).returns == [2, 2]
        dist.barrier()
        assert (dist.get_backend(), dist.get_world_size()) == ("gloo", 1)
    finally:
        dist.destroy_process_group()


def test_what_is_compiled_runs_op_by_op_and_says_so():
    result = simulate(lambda: torch.compile(_model(), fullgraph=True)(_batch(0)), "h100-8", ranks=1)
    torch.testing.assert_close(result.returns[0], _model()(_batch(0)))
    assert "torch.compile" in result.notes[0]
    assert "tanh" in [op.op for op in result.op_log]
