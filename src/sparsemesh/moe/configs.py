"""How the MoE kernels divide their work. No automatic config changes a bit of the output."""

from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple, TypeVar

from sparsemesh.core.devices import GPU
from sparsemesh.tuning.fields import check_fields

_CHOICES = {
    "block_m": (16, 32, 64, 128, 256),
    "block_n": (32, 64, 128, 256),
    "block_k": (16, 32, 64, 128, 256),
    "warps": (4, 8, 16),
    "stages": (1, 2, 3, 4, 5, 6, 7, 8),
    "slices": (1, 2, 4, 8),
    "occupancy": (1, 2, 3, 4),
}
_HOPPER_CHOICES = {"rows": (8, 16, 32, 48, 64, 80, 96, 112, 128), "cluster": (1, 2)}

SKEW = 0.6
"""The spread of the experts' popularity, in logits. With 8 of 128 experts, the busiest gets about 6 times its share."""
ROUTINGS = {"even": 0.0, "skewed": SKEW}
"""Those that a tuning table times, and that the simulator can assume."""


@dataclass(frozen=True)
class Tile:
    """The tiling of one grouped GEMM."""

    block_m: int
    """Rows of the accumulator."""
    block_n: int
    """Columns of the accumulator. In the gated up projection, half are gate and half are up."""
    block_k: int
    """The length of one step along the summed dimension. For 4-bit experts it is raised to 64, or in backward to 32.

    With `fp8=True` it is not read: a step is one block of scales.
    """
    _: KW_ONLY
    warps: int = 4
    stages: int = 3
    """The depth of the load pipeline."""
    slices: int = 1
    """The epilogue takes the accumulator in this many column slices, to need fewer registers and less staging."""
    occupancy: int = 1
    """Programs meant to share an SM. Registers are capped so that they can."""
    persistent: bool = False
    """Whether a program takes several tiles, loading the next during the epilogue of the last."""

    def __post_init__(self) -> None:
        check_fields(self, **_CHOICES)
        if self.block_m * self.block_n >= 32 * self.warps * self.registers:
            raise ValueError("Tile's accumulator does not fit in registers: shrink it, add warps or lower occupancy")
        if self.block_n < 32 * self.slices:
            raise ValueError(f"Tile.slices must leave 32 columns a slice: use at most {self.block_n // 32}")

    @property
    def registers(self) -> int:
        """The most registers that a thread may have."""
        return min(65536 // (32 * self.warps * self.occupancy) // 8 * 8, 255)


@dataclass(frozen=True)
class HopperConfig:
    """How the kernels for Hopper GPUs tile all the GEMMs of a pass. A tile is 256 columns wide, unless it is `tall`."""

    rows: int = 128
    """The most rows of an expert in one thread block's tile. Under 48 leave room for a deeper load pipeline.

    8 gives the two skinny kernels, for a forward without LoRA on one device. Anywhere else it stands for 16.
    """
    cluster: int = 2
    """Thread blocks that take different rows of one expert, and share each load of its matrix.

    Clusters of two claim tiles as they fall free. Single blocks, which are for few rows, take them in turn.
    On a quantized matrix, 2 gives single blocks that claim their tiles, unless those are `tall`.
    Its forward claims them with 1 too, wherever the sort takes one launch.
    With `fp8=True`, blocks of over 48 rows always claim them.
    """
    _: KW_ONLY
    tall: bool = False
    """On a quantized matrix, the GEMMs that gather no tokens take twice the rows and half the columns.

    They then decode each weight half as often. A cluster's blocks take different columns, and share the rows.
    """
    repacks: bool = False
    """With `fp8=True`, a GEMM first copies its matrix to a byte a weight, laid out as the tensor cores read it.

    That lets MXFP4 and backward take tiles of 128 rows. Chunks of expert parallelism ignore it.
    """

    def __post_init__(self) -> None:
        check_fields(self, **_HOPPER_CHOICES)


@dataclass(frozen=True)
class ForwardConfig:
    """The two GEMMs of the forward pass."""

    TILES: ClassVar = ("up", "down")

    up: Tile
    down: Tile
    _: KW_ONLY
    gather_once: bool = False
    """Copy the tokens into expert order first, instead of gathering them in every tile's loads."""
    hopper: HopperConfig | None = None
    """Run the Hopper kernels wherever they can. The fields above are then for the other GPUs and layouts."""

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(frozen=True)
class BackwardConfig:
    """The four GEMMs of the backward pass."""

    TILES: ClassVar = ("activation", "input", "weights")

    activation: Tile
    """Back through `down` and the activation."""
    input: Tile
    """Back through `gate_up`, to x."""
    weights: Tile
    """The gradients of both matrices."""
    _: KW_ONLY
    gather_once: bool = False
    """Copy x and the output gradient into expert order first, instead of gathering them in every tile's loads."""
    hopper: HopperConfig | None = None
    """Run the Hopper kernels wherever they can. The fields above are then for the other GPUs and layouts."""

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(frozen=True)
class MoEConfig:
    """What `fused_moe(config=...)` takes. A half left as None is chosen automatically."""

    forward: ForwardConfig | None = None
    backward: BackwardConfig | None = None

    def __post_init__(self) -> None:
        check_fields(self)


class MoEShape(NamedTuple):
    """The sizes that the choice of a config depends on."""

    rows: int
    """Tokens times experts per token."""
    experts: int
    """Those on this device."""
    model_width: int
    expert_width: int
    element_size: int
    frozen_rank: int = 0
    """LoRA's larger rank, in a backward that gives no matrix's gradient.

    Forward never sets it: with B at zero its output must have the frozen layer's bits, and so needs the same config.
    """
    format: str = ""
    """That of a quantized `gate_up`, or else of `down`. Such a matrix is always frozen, and `frozen_rank` stays 0."""
    fp8: bool = False
    """Whether the activations are rounded to FP8. `element_size` is still that of the dtype that is computed in."""

    @property
    def rows_each(self) -> float:
        """The rows of an average expert."""
        return self.rows / self.experts

    @property
    def coordinates(self) -> tuple[float, ...]:
        """Its place among the rows of a tuning table."""
        return self.rows, self.rows_each, self.model_width, self.expert_width, self.frozen_rank

    @property
    def kind(self) -> int:
        """What a row must share with it."""
        return self.element_size

    @property
    def is_awkward(self) -> bool:
        """Whether tiles go through registers: float32 takes no tensor cores, and odd widths no asynchronous copies."""
        return self.element_size == 4 or self.model_width % 8 != 0 or self.expert_width % 8 != 0


def misfit(config: ForwardConfig | BackwardConfig, shape: MoEShape, gpu: GPU) -> str | None:
    """Why a config cannot run, judged by the least that its load pipelines take. Only compiling gives the rest."""
    for name in config.TILES:
        tile = getattr(config, name)
        step = 32 if shape.fp8 else tile.block_k * shape.element_size  # The smallest blocks of FP8 weights have 32.
        least = max(tile.stages - 1, 1) * (tile.block_m + tile.block_n) * step
        if least > gpu.shared_memory:
            return f"shared memory: its {name!r} tile needs {least} or more, and the limit is {gpu.shared_memory}"
    return None


Pass = TypeVar("Pass", ForwardConfig, BackwardConfig)
_TILE_FIELDS = (*_CHOICES, "persistent")


def to_numbers(config: ForwardConfig | BackwardConfig | None) -> list[int]:
    """Flatten a config, since a torch operator takes no objects. None becomes the empty list."""
    if config is None:
        return []
    tiles, hopper = [getattr(config, name) for name in config.TILES], config.hopper
    numbers = [int(getattr(tile, name)) for tile in tiles for name in _TILE_FIELDS] + [int(config.gather_once)]
    return numbers if hopper is None else [*numbers, hopper.rows, hopper.cluster, int(hopper.tall), int(hopper.repacks)]


@lru_cache(maxsize=256)
def from_numbers(kind: type[Pass], *numbers: int) -> Pass | None:
    """Undo `to_numbers`."""
    if not numbers:
        return None
    rest = iter(numbers)
    fields: dict[str, Any] = {
        name: Tile(**{field: next(rest) for field in _CHOICES}, persistent=bool(next(rest))) for name in kind.TILES
    }
    gather_once, *hopper = rest
    if hopper:
        fields["hopper"] = HopperConfig(*hopper[:2], tall=bool(hopper[2]), repacks=bool(hopper[3]))
    return kind(**fields, gather_once=bool(gather_once))
