"""The interpreter gives the same bits with and without the tests' short cut."""

from functools import partialmethod
from unittest.mock import Mock

import pytest
import torch
from moe_cases import assert_same_bits, make_case
from sparse_cases import attention_results, lists, normal

from sparsemesh import select_keys, sparse_attention

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels run on the GPU")


def layer():
    return make_case(9, 24, 13, 2, bias=True, activation="gpt_oss", interleaved=True).run()


def attention():
    chosen = select_keys(normal(1, 2, 4, 32), normal(1, 70, 32), normal(1, 2, 4), 9, first_pos=60)
    q, kv = normal(1, 2, 3, 27), normal(1, 24, 27)
    results = attention_results(sparse_attention, q, kv, lists(1, 2, 20, 24), True, value_dim=21, scale=0.2)
    return results | {"chosen": chosen}


@pytest.mark.parametrize("work", [layer, attention])
def test_replaying_changes_no_bit_and_spares_the_front_end(work, monkeypatch):
    from triton.runtime.interpreter import interpreter_semantic as front_end

    work()
    monkeypatch.setattr(front_end, "broadcast_impl_value", calls := Mock(wraps=front_end.broadcast_impl_value))
    replayed, few = work(), calls.call_count
    monkeypatch.setattr("quick_interpreter.REPLAY", False)
    assert_same_bits(replayed, work())
    assert 10 * few < calls.call_count


def test_each_operation_of_the_quick_builder_gives_what_tritons_does(monkeypatch):
    """Bits at the end cannot show a wrong type on the way. Stores give nothing, and are left to the test above."""
    from quick_builder import QuickBuilder
    from triton.runtime.interpreter import InterpreterBuilder

    quick, compared = QuickBuilder(), set()

    def both(builder, name, stock, *arguments, **options):
        expected = stock(builder, *arguments, **options)
        if builder is not quick:
            results = getattr(quick, name)(*arguments, **options), expected
            ours, theirs = ((each.dtype, each.data.dtype, each.data.shape, each.data.tobytes()) for each in results)
            assert ours == theirs, name
            compared.add(name)
        return expected

    names = {name for name in vars(QuickBuilder) if not name.startswith("_") and not name.endswith("_store")}
    monkeypatch.setattr("quick_interpreter.REPLAY", False)
    for name in names:
        monkeypatch.setattr(InterpreterBuilder, name, partialmethod(both, name, getattr(InterpreterBuilder, name)))
    layer()
    attention()
    assert compared == names
