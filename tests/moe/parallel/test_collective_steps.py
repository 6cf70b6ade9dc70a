"""The steps around the all-to-alls, on both backends, against lists that are built one token at a time."""

from itertools import pairwise

import pytest
import torch

from sparsemesh.moe.parallel.collectives import operators
from sparsemesh.moe.parallel.collectives.backends.triton import planning
from sparsemesh.moe.parallel.collectives.plan import returned_width, schedule_of
from sparsemesh.moe.parallel.sizes import count_chunks, padded
from sparsemesh.moe.parallel.terms import PIECES

pytestmark = pytest.mark.usefixtures("dirty_memory")


def by_exchange(pairs, own, chunks):
    """`pairs` are (rank, piece, ...) in order of rank. Each gets its exchange in front."""
    cuts = [PIECES * cut // max(chunks - 1, 1) for cut in range(max(chunks, 2))]
    exchange_of = [number for number, pair in enumerate(pairwise(cuts), 1) for _ in range(*pair)]
    return sorted((0 if rank == own else exchange_of[piece], rank, piece, *rest) for rank, piece, *rest in pairs)


@pytest.mark.parametrize(
    ("ranks", "experts", "tokens", "top_k", "forced", "others_slots", "dtype"),
    [
        (1, 5, 70, 2, None, 2**30, torch.int32),
        (3, 2, 109, 3, 6, 0, torch.int64),
        (2, 2**15, 5, 5, 1, 0, torch.int64),
        (3, 2, 20, 1, None, 2 * 3 * 1024 // 2 - 11, torch.int64),  # An expert's rows are just too few for three chunks.
        (3, 2, 20, 1, None, 2 * 3 * 1024 // 2 - 10, torch.int64),
        (3, 2, 20, 1, None, 2**31 - 1, torch.int64),
    ],
)
def test_every_token_has_its_place(device, monkeypatch, ranks, experts, tokens, top_k, forced, others_slots, dtype):
    chunks = count_chunks((tokens * top_k + (ranks - 1) * others_slots) // ranks, experts, ranks, forced)
    monkeypatch.setattr(planning, "_SLOTS_A_STEP", 16)  # A piece takes several blocks.
    own, generator, piece = ranks // 2, torch.Generator().manual_seed(0), -(-tokens // PIECES)
    indices = torch.randint(-1, ranks * experts + 1, (tokens, top_k), generator=generator, dtype=dtype)
    indices[1], indices[2, 0] = -1, torch.iinfo(dtype).min + 1  # Narrowed to 32 bits, an int64 would be expert 1.
    values, weights = torch.randn(tokens, 5, generator=generator), torch.rand(tokens, top_k, generator=generator)
    owners = (indices // experts).tolist()
    ranked = [
        (rank, token // piece, token) for rank in range(ranks) for token in range(tokens) if rank in owners[token]
    ]
    order = by_exchange([(*each, number) for number, each in enumerate(ranked)], own, chunks)
    asked = torch.tensor(
        [[n % experts if n // experts == r else experts for n in indices[t].tolist()] for r, _, t in ranked]
    )

    indices, values, bits = (each.to(device) for each in (indices, values, weights.bfloat16().view(torch.int16)))
    sent, received = table = operators.count_tokens(indices, ranks, experts, 7)
    assert sent[:, :2].tolist() == [[7, tokens * top_k]] * ranks
    received.copy_(sent)[1:, 1] = others_slots  # The rank gets back what it sends.
    schedule = schedule_of(*table.tolist(), tokens, experts, own, forced)
    assert (schedule.chunks, schedule.rows) == (chunks, (asked < experts).sum())
    spans = [range(each.outbound.start, each.outbound.stop) for each in schedule.exchanges]
    assert [number for number, span in enumerate(spans) for _ in span] == [each[0] for each in order]

    places, routing = operators.place_tokens(indices, bits, table, experts, own, forced)
    assert sorted(places[places >= 0].tolist()) == list(range(len(ranked)))
    (inbound, outbound), staying = values.new_zeros(2, len(ranked), 5).half(), len(spans[0])
    operators.dispatch_rows(values, places, inbound, outbound, staying, zeros := places.new_ones(150))
    assert not any(each.any() for each in (inbound[staying:], outbound[:staying], zeros))
    assert torch.equal(inbound + outbound, values[[each[3] for each in order]].half())

    routing = torch.nn.functional.pad(routing[: len(ranked)], (0, 0, 0, 9), value=1)
    groups, payload = operators.admit_tokens(routing, table, bits.dtype, experts, own, chunks)
    expected = [(asked[each[4]] * chunks + each[0] % chunks).tolist() for each in order]
    assert groups.tolist() == expected + [[-1] * top_k] * 9

    # Each expert's result is its token's number, and the weights return in the place of their gradient.
    slots = torch.arange(groups.numel(), dtype=torch.int32, device=device).view_as(groups)
    slots[groups >= experts * chunks] = -1
    results = values.new_tensor([each[3] for each in order]).repeat_interleave(top_k)[:, None].repeat(1, 5).half()
    returned, is_routed = results.new_empty(len(order), returned_width(5, top_k, results.dtype)), indices >= 0
    for span in spans:
        operators.return_rows(
            slots, span.start, span.stop, results, None, payload.float().flatten(), returned[span.start :]
        )
    out, back = values.new_empty(tokens, 5), values.new_empty(tokens, top_k)
    for first, end in ((0, 3), (3, tokens)):
        operators.collect_rows(places, first, end, returned, out, back)
    is_routed &= indices < ranks * experts
    assert torch.equal(back.short(), bits * is_routed)
    assert out.tolist() == [[token * count] * 5 for token, count in enumerate(is_routed.sum(1).tolist())]


def test_padding_is_small_and_leaves_few_sizes():
    sizes = {size: padded(size) for size in range(2**14)}
    assert all(size <= found <= size * 33 / 32 for size, found in sizes.items())
    assert len({sizes[size] for size in range(2**13 + 1, 2**14)}) == 32
