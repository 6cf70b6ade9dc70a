"""Every contract, in the order in which they run. The list is the same on every rank, at any size."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from sparsemesh.checks.collectives import hazards, movement, ordering, reductions
from sparsemesh.checks.collectives.rows import Finding, contract_name
from sparsemesh.checks.collectives.stage import Stage
from sparsemesh.checks.collectives.values import DTYPES, Op

Check = Callable[[Stage], Finding]


class Contract(NamedTuple):
    """One promise, and how it is tried."""

    operation: str
    variant: str
    check: Check
    dtype: torch.dtype | None = torch.int64
    large: bool = False
    asynchronous: bool = False
    in_subgroups: bool = False

    @property
    def dtype_name(self) -> str:
        """Empty for a contract that has no tensor."""
        return str(self.dtype or "").removeprefix("torch.")

    @property
    def name(self) -> str:
        """As its rows name it."""
        return contract_name(self.operation, self.variant, self.dtype_name)

    def but(self, how: str, **changes: object) -> "Contract":
        """The same promise, tried another way."""
        return self._replace(variant=f"{self.variant}, {how}", **changes)  # type: ignore[arg-type]


# Each of these is tried in every dtype, twice in the same buffers, large, through a handle, and in subgroups.
_BASIC = (
    Contract("all_reduce", "sum", reductions.all_reduce),
    Contract("broadcast", "last root", movement.broadcast),
    Contract("reduce", "sum, last root", reductions.reduce),
    Contract("all_gather", "into one tensor", movement.all_gather),
    Contract("all_gather", "to a list", partial(movement.all_gather, as_list=True)),
    Contract("reduce_scatter", "sum", reductions.reduce_scatter),
    Contract("gather", "middle root", movement.gather),
    Contract("scatter", "middle root", movement.scatter),
    Contract("send_recv", "batched ring", ordering.ring),
    Contract("send_recv", "message order", ordering.message_order),
    Contract("all_to_all", "equal splits", movement.all_to_all),
    Contract("all_to_all", "uneven splits", movement.uneven_all_to_all),
)


def _every_way(contract: Contract) -> Iterator[Contract]:
    for dtype in DTYPES:
        if dtype != contract.dtype:
            yield contract._replace(dtype=dtype)
    yield contract
    yield contract.but("again in the same buffers")
    yield contract.but("3 MiB", dtype=torch.float32, large=True)
    if contract.check is not ordering.ring:  # A batch always gives handles.
        yield contract.but("async", asynchronous=True)
        yield contract.but("3 MiB, async", dtype=torch.bfloat16, large=True, asynchronous=True)


def _other_reductions() -> Iterator[Contract]:
    for op in (Op.max, Op.min, Op.product, Op.avg):
        for dtype in DTYPES:
            if op != Op.avg or dtype.is_floating_point:
                yield Contract("all_reduce", op.value, partial(reductions.all_reduce, op=op), dtype)
        yield Contract("reduce_scatter", op.value, partial(reductions.reduce_scatter, op=op), torch.float32)
    yield Contract("all_reduce", "zero elements", reductions.empty_all_reduce, torch.float32)
    yield Contract("all_reduce", "three handles in flight", reductions.overlapping_all_reduces)
    yield Contract("reduce", "max, last root", partial(reductions.reduce, op=Op.max), torch.float32)
    yield Contract("reduce_scatter", "sum, from a list", partial(reductions.reduce_scatter, as_list=True))


def _other_routes() -> Iterator[Contract]:
    for root in ("first", "middle"):
        yield Contract("broadcast", f"{root} root", partial(movement.broadcast, root=root))
        yield Contract("reduce", f"sum, {root} root", partial(reductions.reduce, root=root))
    for root in ("first", "last"):
        yield Contract("gather", f"{root} root", partial(movement.gather, root=root))
        yield Contract("scatter", f"{root} root", partial(movement.scatter, root=root))
    yield Contract("send_recv", "batched ring, backwards", partial(ordering.ring, step=-1))
    yield Contract("all_to_all", "equal splits, as lists", partial(movement.all_to_all, as_list=True))
    yield Contract("barrier", "first rank late", partial(ordering.barrier, late="first"), None)
    yield Contract("barrier", "last rank late, async", partial(ordering.barrier, late="last"), None, asynchronous=True)


def _risky() -> Iterator[Contract]:
    """These come last, since a backend that gets them wrong may raise, and so end the run."""
    for op in (Op.max, Op.min):
        yield Contract("all_reduce", f"{op} with a NaN", partial(hazards.nan_in, op=op), torch.float32)
    yield Contract("all_reduce", "strided view", hazards.strided_all_reduce, torch.float32)
    yield Contract("broadcast", "strided view", hazards.strided_broadcast)
    for verb, splits in (("receives", movement.one_receives_nothing), ("sends", movement.one_sends_nothing)):
        check = partial(movement.uneven_all_to_all, splits=splits)
        yield Contract("all_to_all", f"uneven splits, a rank {verb} nothing", check)
    yield Contract("invalid_root", "broadcast on every rank", partial(ordering.invalid_root, alone=False))
    yield Contract("invalid_root", "reduce on one rank", partial(ordering.invalid_root, alone=True))


CONTRACTS = (
    *(way for contract in _BASIC for way in _every_way(contract)),
    *_other_reductions(),
    *_other_routes(),
    *(contract.but("even and odd ranks apart", in_subgroups=True) for contract in _BASIC),
    *_risky(),
)
