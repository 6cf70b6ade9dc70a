"""Commands whose options come from the ops."""

from collections.abc import Callable, Iterable
from inspect import Parameter, Signature, signature


def options_of(function: Callable[..., object]) -> list[Parameter]:
    """All but its first parameter, which the command fills by itself."""
    return list(signature(function).parameters.values())[1:]


def flag_of(option: Parameter) -> str:
    """As a user types it."""
    return "--" + option.name.replace("_", "-")


def add_options(command: Callable[..., None], options: Iterable[Parameter]) -> None:
    """Make typer see `options` before the command's own. The command gets their values in its `**` parameter."""
    own = [each for each in signature(command).parameters.values() if each.kind != Parameter.VAR_KEYWORD]
    vars(command)["__signature__"] = Signature([each.replace(kind=Parameter.KEYWORD_ONLY) for each in (*options, *own)])
