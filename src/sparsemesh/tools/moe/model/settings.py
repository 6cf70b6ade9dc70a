"""What `bench model` was asked for."""

from enum import StrEnum
from typing import NamedTuple

from sparsemesh.tools.bench.report import OURS

STOCK, COMPILED = "stock", ", compiled"


class Job(StrEnum):
    """In the order in which they run. Generation needs no adapter, and the trainer should meet cold caches."""

    host = "host"
    generate = "generate"
    trainer = "trainer"
    step = "step"
    all = "all"


class Compiled(StrEnum):
    """Which sides also train with their layers compiled."""

    both = "both"
    ours = "ours"
    none = "none"


class Factors(StrEnum):
    """The dtypes of an adapter, and so of its gradients and of AdamW's state."""

    float32 = "float32"
    bfloat16 = "bfloat16"


class Variant(NamedTuple):
    """One way to run the model."""

    is_ours: bool
    is_compiled: bool = False

    def __str__(self) -> str:
        return (OURS if self.is_ours else STOCK) + COMPILED * self.is_compiled


PLAIN = (Variant(False), Variant(True))


class Settings(NamedTuple):
    """The model, and what it trains on."""

    model: str
    batch_size: int
    seq_len: int
    layers: int | None
    rank: int | None
    compiled: Compiled
    format: str | None
    attention: str | None
    """transformers' `attn_implementation`."""
    factors: Factors

    @property
    def variants(self) -> list[Variant]:
        """Stock is first, since it is the reference. Ours compiles before stock, so it inherits nothing from it."""
        sides = {Compiled.both: (True, False), Compiled.ours: (True,), Compiled.none: ()}[self.compiled]
        return [*PLAIN, *(Variant(is_ours, True) for is_ours in sides)]
