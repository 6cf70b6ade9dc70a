"""Replacing a function for as long as a simulation lasts, and for its ranks alone."""

import functools
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any
from unittest import mock

from sparsemesh.sim.ranks.rank import running_rank


def nothing(*_: Any, **__: Any) -> None:
    """For a call that has no meaning here."""


class _Replaced:
    """A library that is first imported during the run may keep this for good, so elsewhere it is the original.

    It is an object because a function, unlike a built-in, would turn into a method where a class holds it.
    """

    def __init__(self, original: Callable[..., Any], new: Callable[..., Any], callers: Callable[[str], bool]) -> None:
        functools.update_wrapper(self, original)
        self._original, self._new, self._callers = original, new, callers

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        chosen: Callable[..., Any] = self
        caller = sys._getframe(1).f_code.co_filename if running_rank() else None
        while isinstance(chosen, _Replaced):
            chosen = chosen._new if caller is not None and chosen._callers(caller) else chosen._original
        return chosen(*args, **kwargs)

    # As a key too, as in the compiler's tables of the functions that it knows.
    def __eq__(self, other: object) -> bool:
        return other is self or self._original == other

    def __hash__(self) -> int:
        return hash(self._original)


class Patches(ExitStack):
    """Undone when it is left. `namespaces` are those in which the program may hold a function by its own name."""

    def __init__(self, namespaces: Iterable[dict[str, Any]]) -> None:
        super().__init__()
        self._namespaces = list(namespaces)

    def value(self, owner: object, name: str, value: object) -> None:
        """Set an attribute, for every thread."""
        self.enter_context(mock.patch.object(owner, name, value, create=True))

    def function(
        self, owners: Iterable[object], name: str, new: Callable[..., Any], callers: Callable[[str], bool] = bool
    ) -> None:
        """Replace a function of some modules, for calls from the files that `callers` accepts."""
        for owner in owners:
            if (original := getattr(owner, name, None)) is not None:
                replaced = _Replaced(original, new, callers)
                for namespace in (vars(owner), *self._namespaces):
                    if namespace.get(name) is original:
                        self.callback(namespace.__setitem__, name, original)
                        namespace[name] = replaced

    def method(self, owner: type, name: str, new: Callable[..., Any], callers: Callable[[str], bool] = bool) -> None:
        """Replace a method. `new` gets the original first."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def either(*args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe(1)
            while caller.f_code is sys._getframe().f_code and caller.f_back:  # The method is replaced for others too.
                caller = caller.f_back
            is_chosen = running_rank() and callers(caller.f_code.co_filename)
            return new(original, *args, **kwargs) if is_chosen else original(*args, **kwargs)

        self.value(owner, name, staticmethod(either) if name == "__new__" else either)
