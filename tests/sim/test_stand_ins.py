"""What training scripts ask of their GPU and their host."""

import copy
import io
import logging
import os
import random
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, FullyShardedDataParallelPlugin, PartialState
from forked import needs_fork
from torch import nn
from torch.nn import functional

from sparsemesh import sim, simulate


def _run(program, ranks=1, **options):
    return simulate(program, "h100-8", ranks=ranks, **options)


def test_parameters_can_be_copied_shared_and_saved():
    def program():
        model, file = copy.deepcopy(nn.Linear(2, 2).cuda()), io.BytesIO()
        dist.broadcast(model.weight.data, 0)
        torch.save(model.weight, file)
        return torch.load(io.BytesIO(file.getvalue()), map_location=f"cuda:{dist.get_rank()}").tolist()

    first, second = _run(program, ranks=2).returns
    assert first == second


def test_a_move_copies_only_between_host_and_gpu():
    def program():
        x = torch.ones(2, device="cuda")
        with torch.device("cuda"):
            y = torch.ones(2)
        beside = torch.ones(2, device=x.device)
        stays = all(each.to("cuda") is each is each.to(x.device) for each in (x, y, beside))
        snapshots = [x.to("cpu"), y.cpu(), beside.to(torch.device("cpu"))]
        for each in (x, y, beside):
            each += 1
        return stays, torch.cat(snapshots).tolist()

    assert _run(program).returns == [(True, [1] * 6)]


@pytest.mark.parametrize("values", [True, False])
def test_mixed_precision_scales_its_loss_and_steps(values):
    def program():
        model, scaler = nn.Linear(512, 512).cuda(), torch.GradScaler("cuda", init_scale=2.0)
        optimizer = torch.optim.Adam(model.parameters())
        with torch.autocast("cuda"):
            out = model(torch.ones(4, 512, device="cuda"))
            loss, is_on = out.sum(), torch.is_autocast_enabled("cuda")
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        return out.dtype, loss.dtype, is_on, scaler.is_enabled(), len(optimizer.state)

    assert _run(program, values=values).returns == [(torch.float16, torch.float32, True, True, 2)]


def test_inference_mode_costs_the_same():
    def program():
        x = torch.empty(2, 4, 256, 64).half()
        return functional.scaled_dot_product_attention(x, x, functional.linear(x, x[0, 0, :64]))

    plain, inferring = (_run(mode()(program), values=False) for mode in (torch.no_grad, torch.inference_mode))
    assert (plain.op_log, plain.peak_memory) == (inferring.op_log, inferring.peak_memory)


def test_attention_stays_fused_with_narrow_values_or_dropout():
    q, k, v = (torch.randn(1, 2, 32, width) for width in (12, 12, 8))
    narrow = _run(lambda: functional.scaled_dot_product_attention(q, k, v))
    torch.testing.assert_close(narrow.returns[0], functional.scaled_dot_product_attention(q, k, v))

    def dropping():
        return functional.scaled_dot_product_attention(q, k, k, dropout_p=0.1)

    for result in (narrow, _run(dropping, values=False)):
        assert any("flash" in op.op for op in result.op_log)
    assert "unfused" in _run(dropping).notes[0]


@pytest.mark.parametrize("host_waits", [lambda x: x.sum().item(), lambda x: time.perf_counter()])
def test_no_stream_works_before_the_host_gets_there(host_waits):
    def program():
        side, x = torch.cuda.Stream(), torch.empty(4096, 4096, device="cuda")
        host_waits(x @ x)
        with torch.cuda.stream(side):
            x @ x
        return side.query()

    result = _run(program, values=False)
    first, second = (op for op in result.op_log if op.op == "mm")
    assert (second.start >= first.end, result.returns) == (True, [False])


def test_a_rank_silences_only_itself(capsys):
    def spawned(rank, word):
        signal.signal(signal.SIGTERM, print)
        if rank:
            sys.stdout = io.StringIO()
        logging.basicConfig(stream=sys.stdout, format=f"{rank} %(message)s", level=logging.INFO, force=True)
        dist.barrier()
        logging.info(word)

    level, handlers = logging.root.level, list(logging.root.handlers)
    _run(lambda: torch.multiprocessing.spawn(spawned, args=("here",), nprocs=torch.cuda.device_count()), ranks=2)
    assert (capsys.readouterr().out, logging.root.level, logging.root.handlers) == ("0 here\n", level, handlers)


def test_spawned_ranks_get_one_parents_arguments_and_end_together():
    seen = []

    def spawned(rank, model, seed, _):
        seen.append((model.weight.item(), seed))
        model.weight.data += 1

    def program():
        seen.clear()
        torch.multiprocessing.spawn(spawned, (nn.Linear(1, 1), random.random(), threading.Lock()), nprocs=3)
        return len(seen), len(set(seen))

    assert _run(program, ranks=3).returns == [(3, 1)] * 3


def test_a_hard_exit_ends_only_its_rank():
    assert _run(lambda: os._exit(0) if dist.get_rank() == 0 else "went on", ranks=2).returns == [None, "went on"]


@needs_fork
def test_a_data_loaders_worker_may_sleep():
    def program():
        loader = torch.utils.data.DataLoader([1, 2], num_workers=1, timeout=20, collate_fn=lambda x: time.sleep(0) or x)
        return list(loader)

    assert _run(program).returns == [[[1], [2]]]


def test_accelerate_knows_its_rank_and_averages_the_gradients():
    def program():
        accelerator = Accelerator()
        model = accelerator.prepare(nn.Linear(1, 1))
        accelerator.backward(model(torch.tensor([1.0 + dist.get_rank()])))
        return accelerator.process_index, model.module.weight.grad.item()

    outside = dict(PartialState._shared_state)
    assert (_run(program, ranks=2).returns, PartialState._shared_state) == ([(0, 1.5), (1, 1.5)], outside)


def test_accelerate_may_not_pass_ddp_off_as_fsdp():
    def program():
        Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2)).prepare(nn.Linear(1, 1))

    with pytest.raises(sim.SimulationError, match="takes DDP in place of FSDP"):
        _run(program, ranks=2)


def test_a_numbered_cpu_is_the_cpu_on_shapes_alone():
    assert _run(lambda: (torch.ones(2, device="cpu:0") + torch.ones(2)).shape, values=False).returns == [(2,)]


def test_the_profiler_is_refused():
    with pytest.raises(sim.SimulationError, match="use --trace"):
        _run(lambda: torch.profiler.profile().start())
