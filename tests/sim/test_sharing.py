"""What `fn` closes over is one object for all ranks, where real processes would each have their own."""

import copy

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


@pytest.mark.parametrize("values", [True, False])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_changing_a_model_from_outside_is_an_error_with_the_line(change, values):
    model = nn.Linear(4, 2)
    with pytest.raises(sim.SimulationError, match=r"rank \d (?s:.*)at .*test_sharing.py:\d+: (?s:.*)Build it inside"):
        _run(lambda: change(model), values=values)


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
