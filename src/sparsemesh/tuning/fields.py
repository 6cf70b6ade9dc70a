"""Checking the fields of a config's dataclass, which users may have typed."""

from collections.abc import Mapping


def require_choices(config: object, allowed: Mapping[str, tuple[int, ...]]) -> None:
    """Raise ValueError unless each named field is one of its integers."""
    for name, choices in allowed.items():
        value = getattr(config, name)
        if type(value) is not int or value not in choices:
            raise ValueError(f"{type(config).__name__}.{name} must be one of {choices}, got {value!r}")


def require_type(config: object, kind: type, *names: str, optional: bool = False) -> None:
    """Raise TypeError unless each named field is of this kind."""
    for name in names:
        value = getattr(config, name)
        if not isinstance(value, kind) and not (optional and value is None):
            raise TypeError(f"{type(config).__name__}.{name} must be a {kind.__name__}, got {type(value).__name__}")
