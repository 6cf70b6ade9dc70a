"""What the selector refuses, and how it lives with the rest of torch."""

from functools import partial

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import sparsemesh
from sparsemesh import select_pools, select_topk
from sparsemesh.selection import reference
from sparsemesh.selection.menu import SELECT
from sparsemesh.selection.operators import select

SCORES = torch.zeros(2, 2, 8)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def huge(*shape):
    return torch.zeros(()).expand(shape)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"scores": [1.0]}, TypeError, "scores must be a torch.Tensor"),
        ({"scores": SCORES.double()}, TypeError, "scores must be float32, .*: cast them"),
        ({"scores": torch.zeros(())}, ValueError, r"scores must be \[..., n\]"),
        ({"scores": huge(2**30 + 1)}, ValueError, r"the limit is 2\*\*30"),
        ({"scores": huge(2**26 + 1, 1)}, ValueError, r"the limit is 2\*\*26"),
        ({"k": -1}, ValueError, "k must be from 0"),
        ({"k": 2.0}, TypeError, "k must be an int"),
        ({"k": True}, TypeError, "k must be an int"),
        ({"lengths": [1, 2]}, TypeError, "lengths must be a torch.Tensor"),
        ({"lengths": torch.ones(2, 2)}, TypeError, "lengths must be int32 or int64"),
        ({"lengths": torch.ones(2).int()}, ValueError, r"lengths must be \[2, 2\], one entry for each row"),
        ({"lengths": torch.ones(2, 2, device="meta").int()}, ValueError, "lengths is on meta"),
    ],
)
def test_select_topk_names_the_bad_argument(changes, error, message):
    with pytest.raises(error, match=message):
        select_topk(**{"scores": SCORES, "k": 2} | changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"scores": SCORES[0, 0]}, ValueError, r"scores must be \[..., t_q, n_pools\]"),
        ({"scores": huge(1, 2**28 + 1)}, ValueError, r"the limit is 2\*\*30"),
        ({"pool": 0}, ValueError, "pool must be from 1 to 16"),
        ({"pool": 17}, ValueError, "pool must be from 1 to 16"),
        ({"select_k": 2**28}, ValueError, "select_k must be from 0"),
        ({"width": 10}, ValueError, "width is 10, but 2 pools of 4 and a tail need 11 slots"),
        ({"width": 7, "tail": False}, ValueError, "width is 7, but 2 pools of 4 need 8 slots"),
        ({"tail": 1}, TypeError, "tail must be True or False"),
        ({"first_pos": -1}, ValueError, "first_pos must be from 0"),
        ({"first_pos": None}, TypeError, "first_pos must be an int"),
        ({"first_pos": torch.ones(2, 2).int()}, ValueError, r"first_pos must be \[2\], one entry for each sequence"),
    ],
)
def test_select_pools_names_the_bad_argument(changes, error, message):
    with pytest.raises(error, match=message):
        select_pools(**{"scores": SCORES, "select_k": 2, "pool": 4, "first_pos": 0} | changes)


@pytest.mark.parametrize(
    "setting",
    [
        *("hopper", '{"blocks": 3}', '{"blocks": 32, "hopper": true}', '{"block": 1}', '{"keys": 64}'),
        *('{"levels": true, "hopper": true}', '{"levels": true, "blocks": 2}', '{"levels": true, "keys": 2}'),
    ],
)
@pytest.mark.usefixtures("plain_cpu")
def test_a_malformed_setting_shows_even_on_the_cpu(force, setting):
    force(setting)
    with pytest.raises(ValueError, match=f"{SELECT.variable} is malformed"):
        select_topk(SCORES, 2)


def test_numpys_integers_are_numbers():
    tokens = select_pools(SCORES, np.int64(1), pool=np.int32(2), first_pos=np.int64(16))
    assert tokens[0].tolist() == [[0, 1, 16], [0, 1, -1]]


def test_scores_that_need_gradients_give_indices_that_do_not(device):
    scores = torch.randn(2, 9, device=device, requires_grad=True)
    scores.gather(1, select_topk(scores * 2, 3).long()).sum().backward()
    assert torch.equal(scores.grad.nonzero()[:, 1].view(2, 3), scores.topk(3).indices.sort().values)


def test_the_operator_keeps_to_its_schema_and_its_fake():
    scores, numbers = torch.randn(2, 3, 9, device=DEVICE), torch.tensor([[4], [7]], device=DEVICE)
    torch.library.opcheck(select, (scores, 2, 1, 2, numbers, None, None))
    torch.library.opcheck(select, (scores, 2, 4, 12, None, numbers[:, 0], None))


@pytest.mark.parametrize("as_tensor", [False, True], ids=["int", "tensor"])
def test_one_compiled_graph_serves_a_growing_sequence(as_tensor):
    def step(scores, first, lengths, pools=select_pools, top=select_topk):
        return pools(scores.relu(), 3, pool=4, first_pos=first), top(scores, 5, lengths=lengths)

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(step, backend=counter, fullgraph=True, dynamic=True)
    for count in (7, 8, 30):
        first = torch.tensor([4 * count + 1, count], device=DEVICE) if as_tensor else 4 * count + 1
        arguments = torch.randn(2, 3, count, device=DEVICE), first, torch.full((2, 3), count - 3, device=DEVICE)
        expected = step(*arguments, reference.select_pools, reference.select_topk)
        assert all(map(torch.equal, compiled(*arguments), expected))
    assert counter.frame_count == 1


def test_sizes_may_be_symbolic_beside_fixed_ones_or_depend_on_data():
    def step(scores):
        return select_pools(scores, 2, pool=2, first_pos=first), select_topk(scores[scores[..., 0] > 0], 2)

    scores, first = torch.randn(4, 3, 9, device=DEVICE), torch.arange(4, device=DEVICE)
    torch.compiler.reset()
    torch._dynamo.maybe_mark_dynamic(scores, 0)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert all(map(torch.equal, torch.compile(step, backend="aot_eager", fullgraph=True)(scores), step(scores)))


@pytest.mark.parametrize("values", [True, False])
@pytest.mark.usefixtures("plain_cpu")
def test_a_simulated_rank_can_select(values):
    def program():
        chosen = select_topk(torch.arange(4096.0, device="cuda"), 2)
        return chosen.tolist() if values else list(chosen.shape)

    result = sparsemesh.simulate(program, "h100-8", ranks=1, values=values)
    assert result.returns == [[4094, 4095] if values else [2]]
    assert result.seconds > 0


@pytest.mark.usefixtures("plain_cpu")
def test_a_simulated_gpu_without_a_table_pays_for_each_level():
    def seconds(count):
        scores = partial(torch.empty, count, device="cuda")
        return sparsemesh.simulate(lambda: select_topk(scores(), 512).shape, "a100-8", ranks=1, values=False).seconds

    assert seconds(2**16) > seconds(2**12) + 4e-6
