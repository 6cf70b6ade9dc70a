"""The config for one call: from the argument, else the environment, else a table, else a heuristic. Never timed."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from sparsemesh.core.devices import GPU
from sparsemesh.core.notices import warn_once
from sparsemesh.core.replay.calls import forget_tapes
from sparsemesh.tuning.table import FOLDER_VARIABLE, SHIPPED, WRONG, Entry, TableError, TableFile, user_folder

ARGUMENT, HEURISTIC = "config", "heuristic"


class Sizes(Protocol):
    """A NamedTuple of the positive integers that an op's choice depends on.

    A field that is added after a release needs a default, which stored rows read as, and which must never change. It
    may be a string, a boolean, or an integer that defaults to 0. A row answers only for its own string or boolean,
    and one with an integer at its default only for calls that have it so too, whatever `kind` says.
    """

    def __hash__(self) -> int: ...

    def _asdict(self) -> dict[str, Any]: ...

    @property
    def coordinates(self) -> tuple[float, ...]:
        """Its place among other shapes. Distance is taken between the logarithms."""

    @property
    def kind(self) -> object:
        """What a row must share with it, however near."""


Shape = TypeVar("Shape", bound=Sizes)
Config = TypeVar("Config")
Result = TypeVar("Result")


class Option(NamedTuple, Generic[Shape, Config]):
    """One line of a menu."""

    config: Config
    suits: Callable[[Shape], bool]
    """Whether it is worth trying on a shape. The tuner times it, and a row stands for it, only there."""


class Choice(NamedTuple, Generic[Config]):
    """A config, and where it came from."""

    config: Config
    name: str | None
    """None for one that the user spelled out."""
    source: str
    """ARGUMENT, the environment variable, a table's path, or HEURISTIC."""
    row: Entry | None = None


@dataclass(frozen=True, eq=False)
class Op(Generic[Shape, Config]):
    """All that dispatch, the tuner and the gate know of a family of kernels."""

    name: str
    variable: str
    """The environment variable that forces a config."""
    shape_type: type[Shape]
    config_type: type[Config]
    menus: Mapping[str, Mapping[str, Option[Shape, Config]]]
    """For "portable" and any "sm_NN". Users store the names, so a name means one config in all menus, for good."""
    heuristic: Callable[[Shape, GPU], str]
    """The name of a config in the GPU's menu that runs this shape."""
    misfit: Callable[[Config, Shape, GPU], str | None] = lambda config, shape, gpu: None
    """Why a config cannot run, where that is plain without compiling it."""
    fallback: Callable[[Shape], Shape] | None = None
    """The shape whose rows answer for one that has none of its own kind."""
    _too_large: set[tuple[str | None, Shape, GPU]] = field(default_factory=set, init=False)

    def menu(self, gpu: GPU) -> Mapping[str, Option[Shape, Config]]:
        """The configs that may be chosen on a GPU."""
        return self.menus.get(f"sm_{gpu.arch}", self.menus["portable"])

    @property
    def configs(self) -> dict[str, Config]:
        """The configs of all menus, by name."""
        return {name: option.config for menu in self.menus.values() for name, option in menu.items()}

    def table_file(self, folder: Path, gpu: GPU) -> TableFile:
        """This op's table for a GPU."""
        return TableFile(folder, self.name, gpu.target, self.shape_type)

    def from_environment(self) -> Choice[Config] | None:
        """What the environment variable forces, if anything. Raise ValueError if it is malformed."""
        text = os.environ.get(self.variable, "").strip()
        return _from_text(self, text) if text else None

    def choose(
        self, shape: Shape, gpu: GPU, given: Config | None = None, *, multi_rank: bool = False
    ) -> Choice[Config]:
        """The config for a call. Raise ValueError if a forced one is malformed, or plainly cannot run."""
        forced = self.from_environment() if given is None else Choice(given, None, ARGUMENT)
        if forced is None:
            return _look_up(self, shape, gpu, multi_rank, os.environ.get(FOLDER_VARIABLE))
        if reason := self.misfit(forced.config, shape, gpu):
            raise _refusal(forced, reason)
        return forced

    def run(
        self,
        launch: Callable[[Config], Result],
        shape: Shape,
        gpu: GPU,
        given: Config | None = None,
        *,
        multi_rank: bool = False,
    ) -> Result:
        """Launch with the chosen config. `launch` must be safe to start again.

        What a kernel needs depends on the layout and on Triton's version, so a chosen config may turn out not to
        fit. That must not stop anyone's training: the next choice runs instead.
        """
        while True:
            choice = self.choose(shape, gpu, given, multi_rank=multi_rank)
            try:
                return launch(choice.config)
            except _out_of_resources() as error:
                reason = f"{error.name}: it needs {error.required}, and the limit is {error.limit}"
                if choice.source in (ARGUMENT, self.variable) or (choice.name, shape, gpu) in self._too_large:
                    raise _refusal(choice, reason) from error
                warn_once(f"config {choice.name!r}, from {choice.source}, does not fit and is passed over ({reason})")
                self._too_large.add((choice.name, shape, gpu))
                _look_up.cache_clear()


def ranked_op(
    name: str, variable: str, shape_type: type[Shape], config_type: type[Config],
    **menus: Mapping[str, Option[Shape, Config]],
) -> Op[Shape, Config]:  # fmt: skip
    """An op whose heuristic takes the first config of a menu that suits the shape. The last must suit all."""

    def first_suited(shape: Shape, gpu: GPU) -> str:
        return next(config for config, option in op.menu(gpu).items() if option.suits(shape))

    op = Op(name, variable, shape_type, config_type, menus, first_suited)
    return op


def _out_of_resources() -> Any:
    """An `except` asks for this only once something is raised, which spares each launch an import statement."""
    from triton import OutOfResources

    return OutOfResources


def forget() -> None:
    """Read the tables again. Otherwise a process reads each once, so that its results repeat while a tuner writes."""
    _read_tables.cache_clear()
    _look_up.cache_clear()
    forget_tapes()


def _refusal(choice: Choice[Any], reason: str) -> ValueError:
    culprit = f"the heuristic's config {choice.name!r}" if choice.source == HEURISTIC else choice.source
    return ValueError(f"{culprit} does not fit this GPU ({reason}); force smaller tiles, or fewer stages or blocks")


@lru_cache(maxsize=64)
def _from_text(op: Op[Any, Any], text: str) -> Choice[Any]:
    if text in op.configs:
        return Choice(op.configs[text], text, op.variable)
    reason = f"no config is named {text!r}"
    if text.startswith("{"):
        from pydantic import TypeAdapter, ValidationError  # Here, so that other calls need only torch.

        try:
            config = TypeAdapter(op.config_type).validate_json(text, strict=True, extra="forbid")
            return Choice(config, None, op.variable)
        except ValidationError as error:
            reason = "; ".join(
                f"{'.'.join(map(str, each['loc'])) or 'the text'}: {each['msg']}" for each in error.errors()
            )
    raise ValueError(
        f"{op.variable} is malformed ({reason}); unset it, or give a {op.config_type.__name__} as JSON, "
        f"with the fields {', '.join(each.name for each in fields(op.config_type))}, or one of {', '.join(op.configs)}"
    )


def _place(shape: Sizes) -> list[float]:
    return [math.log2(size or 1) for size in shape.coordinates]


def _kind(shape: Any) -> list[object]:
    """What a row must share with a call: the shape's own `kind`, and what its fields with defaults say."""
    added = ((getattr(shape, name), default) for name, default in shape._field_defaults.items())
    return [shape.kind, *(value == default if type(default) is int else value for value, default in added)]


class _Row(NamedTuple):
    name: str
    kind: object
    place: list[float]
    entry: Entry
    path: str


@cache
def _read_tables(
    op: Op[Any, Any], gpu: GPU, multi_rank: bool, folder: str | None
) -> tuple[list[_Row], dict[str, Path]]:
    """The user's rows and then ours; and the configs that the tuner found wrong on this GPU, each with its table."""
    if folder and not os.path.isdir(user_folder()):
        warn_once(f"{FOLDER_VARIABLE} is {folder!r}, which is not a folder, so no table of yours is read")
    found, wrong = [], {}
    for file in (op.table_file(user_folder(), gpu), op.table_file(SHIPPED, gpu)):
        try:
            table = file.read()
        except TableError as error:
            warn_once(f"{error}. It is passed over")
            continue
        if unknown := sorted({row["config"] for row in table.rows(multi_rank)} - op.menu(gpu).keys()):
            warn_once(f"rows of {file.path} are passed over: this GPU has no config named {', '.join(unknown)}")
        newer = {name for rows in table.newer.values() for row in rows for name in row["shape"]}
        if added := ", ".join(sorted(newer - set(op.shape_type._fields))):
            warn_once(f"rows of {file.path} are passed over: only a newer sparsemesh knows {added} in a shape")
        for skip in table.skipped:
            if skip["reason"].startswith(WRONG) and skip["machine"]["card"] == gpu.name:
                warn_once(
                    f"{file.path} says that config {skip['config']!r} was wrong on this GPU, for {skip['problem']}; "
                    "it is avoided until `sparsemesh tune --again` clears it"
                )
                wrong[skip["config"]] = file.path
        # The first of equally near rows wins: the user's, then this very model of GPU's, and then the newest.
        rows = sorted(table.rows(multi_rank), key=lambda row: row["machine"]["card"] == gpu.name)[::-1]
        for row in rows:
            shape = op.shape_type(**row["shape"])
            found.append(_Row(row["config"], _kind(shape), _place(shape), row, str(file.path)))
    return found, wrong


@lru_cache(maxsize=4096)
def _look_up(op: Op[Shape, Config], shape: Shape, gpu: GPU, multi_rank: bool, folder: str | None) -> Choice[Config]:
    rows, wrong = _read_tables(op, gpu, multi_rank, folder)
    menu = op.menu(gpu)
    suited = (name for name, option in menu.items() if option.suits(shape))
    valid = [name for name in suited if name not in wrong and (name, shape, gpu) not in op._too_large]
    for key in (shape, op.fallback(shape)) if op.fallback else (shape,):
        kind, place = _kind(key), _place(key)
        if usable := [row for row in rows if row.name in valid and row.kind == kind]:
            # Rounded, so that the logarithms' last bits do not break a tie.
            nearest = min(usable, key=lambda row: round(math.dist(row.place, place), 9))
            return Choice(menu[nearest.name].config, nearest.name, nearest.path, nearest.entry)
    name = op.heuristic(shape, gpu)
    if valid and name not in valid:
        name = valid[0]
    if name in wrong:
        raise ValueError(
            f"{op.name} has no config left for this call: {wrong[name]} says that {name!r} was wrong on this GPU. "
            f"Run `sparsemesh check`, and if it passes, `sparsemesh tune --again`; or force a config in {op.variable}"
        )
    return Choice(menu[name].config, name, HEURISTIC)
