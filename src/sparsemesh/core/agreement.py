"""What the ranks of a group must have in common for a call, as numbers that they can send each other and compare."""

import struct
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

Terms = Mapping[str, Any]
"""Each value by the name that an error gives it. A rank that has refused its own arguments sends empty strings."""

_WORDS = 3
"""Of one value's text."""


def as_text(value: object) -> str:
    """As it is sent and shown."""
    return str(value).removeprefix("torch.")


def as_words(terms: Terms) -> tuple[int, ...]:
    """Numbers that fit int64. They are all zero for a rank that has refused."""
    return _encoded(tuple(terms.values()))


@lru_cache(maxsize=256)
def _encoded(values: tuple[object, ...]) -> tuple[int, ...]:
    text = b"".join(struct.pack(f"{8 * _WORDS}s", as_text(value).encode()) for value in values)
    return struct.unpack(f"{_WORDS * len(values)}q", text)


def _decoded(words: Sequence[int]) -> list[str]:
    texts = struct.iter_unpack(f"{8 * _WORDS}s", struct.pack(f"{len(words)}q", *words))
    return [text.rstrip(b"\0").decode() for (text,) in texts]


def refusal(op: str, rank: int) -> str:
    """What the others are told of a rank that raised an error of its own."""
    return f"rank {rank} of the group refused its arguments to {op}; its own error says why"


def check_agreement(op: str, terms: Terms, everyones: list[list[int]]) -> None:
    """Raise ValueError unless all ranks have sent the same words."""
    for rank, words in enumerate(everyones):
        if not any(words):
            raise ValueError(refusal(op, rank))
    if rank := next((rank for rank, words in enumerate(everyones) if words != everyones[0]), 0):
        pairs = zip(terms, _decoded(everyones[0]), _decoded(everyones[rank]), strict=True)
        name, first, other = next(pair for pair in pairs if pair[1] != pair[2])
        raise ValueError(
            f"the ranks disagree on {name}: rank 0 of the group has {first}, and rank {rank} has {other}; "
            f"give {op} the same on every rank"
        )
