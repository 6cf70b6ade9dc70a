"""Keeping real checkpoints safe from a run that has no values to put in their place."""

import io
import os
import pickle
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsemesh.sim.compute.shapes import has_values, needs_values
from sparsemesh.sim.ranks.devices import local
from sparsemesh.sim.ranks.patches import Patches
from sparsemesh.sim.ranks.rank import this_rank
from sparsemesh.sim.source import calling_line, is_users, remoteness


def guard_checkpoints(patches: Patches) -> None:
    """Skip saving. From then on skip removing and renaming too, as a program that has saved drops what it had."""
    from torch.distributed.checkpoint import state_dict_saver  # It takes a second.

    guard = _Guard()
    patches.function([torch], "save", partial(guard.save, torch.save))
    patches.function([state_dict_saver], "_save_state_dict", guard.skip_saving)
    # Libraries need these for their own locks and caches.
    for module, name in (os, "remove"), (os, "unlink"), (os, "rename"), (os, "replace"), (shutil, "move"):
        patches.function([module], name, partial(guard.displace, getattr(module, name)), is_users)
    for name in "unlink", "rename", "replace":
        patches.method(Path, name, guard.displace, is_users)
    # With this, a library's trainer keeps only its last few checkpoints.
    patches.function([shutil], "rmtree", partial(guard.displace, shutil.rmtree), lambda file: remoteness(file) < 2)


class _Guard:
    def __init__(self) -> None:
        self._has_skipped = False

    def save(self, original: Callable[..., None], obj: object, f: Any, *args: Any, **options: Any) -> None:
        """Bookkeeping goes to a new file only: over an old one, it would no longer match the weights beside it."""
        is_open = hasattr(f, "write")
        if (is_open or not os.path.exists(f)) and _has_all_values(obj):
            original(obj, f, *args, **options)
        elif is_open:
            this_rank().fail(needs_values("torch.save to write", "Give it a path in place of an open file."))
        else:
            self.skip_saving()

    def skip_saving(self, *_: Any, **__: Any) -> None:
        self._has_skipped = True
        this_rank().job.note(f"the checkpoint at {calling_line()} was not written, as there are no values")

    def displace(self, original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if not self._has_skipped:
            return original(*args, **options)
        this_rank().job.note(f"nothing was removed or renamed at {calling_line()}, as a checkpoint was not written")
        return None


def _has_all_values(obj: object) -> bool:
    """Tensors may lie within any object, such as a module, so they are found as saving would find them."""
    found = []

    class Search(pickle.Pickler):
        def persistent_id(self, part: object) -> int | None:
            if not isinstance(part, Tensor):
                return None
            found.append(has_values(local(part)))
            return len(found)

    Search(io.BytesIO()).dump(obj)
    return all(found)
