"""The partition, the blocks and the schedule, against the mask written out pair by pair."""

import cProfile
import pstats
import random
from collections import Counter
from itertools import accumulate, pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsemesh.ring import blocks
from sparsemesh.ring.blocks import OPEN, Window
from sparsemesh.ring.packing import packed
from sparsemesh.ring.partition import PAGE, zigzag
from sparsemesh.ring.reference import visible
from sparsemesh.ring.schedule import pairing, schedule
from sparsemesh.tools.ring.bench import documents


@st.composite
def partitions(draw):
    length, ranks = draw(st.integers(1, 70)), draw(st.integers(1, 5))
    inner = draw(st.none() | st.sets(st.integers(0, length), max_size=6))
    return zigzag(length, ranks) if inner is None else packed(sorted({0, *inner, length}), ranks)


def _tokens(spans):
    return torch.tensor([token for span in spans for token in span], dtype=torch.int64)


def _mask_of(block):
    rows, keys = len(block.rows), len(block.keys)
    seen = torch.ones(rows, keys, dtype=torch.bool)
    if block.bounds:
        seen = torch.block_diag(*(seen[a:b, a:b] for a, b in pairwise(block.bounds)))
    seen = seen if block.left == OPEN else seen.triu(keys - rows - block.left)
    return seen if block.right == OPEN else seen.tril(keys - rows + block.right)


def _schedules(partition, causal=True, window=None):
    pairs = pairing(partition, partition.spans, Window.of(causal, window, partition.length))
    return [schedule(pairs, rank, len(partition.spans)) for rank in range(len(partition.spans))]


def _blocks(steps):
    return [block for step in steps for kv_block in step.kv_blocks for block in kv_block.blocks]


def _work(partition):
    origins = torch.tensor(partition.bounds[:-1]).repeat_interleave(torch.tensor(partition.bounds).diff())
    return [int((torch.arange(partition.length) - origins + 1)[_tokens(spans)].sum()) for spans in partition.spans]


@given(partitions())
def test_each_token_is_in_one_shard_and_shards_are_even(partition):
    shards = [_tokens(spans).tolist() for spans in partition.spans]
    assert sorted(token for shard in shards for token in shard) == list(range(partition.length))
    assert all(shard == sorted(shard) for shard in shards)
    assert max(map(len, shards)) - min(map(len, shards)) <= 1


@settings(max_examples=300)
@given(
    partitions(),
    st.booleans(),
    st.none() | st.integers(1, 40),
    st.sampled_from(["own", "all", "new"]),
    st.integers(1, 70),
)
def test_each_visible_pair_is_in_one_block_and_nothing_else_is_sent(partition, causal, window, whose, count):
    ranks, first = range(len(partition.spans)), partition.length
    partition = partition.extended(count) if whose == "new" else partition
    last = (range(max(first - count, 0), first),)
    queries = {"own": partition.spans, "all": (last,) * len(ranks), "new": partition.since(first)}[whose]
    pairs = pairing(partition, queries, Window.of(causal, window, partition.length))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "LEAST_SIDE", 2)
        patch.setattr(blocks, "LEAST_AREA", 8)
        schedules = [schedule(pairs, rank, len(ranks)) for rank in ranks]
    for rank, steps in enumerate(schedules):
        seen = visible(
            _tokens(queries[rank]), partition.length, causal=causal, window=window, cu_seqlens=partition.bounds
        )
        counts = torch.zeros(seen.shape, dtype=torch.int64)
        for number, step in enumerate(steps):
            sender, keys = schedules[step.source][number], _tokens(partition.spans[step.source])
            assert (sender.target, sender.sent) == (rank, tuple(kv_block.keys for kv_block in step.kv_blocks))
            assert torch.equal(_tokens(sender.sent), seen[:, keys].any(0).nonzero()[:, 0])
            for kv_block, block in ((each, block) for each in step.kv_blocks for block in each.blocks):
                mask = _mask_of(block)
                assert mask.any(1).all()
                assert block.is_full or len(block.rows) <= len(block.keys)
                counts[_tokens([block.rows])[:, None], keys[_tokens([kv_block.keys])[_tokens([block.keys])]]] += mask
        assert torch.equal(counts, seen.long())


@pytest.mark.parametrize(("length", "ranks"), [(65536, 8), (65537, 8), (10007, 3)])
def test_causal_work_is_even_and_takes_one_block_a_step(length, ranks):
    work = _work(partition := zigzag(length, ranks))
    assert max(work) < 1.001 * min(work)
    for steps in _schedules(partition):
        assert [len(_blocks([step])) for step in steps] == [1] * ranks
        assert all(block.recurs for block in _blocks(steps))


@pytest.mark.parametrize("median", [1024, 4096, 16384])
def test_packed_work_is_more_even_than_a_zigzag_of_the_sequence(median):
    bounds = documents(65536, median)
    ours, plain = (_work(partition) for partition in (packed(bounds, 8), zigzag(65536, 8)._replace(bounds=bounds)))
    assert max(ours) < min(1.2 * sum(ours) / 8, max(plain))


def test_long_documents_are_even_on_many_ranks():
    work = _work(packed(documents(2**20, 2**15), 128))
    assert max(work) < 1.25 * sum(work) / 128


def test_short_documents_make_few_blocks():
    for length in range(60_000, 65_536, 1000):
        assert max(len(_blocks(steps)) for steps in _schedules(packed(documents(length, 1024), 8))) <= 5


def test_one_packed_document_gets_the_zigzags_blocks():
    def shapes(partition):
        return Counter(
            (len(block.rows), len(block.keys), *block[2:])
            for steps in _schedules(partition)
            for block in _blocks(steps)
        )

    assert shapes(packed((0, 65536), 8)) == shapes(zigzag(65536, 8))


def test_a_short_window_needs_only_the_neighbours():
    for steps in _schedules(zigzag(65536, 8), window=512):
        assert not any(step.kv_blocks or step.sent for step in steps[3:])
        assert sum(len(kv_block.keys) for step in steps[1:] for kv_block in step.kv_blocks) <= 2 * 511


def test_packings_of_any_length_share_a_few_shapes_of_cudnn():
    shapes, calls = set(), 0
    for step in range(40):
        for steps in _schedules(packed(documents(65536 - 331 * step, 3000 + 701 * step), 8)):
            planned = [(len(block.rows), len(block.keys)) for block in _blocks(steps) if block.recurs]
            shapes, calls = shapes | set(planned), calls + len(planned)
    assert len(shapes) <= 11 < calls / 40


def test_decoding_keeps_the_caches_even_and_their_spans_few():
    partition = start = zigzag(1000, 4)
    for _ in range(3000):
        partition = partition.extended(1)
    sizes = [len(_tokens(spans)) for spans in partition.spans]
    assert max(sizes) - min(sizes) <= PAGE
    assert max(map(len, partition.spans)) < 8
    assert all(torch.equal(_tokens(a)[:250], _tokens(b)) for a, b in zip(partition.spans, start.spans, strict=True))


def test_ten_times_the_documents_take_ten_times_the_steps():
    def steps(count):
        draw, profile = random.Random(0), cProfile.Profile()
        profile.runcall(packed, list(accumulate((draw.randint(5, 200) for _ in range(count)), initial=0)), 8)
        return pstats.Stats(profile).total_calls

    assert steps(10_000) <= 10 * steps(1000)
