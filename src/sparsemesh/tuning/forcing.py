"""Reading a config that a user wrote out as JSON."""

from dataclasses import MISSING, fields, is_dataclass
from types import NoneType
from typing import Any, TypeVar, get_args, get_type_hints

from sparsemesh.core.textfile import parse_json

Config = TypeVar("Config")


def parse_config(kind: type[Config], text: str) -> Config:
    """Build a dataclass, and those inside it, from an object of their fields. Raise ValueError with the reason."""
    config: Config = _build(kind, parse_json(text), "the config")
    return config


def _field(kind: Any, data: Any, where: str) -> Any:
    """A dataclass is built, an optional one unless it is null, and anything else is left for its owner to check."""
    if NoneType in get_args(kind) and data is not None:
        kind = get_args(kind)[0]
    return _build(kind, data, where) if is_dataclass(kind) else data


def _build(kind: Any, data: Any, where: str) -> Any:
    known = {field.name: field for field in fields(kind)}
    if not isinstance(data, dict):
        raise ValueError(f"{where} must be an object with the fields {', '.join(known)}")
    if unknown := [name for name in data if name not in known]:
        raise ValueError(f"{where} has no field {unknown[0]!r}; its fields are {', '.join(known)}")
    if missing := [
        name for name, field in known.items() if field.default is field.default_factory is MISSING and name not in data
    ]:
        raise ValueError(f"{where} needs the field {missing[0]!r}")
    kinds = get_type_hints(kind)
    values = {name: _field(kinds[name], value, repr(name)) for name, value in data.items()}
    try:
        return kind(**values)
    except (TypeError, ValueError) as error:
        raise ValueError(f"in {where}, {error}") from error
