"""The rules of selection, on every path. The oracle is Python's own sort, which shares no code with any of them."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sparsemesh import select_pools, select_topk
from sparsemesh.tools.selection.planes import HARD_PLANES, plane

# The interpreter's NumPy warns of a difference that overflows, of which the kernel reads only the sign.
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in subtract")
INF, NAN = math.inf, math.nan
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
examples = settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])


def best(row, k):
    candidates = [index for index, score in enumerate(row) if math.isfinite(score)]
    return sorted(sorted(candidates, key=lambda index: (-row[index], index))[:k])


def padded(tokens, width):
    return tokens + [-1] * (width - len(tokens))


def tokens_of(row, k, pool, seen, width):
    chosen = [index * pool + member for index in best(row, k) for member in range(pool)]
    return padded(chosen + list(range(seen - seen % pool, seen)), width)


def top_rows(scores, k):
    return [padded(best(row, k), k) for row in scores.flatten(0, -2).tolist()]


@st.composite
def bit_patterns(draw, dtype):
    """Two rows drawn from a few arbitrary patterns and their neighbours, so that every digit gets to decide."""
    bits = 8 * dtype.itemsize
    integer, sign = {16: torch.int16, 32: torch.int32}[bits], 1 << bits - 1
    infinity = torch.tensor(INF, dtype=dtype).view(integer).item()
    edges = st.sampled_from([0, sign, infinity, sign + infinity, 2 * sign - 1])
    centres = torch.tensor(draw(st.lists(edges | st.integers(0, 2 * sign - 1), min_size=1, max_size=6)))
    count, reach = draw(st.integers(1, 40) | st.integers(200, 1200)), 1 << draw(st.integers(0, bits)) >> 1
    random = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    picks = torch.randint(len(centres), (2, count), generator=random)
    return (centres[picks] + torch.randint(-reach, reach + 1, (2, count), generator=random)).to(integer).view(dtype)


@each_dtype
@examples
@given(data=st.data())
def test_any_bits_give_the_best_finite_scores_in_order_of_index(device, dtype, data):
    scores = data.draw(bit_patterns(dtype))
    count = scores.shape[1]
    k = data.draw(st.integers(1, count + 2))
    lengths = [count, data.draw(st.integers(-1, count + 1))]
    chosen = select_topk(scores.to(device), k, lengths=torch.tensor(lengths, device=device))
    rows = zip(scores.tolist(), lengths, strict=True)
    assert chosen.dtype == torch.int32
    assert chosen.tolist() == [padded(best(row[: max(length, 0)], k), k) for row, length in rows]


@examples
@given(scores=bit_patterns(torch.float32), k=st.integers(0, 60), first=st.integers(0, 2**30), spare=st.integers(0, 700))
def test_any_bits_give_the_pools_tokens_and_then_the_tail(device, scores, k, first, spare):
    width = 3 * k + 2 + spare
    tokens = select_pools(scores.to(device), k, pool=3, first_pos=first, width=width)
    assert tokens.tolist() == [tokens_of(row, k, 3, first + t + 1, width) for t, row in enumerate(scores.tolist())]


def test_the_documented_example(device):
    scores = torch.tensor([[[0, INF, -0.0, 3, NAN]], [[-INF] * 5]], device=device)
    assert select_pools(scores, 2, pool=2, first_pos=10).tolist() == [[[0, 1, 6, 7, 10]], [[10, -1, -1, -1, -1]]]
    assert select_pools(scores, 2, pool=2, first_pos=10, tail=False).tolist() == [[[0, 1, 6, 7]], [[-1] * 4]]


@each_dtype
def test_the_extremes_of_a_dtype_are_ordinary_and_zeros_tie(device, dtype):
    info = torch.finfo(dtype)
    least = info.smallest_normal * info.eps
    row = [-INF, info.min, -least, -0.0, NAN, 0.0, -0.0, least, INF, info.max]
    order = [9, 7, 3, 5, 6, 2, 1]
    for k in range(1, 9):
        assert select_topk(torch.tensor(row, dtype=dtype, device=device), k).tolist() == padded(sorted(order[:k]), k)


@pytest.mark.parametrize("name", HARD_PLANES)
def test_the_planes_that_have_broken_other_selectors(device, name):
    scores = plane(name, 2, 3000, 300, torch.device(device))
    assert select_topk(scores, 300).tolist() == top_rows(scores, 300)


@pytest.mark.parametrize("step", [1, -1], ids=["rising", "falling"])
def test_all_winners_side_by_side(device, step):
    scores = step * torch.arange(2100.0, device=device)[None]
    assert select_topk(scores, 1100).tolist() == top_rows(scores, 1100)


@pytest.mark.parametrize("integer", [torch.int32, torch.int64], ids=str)
def test_each_sequence_has_its_own_position(device, integer):
    scores = torch.randn(3, 2, 20, generator=torch.Generator().manual_seed(0))
    firsts = [15, 318, 2**31 - 3]
    positions = torch.tensor(firsts, dtype=integer, device=device).repeat_interleave(2)[::2]
    assert select_pools(scores.to(device), 4, pool=16, first_pos=positions).tolist() == [
        [tokens_of(row, 4, 16, first + t + 1, 79) for t, row in enumerate(rows)]
        for first, rows in zip(firsts, scores.tolist(), strict=True)
    ]


@pytest.mark.parametrize("first", [-1, -2, -(2**40), 2**31, 2**32 + 2, 2**63 - 1])
def test_a_position_out_of_range_leaves_no_tail(device, first):
    positions = torch.tensor([first], device=device)
    assert select_pools(torch.ones(1, 1, device=device), 1, pool=2, first_pos=positions).tolist() == [[0, 1, -1]]


def test_lengths_are_clamped_before_they_are_narrowed(device):
    lengths = torch.tensor([2**32 + 1, -(2**32) + 1, 1], device=device)
    assert select_topk(torch.ones(3, 4, device=device), 2, lengths=lengths).tolist() == [[0, 1], [-1, -1], [0, -1]]


LAYOUTS = {
    "a slice of a wider buffer": lambda whole: whole[:, 1:, 3:300],
    "transposed sequences": lambda whole: whole.transpose(0, 1),
    "every other score": lambda whole: whole[..., ::2],
    "a broadcast": lambda whole: whole[:1, :1].expand(2, 2, -1),
    "four dimensions": lambda whole: whole.view(2, 3, 2, -1)[:, ::2],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(device, layout):
    scores = LAYOUTS[layout](torch.randn(2, 3, 310, generator=torch.Generator().manual_seed(0)).to(device))
    chosen = select_topk(scores, 9)
    assert (chosen.shape, chosen.is_contiguous()) == ((*scores.shape[:-1], 9), True)
    assert chosen.flatten(0, -2).tolist() == top_rows(scores, 9)


@pytest.mark.parametrize("shape", [(), (1,), (2, 1), (1, 2), (2, 2)], ids=str)
def test_rows_may_share_a_length(device, shape):
    lengths = torch.arange(2, 2 + math.prod(shape), device=device).int().view(shape)
    chosen = select_topk(torch.arange(9.0, device=device).expand(2, 2, 9), 1, lengths=lengths)
    assert torch.equal(chosen[..., 0], lengths.expand(2, 2) - 1)


def test_a_single_row_takes_a_single_length(device):
    assert select_topk(torch.arange(5.0, device=device), 1, lengths=torch.tensor([3], device=device)).tolist() == [2]


def test_nothing_to_choose_from_or_to_choose(device):
    assert select_topk(torch.ones(0, 5, device=device), 3).shape == (0, 3)
    assert select_topk(torch.ones(2, 5, device=device), 0).shape == (2, 0)
    assert select_topk(torch.ones(1, 0, device=device), 2).tolist() == [[-1, -1]]
    assert select_pools(torch.ones(2, 0, device=device), 1, pool=3, first_pos=0).tolist() == [
        [0, -1, -1, -1, -1],
        [0, 1, -1, -1, -1],
    ]
