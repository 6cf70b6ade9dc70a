"""Checking the fields of a config's dataclass, which users may have typed."""

from dataclasses import fields
from typing import Any, get_args


def check_fields(config: Any, **allowed: tuple[int, ...]) -> None:
    """Each field must be of its declared type, and each named one among its integers."""
    owner = type(config).__name__
    for field in fields(config):
        name, value = field.name, getattr(config, field.name)
        kinds: Any = get_args(field.type) or (field.type,)
        if name in allowed and (type(value) is not int or value not in allowed[name]):
            raise ValueError(f"{owner}.{name} must be one of {allowed[name]}, got {value!r}")
        if not isinstance(value, kinds):
            raise TypeError(f"{owner}.{name} must be a {kinds[0].__name__}, got {value!r}")
