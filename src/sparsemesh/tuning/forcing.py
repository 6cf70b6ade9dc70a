"""Reading a config that a user wrote out as JSON."""

import json
from dataclasses import MISSING, fields, is_dataclass
from typing import Any, TypeVar, get_type_hints

Config = TypeVar("Config")


def parse_config(kind: type[Config], text: str) -> Config:
    """Build a dataclass, and those inside it, from an object of their fields. Raise ValueError with the reason."""
    try:
        config: Config = _build(kind, json.loads(text), "the config")
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON: {error}") from error
    return config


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
    values = {
        name: _build(kinds[name], value, repr(name)) if is_dataclass(kinds[name]) else value
        for name, value in data.items()
    }
    try:
        return kind(**values)
    except (TypeError, ValueError) as error:
        raise ValueError(f"in {where}, {error}") from error
