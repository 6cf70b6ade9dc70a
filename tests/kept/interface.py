"""What users' programs may name. Run this file to add what is new to interface.json; it never removes anything."""

import dataclasses
import inspect
import json
import re
from enum import Enum
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from typing import get_args

from typer.main import get_command

import sparsemesh
from sparsemesh.cli import app
from sparsemesh.sim.mesh.files import built_in_names
from sparsemesh.tools.op import tunables

RECORD = Path(__file__).with_suffix(".json")
_PACKAGES = ("sparsemesh", "sparsemesh.hf", "sparsemesh.sim", "sparsemesh.checks.collectives")
_OTHERS = (
    "sparsemesh.moe.reference.fused_moe",
    # The examples take these, and people copy examples.
    "sparsemesh.core.extras.EXTRAS",
    "sparsemesh.trial.models.outline",
    "sparsemesh.trial.text.default_text",
    "sparsemesh.trial.text.read_text",
)


def _parameters(function):
    """A positional one has its place, and an optional one its default."""
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        bare = str(each.replace(annotation=each.empty))
        yield f"{place}:{bare}" if each.kind <= each.POSITIONAL_OR_KEYWORD else bare


def _describe(name, thing):
    if not inspect.isclass(thing):
        yield name, list(_parameters(thing)) if inspect.isfunction(thing) else list(get_args(thing))
    elif issubclass(thing, Enum):
        yield name, list(thing.__members__)
    elif issubclass(thing, Exception):
        yield name, [base.__name__ for base in thing.__mro__[1:-3]]
    else:
        fields = [each.name for each in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
        members = {key: each for key, each in vars(thing).items() if key == "__call__" or not key.startswith("_")}
        methods = {key: each for key, each in members.items() if inspect.isfunction(each)}
        attributes = [f".{key}" for key in dict.fromkeys([*fields, *members]) if key not in (*methods, "model_config")]
        is_only_returned = name.count(".") > 1 and name != "sparsemesh.sim.Chip"
        yield name, attributes if is_only_returned else [*_parameters(thing), *attributes]
        yield from ((f"{name}.{key}", list(_parameters(each))) for key, each in methods.items())


def _commands(name, command):
    yield name, [word for each in command.params for word in (*each.opts, *each.secondary_opts)]
    for word, inner in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {word}", inner)


def current():
    """By name: a callable's parameters, a command's flags, or an op's configs."""
    names = [f"{package}.{name}" for package in _PACKAGES for name in import_module(package).__all__]
    found = {key: parts for name in (*names, *_OTHERS) for key, parts in _describe(name, resolve_name(name))}
    source = "".join(path.read_text() for path in Path(sparsemesh.__file__).parent.rglob("*.py"))
    found["variables"] = sorted(set(re.findall(r"SPARSEMESH_[A-Z_]+", source)))
    found["topologies"] = built_in_names()
    found |= {f"configs of {op.name}": list(op.configs) for op in tunables()}
    return found | dict(_commands("$ sparsemesh", get_command(app)))


def recorded():
    return json.loads(RECORD.read_text())


def missing(wanted, found):
    """The names of `wanted`, and the parts of names, that `found` lacks."""
    gone = [name for name in wanted if name not in found]
    return gone + [f"{name} {part}" for name in wanted for part in wanted[name] if part not in found.get(name, [part])]


if __name__ == "__main__":
    old, new = recorded(), current()
    merged = {name: list(dict.fromkeys([*old.get(name, ()), *new.get(name, ())])) for name in sorted(old | new)}
    lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(parts)}" for name, parts in merged.items())
    RECORD.write_text(f"{{\n{lines}\n}}\n")
