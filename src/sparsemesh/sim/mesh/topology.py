"""What a topology says. docs/reference/topologies.md describes each field."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, model_validator

from sparsemesh.sim.mesh import units

FORMAT = 1
MOST_WIRED = 1024
"""The members of a level that has no switch."""


def _in(kind: units.Kind) -> Any:
    return BeforeValidator(kind.parse)


def _out(kind: units.Kind) -> Any:
    return PlainSerializer(lambda value: kind.show(value, digits=6))


def _rows_and_columns(typed: object) -> object:
    if isinstance(typed, list | tuple):
        return typed
    if match := re.fullmatch(r"\s*(\d+)\s*[xX*\N{MULTIPLICATION SIGN}]\s*(\d+)\s*", str(typed)):
        return int(match[1]), int(match[2])
    raise ValueError(f"cannot read {typed!r}; give rows and columns, like 4x4")


def _no_truth_value(typed: object) -> object:
    if isinstance(typed, bool):
        raise ValueError("give a whole number, not yes or no")
    return typed


def _share(typed: object) -> object:
    return float(typed.strip(" %")) / 100 if isinstance(typed, str) and typed.strip().endswith("%") else typed


Size = Annotated[float, Field(gt=0), _in(units.SIZE), _out(units.SIZE)]
Bandwidth = Annotated[float, Field(gt=0), _in(units.BANDWIDTH), _out(units.BANDWIDTH)]
Flops = Annotated[float, Field(gt=0), _in(units.FLOPS), _out(units.FLOPS)]
Time = Annotated[float, _in(units.TIME), _out(units.TIME)]
Share = Annotated[float, Field(gt=0, le=1), BeforeValidator(_share)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_no_truth_value)]
Grid = Annotated[tuple[Count, Count], BeforeValidator(_rows_and_columns), PlainSerializer(lambda g: f"{g[0]}x{g[1]}")]


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)


class Elements(_Part):
    """The processing elements of a chiplet. They share its memory, and divide its FLOP/s."""

    count: Count
    scratch: Size
    scratch_bandwidth: Bandwidth
    queue_depth: Count
    bandwidth: Bandwidth
    latency: Time


class Device(_Part):
    """What one rank runs on. The rates are those that long runs sustain, not the data sheet's."""

    name: str
    memory: Size
    memory_bandwidth: Bandwidth
    matmul_16bit: Flops
    matmul_32bit: Flops
    attention: Flops
    launch: Time
    tables: Literal["sm_90", "sm_100", "portable"] | None = None
    elements: Elements | None = None


class Reduction(_Part):
    """A switch's ability to add."""

    efficiency: Share
    latency: Time


class Level(_Part):
    """One tier of the fabric. Its members are devices, or whole groups of the level below."""

    name: str
    members: Count
    bandwidth: Bandwidth
    latency: Time
    grid: Grid | None = None
    wrap: bool = False
    links: tuple[tuple[int, int], ...] | None = None
    ports: Count | None = None
    reduction: Reduction | None = None
    trees: bool = True
    chunk: Time = 0

    @property
    def is_switch(self) -> bool:
        """Whether every member is one hop from every other."""
        return self.grid is None and self.links is None

    @model_validator(mode="after")
    def _check_wiring(self) -> Self:
        if self.grid and self.links is not None:
            raise ValueError("grid and links both say how the members are wired; keep one")
        if self.grid and math.prod(self.grid) != self.members:
            raise ValueError(f"members is {self.members}, but the grid has {math.prod(self.grid)}; make them agree")
        if self.wrap and not self.grid:
            raise ValueError("wrap needs a grid; a ring of 8 is `grid: 1x8` with `wrap: true`")
        if self.reduction and not self.is_switch:
            raise ValueError("reduction needs a switch; remove it, or remove grid and links")
        if self.members > MOST_WIRED and not self.is_switch:
            raise ValueError(f"members is {self.members}, and the limit without a switch is {MOST_WIRED}; add a level")
        for pair in self.links or ():
            if pair[0] == pair[1] or not all(0 <= member < self.members for member in pair):
                raise ValueError(f"links has {list(pair)}; join two different members, from 0 to {self.members - 1}")
        return self


class Pace(_Part):
    """How well a family of the library's kernels keeps the links busy."""

    chunk: Time = 0
    copy_bandwidth: Bandwidth | None = None


class Library(Pace):
    """What the communication library adds to the links' own time."""

    startup: Time = 0
    direct: Pace | None = None
    """For sends and receives, and the collectives made of them."""


class Topology(_Part):
    """A machine. Devices are numbered through the first level first."""

    format: Literal[1]
    name: str
    note: str = ""
    device: Device
    levels: tuple[Level, ...] = Field(min_length=1)
    library: Library = Library()

    @property
    def spans(self) -> list[int]:
        """The devices in one member of each level, and last in the whole machine."""
        return [math.prod(level.members for level in self.levels[:depth]) for depth in range(len(self.levels) + 1)]

    @property
    def devices(self) -> int:
        """How many ranks it can hold."""
        return self.spans[-1]

    @model_validator(mode="after")
    def _check_levels(self) -> Self:
        for depth, (level, span) in enumerate(zip(self.levels, self.spans, strict=False)):
            if level.ports and level.ports > span:
                raise ValueError(f"levels[{depth}].ports is {level.ports}; give at most {span}, one for each device")
            if level.name in (earlier.name for earlier in self.levels[:depth]):
                raise ValueError(f"levels[{depth}].name is {level.name!r} again; give each level its own")
        return self
