"""Importing this takes from Triton's interpreter two chores that change no result, and half of its time."""

from dataclasses import replace

from triton.runtime import interpreter

# It widens every integer operation to test for overflow, and outside debug mode throws the answer away.
_builder = interpreter.interpreter_builder
_builder.options = replace(_builder.options, sanitize_overflow=_builder.options.debug)

# It patches the whole language at every call of a device function. Once for each module in a launch is enough.
_patch, _launch, _patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()


def _patch_once(function):
    if function.__module__ in _patched:
        return None
    _patched.add(function.__module__)
    return _patch(function)


def _launch_afresh(self, *arguments, **options):
    _patched.clear()
    return _launch(self, *arguments, **options)


interpreter._patch_lang, interpreter.GridExecutor.__call__ = _patch_once, _launch_afresh
