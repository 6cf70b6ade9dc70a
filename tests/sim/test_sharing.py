"""What `fn` closes over is one object for all ranks, where real processes would each have their own."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from sparsemesh import sim, simulate


def _run(program, **options):
    return simulate(program, "h100-8", ranks=2, **options).returns


def _backward(model):
    model(torch.ones(1, 4) * (1 + dist.get_rank())).sum().backward()


def _summed(model):
    _backward(model)
    dist.all_reduce(model.weight.grad)
    return model.weight.grad[0, 0].item()


def _cleared(model):
    model.zero_grad()
    _backward(model)
    dist.barrier()
    return model.weight.grad[0, 0].item()


CHANGES = {
    "DDP": lambda model: _backward(DistributedDataParallel(model)),
    "DDP without its broadcast": lambda model: _backward(DistributedDataParallel(model, init_sync=False)),
    "DDP on the GPU": lambda model: _backward(DistributedDataParallel(model.cuda())),
    "summed gradients": _summed,
    "summed on the GPU": lambda model: _summed(model.cuda()),
    "cleared gradients": _cleared,
    "an op in place": lambda model: model.weight.data.add_(1),
    "a collective": lambda model: dist.all_reduce(model.weight.data),
}
ASSIGNED = {
    "data": lambda weight, new: setattr(weight, "data", new),
    "a gradient": lambda weight, new: setattr(weight, "grad", new),
    "set_": lambda weight, new: weight.set_(new),
}
READS = {"tolist": lambda x: x.tolist(), "numpy": lambda x: x.numpy(), "repr": repr, "pickle": pickle.dumps}


@pytest.mark.parametrize("values", [True, False])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_changing_a_model_from_outside_is_an_error_with_the_line(change, values):
    model = nn.Linear(4, 2)
    with pytest.raises(sim.SimulationError, match=r"rank \d (?s:.*)at .*test_sharing.py:\d+: (?s:.*)Build it inside"):
        _run(lambda: change(model), values=values)


@pytest.mark.parametrize("assign", ASSIGNED.values(), ids=ASSIGNED)
def test_data_that_another_rank_has_assigned_is_an_error(assign):
    def program():
        if dist.get_rank() == 0:
            assign(weight, torch.ones(2))
        dist.barrier()
        return (weight if weight.grad is None else weight.grad).sum()

    weight = torch.zeros(2)
    with pytest.raises(sim.SimulationError, match=r"rank 1 uses a tensor that rank 0 has changed(?s:.*)test_sharing"):
        _run(program)


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_without_an_op_is_an_error_too(read):
    x = torch.zeros(2)
    with pytest.raises(sim.SimulationError, match="rank 1 uses a tensor that rank 0 has changed"):
        _run(lambda: read(x) if dist.get_rank() else x.add_(1))


def test_what_a_rank_assigns_to_a_module_is_its_own():
    def program():
        model.total = model.total + dist.get_rank() + 1
        model.weight = nn.Parameter(torch.full((1, 1), dist.get_rank() + 3.0))
        model.register_forward_hook(lambda _module, _inputs, out: 2 * out)
        model.train(dist.get_rank() == 1)
        dist.barrier()
        return model.total.item(), model(torch.ones(1)).item(), model.training

    model = nn.Linear(1, 1, bias=False)
    model.register_buffer("total", torch.zeros(()))
    assert _run(program) == [(1, 6, False), (2, 8, True)]
    assert model.total == 1


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_each_rank_may_move_it_for_inference(mode):
    def program():
        with mode():
            model.to("cuda", dtype := [torch.float32, torch.float64][dist.get_rank()])
            dist.barrier()
            return model(x.to("cuda", dtype)).tolist()

    model, x = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2)).eval(), torch.ones(1, 4)
    expected = [copy.deepcopy(model).to(dtype)(x.to(dtype)).tolist() for dtype in (torch.float32, torch.float64)]
    _run(program, values=False)
    assert _run(program) == expected


def test_reading_and_copying_it_is_right():
    model, x = nn.Linear(4, 2), torch.ones(4)
    assert _run(lambda: (_summed(copy.deepcopy(model)), model(x).tolist())) == [(3, model(x).tolist())] * 2
    assert not model.weight._post_accumulate_grad_hooks


def test_one_rank_alone_may_train_it():
    model = nn.Linear(4, 2)
    _run(lambda: dist.get_rank() and _backward(model))
    assert model.weight.grad.tolist() == [[2] * 4] * 2


@pytest.mark.parametrize("part", [lambda out, rank: out[rank], lambda out, rank: out[:, rank]])
def test_each_rank_may_fill_its_own_part(part):
    out = torch.zeros(2, 2)
    _run(lambda: part(out, dist.get_rank()).add_(1 + dist.get_rank()))
    assert [part(out, rank).tolist() for rank in (0, 1)] == [[1, 1], [2, 2]]


def test_shared_memory_is_shared():
    total = torch.zeros(()).share_memory_()
    _run(lambda: total.add_(1))
    assert total == 2


def test_a_run_on_shapes_alone_does_not_spoil_a_tensor_for_the_next():
    x = torch.ones(2)
    simulate(lambda: x.add_(torch.ones(2)), "h100-8", ranks=1, values=False)

    def program():
        dist.all_gather_into_tensor(gathered := torch.zeros(4), x)
        return gathered.tolist()

    assert _run(program) == [[1] * 4] * 2
