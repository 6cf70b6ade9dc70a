"""Topologies by name and in YAML files."""

import difflib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from sparsemesh.core.textfile import read_text
from sparsemesh.sim.mesh import topology as schema
from sparsemesh.sim.mesh.topology import FORMAT, Topology

BUILT_IN = Path(__file__).parent / "topologies"
MOST_BYTES = 2**20

TopologyLike = Topology | str | os.PathLike[str]

_PARTS = (schema.Topology, schema.Device, schema.Elements, schema.Level, schema.Reduction, schema.Library)
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d\u201e"
# What web pages and word processors make of spaces and of a list's dashes, and the tabs that indent nothing.
_RETYPED = {
    r"\u200b": "",
    r"[\u00a0\u2009\u202f]": " ",
    r"^( *)[\u2013\u2014\u2022](?=\s)": r"\1-",
    r"(?<=\S) *\t[ \t]*": " ",
    r"^ *\t[ \t]*(?=#|$)": "",
}


class TopologyError(ValueError):
    """A topology that cannot be found or used. The message names the file and the field."""


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str, path: Path) -> None:
        super().__init__(text)
        self._path = path
        self._sizes: dict[yaml.Node, int] = {}
        self._repeated = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        """Aliases of aliases multiply, so that a few lines can stand for gigabytes."""
        alias = self.peek_event() if self.check_event(yaml.AliasEvent) else None  # type: ignore[no-untyped-call]
        node = super().compose_node(parent, index)
        assert node is not None
        if alias is None:
            parts = [part for pair in node.value for part in pair] if isinstance(node, yaml.MappingNode) else node.value
            self._sizes[node] = 1 + (len(parts) if isinstance(parts, str) else sum(map(self._sizes.__getitem__, parts)))
            return node
        self._repeated += self._sizes.get(node, MOST_BYTES + 1)  # One that is not finished contains itself.
        if self._repeated > MOST_BYTES:
            raise ValueError(
                f"{self._path}, line {alias.start_mark.line + 1}: with *{alias.anchor}, its aliases stand for "
                f"more than {MOST_BYTES >> 20} MiB; write the values out"
            )
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """PyYAML would let the second of two equal keys win."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_scalar(self, node: yaml.ScalarNode | yaml.MappingNode) -> str:
        """YAML would take curly quotes for a part of the value."""
        value = super().construct_scalar(node)
        is_bare = isinstance(node, yaml.ScalarNode) and node.style is None
        quoted = re.fullmatch(f"[{_CURLY_QUOTES}]([^\u201c\u201d]*)[{_CURLY_QUOTES}]", value)
        return quoted[1] if is_bare and quoted else value


def built_in_names() -> list[str]:
    """Each of a single node or package."""
    return sorted(path.stem for path in BUILT_IN.glob("*.yaml"))


def load_topology(topology: TopologyLike) -> Topology:
    """A built-in such as "h100-8" or "h100-2x8", the path of a YAML file, or a topology that is loaded already."""
    if isinstance(topology, Topology):
        return topology
    if not isinstance(topology, str | os.PathLike):
        raise TypeError(f"topology must be a name such as 'h100-8', or a file's path; got {type(topology).__name__}")
    if isinstance(topology, str) and (found := _built_in(topology.strip().lower())):
        return found
    path = Path(os.path.expanduser(topology))
    if not os.path.exists(path):
        raise TopologyError(
            f"topology {str(topology)!r} is neither a file nor built in; give a YAML file, or one of "
            f"{', '.join(built_in_names())}, or several of these joined, as in h100-2x8 and cube-2x4x4"
        )
    return _read(path)


def to_document(topology: Topology) -> dict[str, Any]:
    """The fields as a file has them, with their units."""
    return topology.model_dump(mode="json", exclude_defaults=True)


def to_yaml(topology: Topology) -> str:
    """Text that `load_topology` reads back."""
    return yaml.safe_dump(to_document(topology), sort_keys=False, allow_unicode=True, width=110)


def resized(topology: Topology, name: str, members: Mapping[int, int]) -> Topology:
    """The same machine with other numbers of members on some switched levels."""
    levels = list(topology.levels)
    for depth, count in members.items():
        levels[depth] = levels[depth].model_copy(update={"members": count})
    return topology.model_copy(update={"name": name, "levels": tuple(levels)})


def _built_in(name: str) -> Topology | None:
    for single in built_in_names():
        family, shape = single.split("-")
        if match := re.fullmatch(rf"{family}-(?:([1-9]\d{{0,8}})x)?{shape}", name):
            return resized(_read(BUILT_IN / f"{single}.yaml"), name, {-1: int(match[1] or 1)})
    return None


def _read(path: Path) -> Topology:
    try:
        text = read_text(path, "topology", MOST_BYTES, whole=True)
        for typed, meant in _RETYPED.items():
            text = re.sub(typed, meant, text, flags=re.MULTILINE)
        document = _Loader(text, path).get_single_data()
    except yaml.MarkedYAMLError as error:
        # A key that lacks its colon is noticed only on a later line.
        mark = error.context_mark if "simple key" in str(error.context) else error.problem_mark
        number = mark.line if mark else 0
        line = "".join(text.splitlines()[number : number + 1])
        raise TopologyError(
            f"{path}, line {number + 1}: this is not valid YAML: {error.problem}{_cure(line)}"
        ) from error
    except (yaml.YAMLError, RecursionError) as error:
        raise TopologyError(f"{path}: this is not valid YAML: {error}") from error
    except ValueError as error:
        raise TopologyError(str(error)) from error
    if not isinstance(document, dict):
        raise TopologyError(f"{path}: this is no topology; start from what `sparsemesh simulate show h100-8` prints")
    if isinstance(version := document.get("format"), int) and version > FORMAT:
        raise TopologyError(f"{path}: format: it is {version}, and this sparsemesh reads up to {FORMAT}; upgrade it")
    try:
        filled = {field: value for field, value in document.items() if value is not None}
        return Topology.model_validate({"name": path.stem} | filled)
    except ValidationError as error:
        # A list whose items all fail is also reported as too short.
        found = [each for each in error.errors() if each["type"] != "too_short" or not each["input"]]
        raise TopologyError("\n".join(f"{path}: {_explain(each)}" for each in found[:10])) from None


def _cure(line: str) -> str:
    if "\t" in line:
        return "; indent with spaces"
    if set(line) & set(_CURLY_QUOTES):
        return "; use straight quotes"
    return f"; the line is {line.strip()[:60]!r}" if line.strip() else ""


def _explain(error: Mapping[str, Any]) -> str:
    field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"]).lstrip(".")
    if error["type"] == "extra_forbidden":
        known = {name for part in _PARTS for name in part.model_fields} - {error["loc"][-1]}
        near = difflib.get_close_matches(str(error["loc"][-1]).lower(), known, n=1)
        reason = "there is no such field here; " + (f"did you mean {near[0]}?" if near else "remove it")
    elif error["type"] == "missing":
        reason = f"it is missing; add `format: {FORMAT}`" if field == "format" else "it is missing; add it"
    elif field == "format":
        reason = f"it is {error['input']!r}; write `format: {FORMAT}`"
    elif error["type"] in ("model_type", "tuple_type"):
        reason = "give its fields, indented below it" if error["type"] == "model_type" else "give a list"
    else:
        reason = error["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    return f"{field}: {reason}" if field else reason
