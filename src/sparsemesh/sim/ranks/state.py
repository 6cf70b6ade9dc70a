"""What a process has one of, and each rank needs its own of. It is swapped at every turn."""

import builtins
import logging
import os
import random
import sys
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.utils._device
from torch.distributed import distributed_c10d

_BACKENDS: Any = torch.backends


class Slot(NamedTuple):
    """One piece of global state."""

    get: Callable[[], Any]
    set: Callable[[Any], object]
    first: Callable[[int], Any]
    """The value with which a rank starts."""


def item(mapping: MutableMapping[str, Any], key: str, first: Callable[[int], Any]) -> Slot:
    """An entry of a namespace."""
    return Slot(partial(mapping.get, key), partial(mapping.__setitem__, key), first)


def random_slots() -> list[Slot]:
    """Real processes start apart, so ranks do: a program that forgets to share its weights shows it."""
    return [
        Slot(torch.get_rng_state, torch.set_rng_state, lambda rank: torch.Generator().manual_seed(rank).get_state()),
        Slot(random.getstate, random.setstate, lambda rank: random.Random(rank).getstate()),
        Slot(np.random.get_state, np.random.set_state, lambda rank: np.random.RandomState(rank).get_state()),
    ]


def _group_registry() -> list[Slot]:
    """The Python half. torch can keep the C++ half apart for each thread by itself."""
    c10d = vars(distributed_c10d)
    tables = ("_pg_map", "_pg_names", "_pg_group_ranks", "_pg_backend_config", "_tags_to_pg", "_pg_to_tag")
    return [
        *(item(c10d, name, lambda _: {}) for name in tables),
        *(item(c10d, name, lambda _: None) for name in ("_backend", "_default_pg_init_method")),
        item(c10d, "_group_count", lambda _: 0),
        item(c10d, "_world", lambda _: distributed_c10d._World()),
    ]


def _environment(ranks: int, per_node: int) -> Slot:
    """What `torchrun` sets. Only what differs is written, because each write is a system call."""

    def first(rank: int, outside: dict[str, str] = dict(os.environ)) -> dict[str, str]:  # noqa: B006
        node, local = divmod(rank, per_node)
        numbers = {
            **{"RANK": rank, "ROLE_RANK": rank, "LOCAL_RANK": local, "GROUP_RANK": node},
            **{"WORLD_SIZE": ranks, "ROLE_WORLD_SIZE": ranks, "GROUP_WORLD_SIZE": -(-ranks // per_node)},
            **{"LOCAL_WORLD_SIZE": min(per_node, ranks - node * per_node), "MASTER_PORT": 29500},
        }
        names = {"MASTER_ADDR": "127.0.0.1", "TORCHELASTIC_RUN_ID": "simulated"}
        # Told that there is no GPU, accelerate would otherwise train each rank by itself.
        names |= {"ACCELERATE_USE_CPU": "true", "OMP_NUM_THREADS": outside.get("OMP_NUM_THREADS", "1")}
        return outside | names | {name: str(number) for name, number in numbers.items()}

    def put(wanted: dict[str, str]) -> None:
        now = dict(os.environ)
        for name in now.keys() - wanted.keys():
            del os.environ[name]
        os.environ.update(wanted.items() - now.items())

    return Slot(lambda: dict(os.environ), put, first)


def setting(get: Callable[[], Any], put: Callable[[Any], object]) -> Slot:
    """Ranks start with what the process has. It is written only when it differs, as some are slow to write."""
    outside = get()
    return Slot(get, lambda value: value == get() or put(value), lambda _: outside)


def _precisions() -> tuple[str | None, str, str]:
    """An old setting and two new ones. torch refuses to tell the old one if they disagree."""
    old = None
    with suppress(RuntimeError):
        old = torch.get_float32_matmul_precision()
    return old, _BACKENDS.cuda.matmul.fp32_precision, _BACKENDS.mkldnn.matmul.fp32_precision


def _set_precisions(values: tuple[str | None, str, str]) -> None:
    torch.set_float32_matmul_precision(values[0] or "highest")
    _BACKENDS.cuda.matmul.fp32_precision, _BACKENDS.mkldnn.matmul.fp32_precision = values[1:]


def _torch_settings() -> list[Slot]:
    return [
        setting(torch.get_default_dtype, torch.set_default_dtype),
        setting(_precisions, _set_precisions),
        setting(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        setting(torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        *(
            setting(getattr(torch.backends.cuda, f"{name}_enabled"), getattr(torch.backends.cuda, f"enable_{name}"))
            for name in ("flash_sdp", "mem_efficient_sdp", "math_sdp", "cudnn_sdp")
        ),
        item(vars(torch.utils._device), "CURRENT_DEVICE", lambda _: None),
    ]


def _output() -> list[Slot]:
    """Programs silence all ranks but one, in each of these ways."""
    root, handlers = logging.root, list(logging.root.handlers)
    names = [(vars(sys), "stdout"), (vars(sys), "stderr"), (vars(sys), "excepthook"), (vars(builtins), "print")]
    return [
        *(setting(partial(space.get, name), partial(space.__setitem__, name)) for space, name in names),
        setting(lambda: root.level, root.setLevel),
        item(vars(root), "handlers", lambda _: list(handlers)),
    ]


def _accelerate(name: str) -> Slot:
    """Its objects, and so transformers' Trainer, keep the rank in a dict of their class. A rank may import it late."""

    def kind() -> Any:
        return getattr(sys.modules.get("accelerate.state"), name, None)

    def put(state: dict[str, Any] | None) -> None:
        if kind():
            kind()._shared_state = {} if state is None else state

    return Slot(lambda: kind() and kind()._shared_state, put, lambda _: None)


def process_slots(ranks: int, per_node: int) -> list[Slot]:
    """Those of any rank program."""
    place = [_environment(ranks, per_node), setting(os.getcwd, os.chdir)]
    libraries = map(_accelerate, ("PartialState", "AcceleratorState", "GradientState"))
    return [*random_slots(), *_group_registry(), *place, *_torch_settings(), *_output(), *libraries]


@contextmanager
def swapped_in(slots: list[Slot], values: list[Any]) -> Iterator[None]:
    """Put a rank's values in place, and afterwards keep in `values` what it made of them."""
    for slot, value in zip(slots, values, strict=True):
        slot.set(value)
    try:
        yield
    finally:
        values[:] = [slot.get() for slot in slots]


@contextmanager
def restored(slots: list[Slot]) -> Iterator[None]:
    """Leave the process as it was."""
    values = [slot.get() for slot in slots]
    try:
        yield
    finally:
        for slot, value in zip(slots, values, strict=True):
            slot.set(value)
