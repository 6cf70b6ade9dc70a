"""The costs of scoring and sparse attention, against figures worked out by hand."""

import pytest
import torch
from pytest import approx  # noqa: PT013
from tables import row, write

from sparsemesh import (
    grouped_sparse_attention,
    index_scores,
    indexer_loss,
    quantize_index,
    select_keys,
    select_pools,
    simulate,
    sparse_attention,
)
from sparsemesh.sparse.configs import AttendShape, ScoreShape
from sparsemesh.sparse.menu import ATTEND, GRADIENT, SCORE
from sparsemesh.tuning.lookup import forget

MIB = 2**20


def _empty(*sizes):
    return torch.empty(sizes, dtype=torch.bfloat16)


def _attention(queries, heads, learns=False):
    q, kv = (_empty(*sizes).requires_grad_(learns) for sizes in ((1, queries, heads, 576), (1, 4096, 576)))
    indices = torch.empty(1, queries, 1024, dtype=torch.int32)
    out = sparse_attention(q, kv, indices, value_dim=512, scale=1)
    if learns:
        out.sum().backward()


def _indexer(queries, keys):
    return _empty(1, queries, 64, 128), _empty(1, keys, 128), _empty(1, queries, 64)


def _run(program, topology):
    """The seconds of each op, the bytes held for a moment beyond those that are left, and the notes."""

    def measured():
        program()
        return torch.cuda.max_memory_allocated()

    result = simulate(measured, topology, ranks=1, values=False)
    return {op.op: op.end - op.start for op in result.op_log}, result.returns[0], " ".join(result.notes)


@pytest.fixture
def roomy(toy):
    return toy(memory="80 GiB")


def test_without_a_table_attention_takes_its_arithmetic_or_its_gathered_bytes(roomy):
    seconds, _, notes = _run(lambda: _attention(100, 128, learns=True), roomy)
    forward = 2 * 100 * 128 * 1024 * (576 + 512) / 2e12
    assert (seconds["sparse_forward"], seconds["sparse_backward"]) == approx((forward, 2.5 * forward))
    assert "no tuning table times this sparse_forward" in notes
    assert _run(lambda: _attention(100, 1), roomy)[0]["sparse_forward"] == approx(100 * 1024 * 1152 / 1e11, rel=0.01)


def test_the_indexers_loss_takes_the_arithmetic_of_its_three_kernels(roomy):
    def program():
        student = [each.requires_grad_() for each in _indexer(100, 4096)]
        teacher = _empty(1, 100, 128, 576), _empty(1, 4096, 576), torch.empty(1, 100, 128)
        indexer_loss(*student, *teacher, torch.empty(1, 100, 1024, dtype=torch.int32), scale=1).sum().backward()

    seconds, slots = _run(program, roomy)[0], 100 * 1024
    expected = [2 * slots * products / 4e12 for products in (128 * 576 + 64 * 128, 3 * 64 * 128)]
    assert [seconds["indexer_loss"], seconds["indexer_loss_backward"]] == approx(expected)


@pytest.mark.parametrize(
    ("first_pos", "pool", "pairs"),
    [(lambda: 0, 1, 1000 * 1001 / 2), (lambda: 5000, 1, 1000**2), (lambda: torch.tensor([1999]), 4, 624_500)],
)
def test_scoring_counts_only_the_visible_pairs(roomy, first_pos, pool, pairs):
    seconds = _run(lambda: index_scores(*_indexer(1000, 1000), first_pos=first_pos(), pool=pool), roomy)[0]
    assert seconds["index_scores"] == approx(2 * pairs * 64 * 128 / 4e12)


def test_a_tables_row_is_scaled_by_flops(toy, tuning_dir):
    attended = AttendShape(128, 2048, 128, 576, 512, 2)
    for op, shape in (ATTEND, attended), (GRADIENT, attended), (SCORE, ScoreShape(1, 128, 4096, 64, 128, 2)):
        write(tuning_dir, row(shape, list(op.menus["portable"])[-1]) | {"ms": {"random": 8}}, op=op)

    def program():
        _attention(96, 128, learns=True)
        index_scores(*_indexer(96, 2048), first_pos=2048)

    seconds, _, notes = _run(program, toy(memory="80 GiB", tables="sm_90"))
    assert [seconds[op.name] for op in (ATTEND, GRADIENT, SCORE)] == approx([3e-3] * 3)
    assert "tuning table" not in notes


def test_scoring_in_fp8_is_costed_as_in_16_bits_until_a_table_times_it(toy, tuning_dir):
    def program():
        *given, weights = _indexer(96, 2048)
        (q, q_scales), (keys, key_scales) = map(quantize_index, given)
        index_scores(q, keys, weights, first_pos=2048, q_scales=q_scales, key_scales=key_scales)

    rows = [row(ScoreShape(1, 128, 4096, 64, 128, size), "16x32") | {"ms": {"random": 4 * size}} for size in (2, 1)]
    for count, expected in (1, 3e-3), (2, 1.5e-3):
        write(tuning_dir, rows[count - 1], op=SCORE)
        forget()
        seconds, _, notes = _run(program, toy(memory="80 GiB", tables="sm_90"))
        assert (seconds["index_scores"], "in FP8" in notes) == (approx(expected), count == 1)


def test_select_keys_costs_its_two_parts_and_holds_one_chunk_of_scores(roomy):
    def apart():
        select_pools(index_scores(*_indexer(4096, 4096), first_pos=0), 64, pool=1, first_pos=0)

    together = _run(lambda: select_keys(*_indexer(4096, 4096), 64, first_pos=0), roomy)[0]
    assert together["select_keys"] == approx(sum(_run(apart, roomy)[0].values()))
    peak = _run(lambda: select_keys(*_indexer(2**15, 2**15), 64, first_pos=0), roomy)[1]
    given = 512 + 8 + 4 + 8
    assert peak / MIB == approx(given + 512, abs=2)


def test_attention_holds_its_kernels_temporaries(roomy):
    cache, parts = 4.5, _run(lambda: _attention(1, 128), roomy)[1] / MIB
    assert parts > cache + 0.27 + 2 * 0.25
    q, out, indices = 288, 256, 8
    peak = _run(lambda: _attention(2048, 128, learns=True), roomy)[1] / MIB
    assert peak == approx(2 * (q + cache) + out + indices + 2 * cache + 288, abs=4)


def test_empty_calls_and_real_values_are_costed_too():
    def program():
        q, keys, weights = (each.zero_() for each in _indexer(4, 8))
        for tokens in (
            select_keys(q, keys, weights, 2, first_pos=0),
            select_keys(q, keys[:, :0], weights, 0, first_pos=0),
        ):
            sparse_attention(q, keys, tokens, value_dim=64, scale=1)
        index_scores(q[:, :0], keys, weights[:, :0], first_pos=torch.tensor([3]))

    assert 0 < simulate(program, "h100-8", ranks=1).seconds < 1e-3


def test_grouped_attention_pays_for_its_gathered_rows_and_in_backward_for_whole_tiles(roomy):
    def seconds(n, block):
        def program():
            q, kv = _empty(1, 1024, 32, 128).requires_grad_(), _empty(1, 2**17, 2, 128).requires_grad_()
            lists = torch.empty(1, 1024, 1, n, dtype=torch.int32)
            grouped_sparse_attention(q, kv, kv, lists, block=block).sum().backward()

        times, _, notes = _run(program, roomy)
        assert "has not been held to a GPU" in notes
        return [
            next(time for op, time in times.items() if name in op) for name in ("grouped_forward", "grouped_backward")
        ]

    half, blocks, tokens = seconds(2, 128), seconds(4, 128), seconds(512, 1)
    assert (blocks[0], tokens[0]) == (approx(2 * half[0], rel=0.1), approx(blocks[0], rel=0.02))
    assert tokens[1] > 4 * blocks[1]
