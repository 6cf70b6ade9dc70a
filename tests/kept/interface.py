"""What the user docs let a program name. Run this file to add what is new to interface.json.

It never removes anything. A break that users gain from is made by hand, with its upgrade step in CHANGELOG.md.
"""

import dataclasses
import dis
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

ROOT = Path(__file__).parents[2]
RECORD = Path(__file__).with_suffix(".json")
_PACKAGES = ("sparsemesh", "sparsemesh.hf", "sparsemesh.sim", "sparsemesh.checks.collectives")
_REFERENCES = (
    "sparsemesh.hf.ParallelismConfig",  # It is imported on demand, and so is not in `__all__`.
    "sparsemesh.moe.reference.fused_moe",
    "sparsemesh.sparse.grouped.reference.grouped_sparse_attention",
    "sparsemesh.sparse.reference.pool_keys",
    "sparsemesh.sparse.reference.index_scores",
    "sparsemesh.sparse.reference.sparse_attention",
)


def user_docs():
    """The text of every page but the internals."""
    pages = [ROOT / "README.md", ROOT / "examples" / "README.md", *(ROOT / "docs").rglob("*.md")]
    return "\n".join(page.read_text() for page in pages if "internals" not in page.parts)


def names_in(text):
    """The full names of ours that Python code, or a page, imports or spells out."""
    names = set(re.findall(r"(?<![\w/.-])sparsemesh(?:\.\w+)+", text))
    names |= {f"sparsemesh.{name}" for name in re.findall(r"(?<![\w/.-])(?:hf|sim)\.\w+", text)}
    for module, imported in re.findall(r"from (sparsemesh[\w.]*) import (\([^)]*|[\w, ]+)", text):
        names |= {f"{module}.{name}" for name in re.findall(r"(\w+)(?: as \w+)?", imported)}
    return names


def off_record(names):
    """Those that are neither on record, nor a module with something that is."""
    known = [f"{name}." for name in recorded()]
    return sorted(name for name in names if not any(each.startswith(f"{name}.") for each in known))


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
        if inspect.isfunction(thing.__init__):
            stores = (each.argval for each in dis.get_instructions(thing.__init__) if each.opname == "STORE_ATTR")
            fields += [name for name in stores if not name.startswith("_")]
        members = {key: each for key, each in vars(thing).items() if key == "__call__" or not key.startswith("_")}
        methods = {key: each for key, each in members.items() if inspect.isfunction(each)}
        attributes = [f".{key}" for key in dict.fromkeys([*fields, *members]) if key not in (*methods, "model_config")]
        is_only_returned = name.count(".") > 1 and not name.endswith((".sim.Chip", ".hf.ExpertsQuantConfig"))
        yield name, attributes if is_only_returned else [*_parameters(thing), *attributes]
        yield from ((f"{name}.{key}", list(_parameters(each))) for key, each in methods.items())


def _commands(name, command):
    yield name, [word for each in command.params for word in (*each.opts, *each.secondary_opts)]
    for word, inner in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {word}", inner)


def current():
    """By name: a callable's parameters, a command's flags, or an op's configs."""
    names = [f"{package}.{name}" for package in _PACKAGES for name in import_module(package).__all__]
    found = {key: parts for name in (*names, *_REFERENCES) for key, parts in _describe(name, resolve_name(name))}
    source = "".join(path.read_text() for path in Path(sparsemesh.__file__).parent.rglob("*.py"))
    found["variables"] = sorted(set(re.findall(r"SPARSEMESH_[A-Z_]+", source)))
    found["topologies"] = built_in_names()
    found |= {f"configs of {op.name}": list(op.configs) for op in tunables()}
    return found | dict(_commands("$ sparsemesh", get_command(app)))


def documented():
    """As much of `current` as the user docs show. A callable that they name has all its parameters.

    An attribute counts where they spell it with its dot. Add one that only a table lists to the record by hand.
    """
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", user_docs(), re.DOTALL))
    words = {"__call__", *re.findall(r"\w+", code), *re.findall(r"\.\w+", code)}
    found = {
        name: [part for part in parts if not part.startswith(".") or part in words] for name, parts in current().items()
    }
    named = [name for name in found if not name.startswith("sparsemesh.") or name.rpartition(".")[2] in words]
    return {
        name: parts
        for name, parts in found.items()
        # A class that is only ever returned is known by its members.
        if any(f"{each}.".startswith(f"{name}.") for each in named) or any(part.startswith(".") for part in parts)
    }


def recorded():
    return json.loads(RECORD.read_text())


def missing(wanted, found):
    """The names of `wanted`, and the parts of names, that `found` lacks."""
    gone = [name for name in wanted if name not in found]
    return gone + [f"{name} {part}" for name in wanted for part in wanted[name] if part not in found.get(name, [part])]


if __name__ == "__main__":
    old, new = recorded(), documented()
    merged = {name: list(dict.fromkeys([*old.get(name, ()), *new.get(name, ())])) for name in sorted(old | new)}
    lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(parts)}" for name, parts in merged.items())
    RECORD.write_text(f"{{\n{lines}\n}}\n")
