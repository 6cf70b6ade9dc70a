"""Importing this takes from Triton's interpreter the chores that change no result, and most of its time.

Triton's front end checks, promotes and broadcasts types. It was written for the compiler and never sees a value, so the
calls that it makes to the builder for one operation on one set of types are noted once, and after that only made again,
to a quicker builder.
"""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import triton.language as tl
from quick_builder import QuickBuilder
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

REPLAY = True
"""Whether noted calls are used. A test turns it off, to compare."""

_builder = interpreter.interpreter_builder
_quick = QuickBuilder()
_quick.__dict__ = vars(_builder)  # The two are at the same place in the grid.
_HANDLES = (TensorHandle, interpreter.TensorDescHandle)
# What these make of constants is a constant.
_PURE = {"create_splat", "create_int_cast", "create_make_range"}


def _describe(value, handles):
    """All that the front end can see of an argument. Its handles, which hold the values, are added to `handles`."""
    kind = type(value)
    if kind is tl.tensor:
        handles.append(value.handle)
        return value.type.name
    if kind is int or value is None:
        return value
    if kind is tl.dtype:
        return kind, value.name
    if kind in (tuple, list, tl.tuple):
        return kind, *[_describe(each, handles) for each in value]
    if kind is tl.constexpr:
        return kind, _describe(value.value, handles)
    if kind is tl.core.tensor_descriptor:
        handles.append(value.handle)
        return kind, value.block_type.name
    if kind in (bool, float, str, slice, tl.PropagateNan) or isinstance(value, tl.dtype):
        return kind, repr(value)
    raise NotImplementedError


class _Notes:
    """Stands in for the builder during one operation, and writes what it is asked as a function of the handles."""

    def __init__(self, handles):
        self.variables, self.constants, self.lines = list(handles), {}, []
        self.signature = f"def replay({', '.join(map(self.spell, handles))}):"

    def spell(self, value):
        if type(value) in (list, tuple):
            return f"{type(value).__name__}([{', '.join(map(self.spell, value))}])"
        if isinstance(value, _HANDLES) and not any(value is known for known in self.constants.values()):
            return f"variable{[*map(id, self.variables)].index(id(value))}"
        self.constants[name := f"constant{len(self.constants)}"] = value
        return name

    def __getattr__(self, name):
        member = getattr(_builder, name)
        return partial(self.call, name, member) if callable(member) else member

    def call(self, name, method, *arguments):
        result, spelled = method(*arguments), ", ".join(map(self.spell, arguments))
        if name.startswith("get_") or (name in _PURE and "variable" not in spelled):
            self.constants[f"constant{len(self.constants)}"] = result
        else:
            self.lines.append(f"variable{len(self.variables)} = {self.spell(getattr(_quick, name))}({spelled})")
            self.variables.append(result)
        return result

    def as_function(self, result):
        self.lines += [
            f"result = {self.spell(object.__new__)}({self.spell(tl.tensor)})",
            f"result.__dict__ = attributes = {self.spell(dict(vars(result)))}.copy()",
            f"attributes['handle'] = {self.spell(result.handle)}",
            "return result",
        ]
        exec("\n    ".join([self.signature, *self.lines]), self.constants)
        return self.constants["replay"]


def _noting(operation):
    """One of the language's operations, as the interpreter calls it."""
    replays, tensor = {}, tl.tensor

    def run(*arguments, _semantic=None, **options):
        semantic = interpreter.interpreter_semantic
        if not REPLAY or semantic.builder is not _builder:
            return operation(*arguments, **options, _semantic=semantic)
        handles, key = [], [*options]
        try:
            for each in (*arguments, *options.values()) if options else arguments:
                if type(each) is tensor:  # Most are, and a call for each would be slow.
                    handles.append(each.handle)
                    key.append(each.type.name)
                else:
                    key.append(each if type(each) is int else _describe(each, handles))
        except NotImplementedError:
            return operation(*arguments, **options, _semantic=semantic)
        if replay := replays.get(key := tuple(key)):
            return replay(*handles)
        # In `x * x` there is no telling which operand went where.
        if len(set(map(id, handles))) < len(handles):
            return operation(*arguments, **options, _semantic=semantic)
        semantic.builder = notes = _Notes(handles)
        try:
            result = operation(*arguments, **options, _semantic=semantic)
        finally:
            semantic.builder = _builder
        if type(result) is tl.tensor:
            replays[key] = notes.as_function(result)
        return result

    return run


interpreter._patch_attr = lambda owner, name, operation, *_: setattr(owner, name, _noting(operation))

# It patches the whole language at every launch and every call of a device function, though nothing here compiles.
_patch, _patched = interpreter._patch_lang, set()


def _patch_once(function):
    if function.__module__ not in _patched:
        _patched.add(function.__module__)
        _patch(function)
    return _NOTHING_TO_UNDO


_NOTHING_TO_UNDO = SimpleNamespace(restore=lambda: None)
interpreter._patch_lang = _patch_once

# It widens every integer operation to test for overflow, and outside debug mode throws the answer away.
_builder.options = replace(_builder.options, sanitize_overflow=_builder.options.debug)

# It builds its table of dtypes anew for each look-up.
_numpy_dtype, _numpy_dtypes = interpreter._get_np_dtype, {}
interpreter._get_np_dtype = lambda dtype: (
    _numpy_dtypes.get(dtype.name) or _numpy_dtypes.setdefault(dtype.name, _numpy_dtype(dtype))
)
