"""The MoE layer, costed as its GPU kernels: the nearest row of the tuning table, scaled by the ratio of two rooflines.

A pass on one device and a chunk of expert parallelism are the same GEMMs, so they have the same costs.
"""

from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from sparsemesh.core.devices import TYPICAL_GPUS
from sparsemesh.moe.backends.hopper import repacking
from sparsemesh.moe.configs import MoEShape
from sparsemesh.moe.menu import BACKWARD, FORWARD
from sparsemesh.moe.problem import WHOLE, Chunk, Gradients, Routing, gradients_of
from sparsemesh.moe.quantized.activations import row_bytes
from sparsemesh.moe.quantized.formats import FORMATS
from sparsemesh.moe.weights import ARGUMENTS, ExpertMatrix, Experts, unflatten
from sparsemesh.sim.compute.meter import unmetered
from sparsemesh.sim.compute.roofline import Call, Charge, Charges, Context, kernel_seconds, size_of
from sparsemesh.sim.compute.shapes import has_values
from sparsemesh.sim.mesh.topology import Device
from sparsemesh.tools.moe.lora import costs as lora
from sparsemesh.tuning.lookup import Op

_LAUNCHES = 5
_WITHOUT_A_TABLE = 1.15
"""The time over the roofline that the H100's tables typically have."""
_OTHER_BANDWIDTHS = {"NVIDIA H200": 4.3e12}
"""Of a GPU that shares the H100's tables and tensor cores, as a large copy measures it."""

Counts = NDArray[np.int64]


class Work(NamedTuple):
    """The work of one call, in GEMMs as large as `down`."""

    shape: MoEShape
    gemms: float
    """Each reads or writes one matrix of every expert that has rows. LoRA's steps of K add a fraction."""
    written: int = 0
    """Those that are weight gradients, which an expert with no rows gets too."""
    is_whole: bool = True
    """A whole pass also sorts the slots, and sums each token's rows."""
    spared: float = 0
    """The bytes that quantized matrices do not have, as a number of such matrices in the dtype that is computed in."""

    def roofline(self, counts: Counts, device: Device) -> tuple[float, int]:
        """The seconds and the bytes. An expert with few rows waits for its matrices, however busy the others are."""
        width, inner, element_size = self.shape.model_width, self.shape.expert_width, self.shape.element_size
        rate = device.matmul_16bit if element_size == 2 else device.matmul_32bit
        matrices = np.where(counts > 0, self.gemms - self.spared, self.written) * width * inner * element_size
        experts = np.maximum(2 * self.gemms * counts * (width * inner / rate), matrices / device.memory_bandwidth)
        combine, launches = (int(counts.sum()) * width * element_size, _LAUNCHES) if self.is_whole else (0, 3)
        seconds = launches * device.launch + float(experts.sum()) + combine / device.memory_bandwidth
        return seconds, int(matrices.sum()) + combine


def _whole_pass(shape: MoEShape, backward: bool) -> Work:
    """What the tuner times: a gated layer, with every gradient that it can have."""
    if shape.format:
        found = FORMATS[shape.format]
        each = found.bits / 8 + found.scale_dtypes[0].itemsize / prod(found.blocks[0])
        return Work(shape, 3, spared=3 * (1 - each / shape.element_size))
    return Work(shape, 6, 3) if backward else Work(shape, 3)


def _seconds_of(work: Work, counts: Counts, backward: bool, context: Context) -> float:
    """Its roofline, times what the nearest row of the table takes over its own."""
    device = context.device
    op: Op[Any, Any] = BACKWARD if backward else FORWARD
    row = op.choose(work.shape, TYPICAL_GPUS[device.tables]).row if device.tables and work.shape.rows else None
    if row is None and work.shape.fp8:
        context.note(f"no tuning table times fp8=True on {device.name}, so its GEMMs are costed as they are without it")
        return _seconds_of(work._replace(shape=work.shape._replace(fp8=False)), counts, backward, context)
    seconds = work.roofline(counts, device)[0]
    if row is None or "even" not in row["ms"]:
        context.note(f"no tuning table times this fused_moe on {device.name}, so it is costed by its roofline")
        return _WITHOUT_A_TABLE * seconds
    timed = MoEShape(**row["shape"])
    even = np.random.default_rng(0).multinomial(timed.rows, np.full(timed.experts, 1 / timed.experts))
    bandwidth = _OTHER_BANDWIDTHS.get(row["machine"]["card"], device.memory_bandwidth)
    timed_on = device.model_copy(update={"memory_bandwidth": bandwidth})
    return float(seconds * row["ms"]["even"] / 1e3 / _whole_pass(timed, backward).roofline(even, timed_on)[0])


def _experts(given: dict[str, Any]) -> Experts[Tensor]:
    return unflatten(*(given[name] for name in ARGUMENTS))


def _spared(matrix: ExpertMatrix[Tensor], size: int, shape: MoEShape) -> float:
    """`Work.spared` for one read of a matrix that is `size` times as large as `down`."""
    if matrix.format is None:
        return 0
    packed = sum(size_of(each) for part in matrix.scaled_parts for each in part if each is not None)
    return size - packed / (shape.experts * shape.model_width * shape.expert_width * shape.element_size)


def _repacked_bytes(
    experts: Experts[Tensor], shape: MoEShape, needed: Gradients[bool] | None, chunk: Chunk, tables: str
) -> int:
    """Of the largest copy that `HopperConfig.repacks` makes. Only one is held at a time."""
    op: Op[Any, Any] = FORWARD if needed is None else BACKWARD
    if not (config := op.choose(shape, TYPICAL_GPUS[tables]).config.hopper):
        return 0
    used = [(experts.down, shape.expert_width)]
    if needed is None or needed.x:
        used.append((experts.gate_up, experts.pre_width))
    copied = [width for each, width in used if repacking.applies(config, shape.fp8, each, op is BACKWARD, chunk)]
    return shape.experts * shape.model_width * max(copied, default=0)


def _gemms(
    experts: Experts[Tensor], counts: Counts, element_size: int, context: Context,
    needed: Gradients[bool] | None = None, *, through_down: bool = True, is_whole: bool = True,
    with_pre: bool = True, chunk: Chunk = WHOLE,
) -> Charge:  # fmt: skip
    """Those of forward, or of a backward that gives the `needed` gradients, and `with_pre` the pre-activation's."""
    halves = experts.pre_width // experts.sizes[2]
    gemms, written = halves + 1, 0
    if needed is not None:
        first = sum(needed.experts.gate_up.parts) * halves // len(experts.gate_up.parts)
        written = first + sum(needed.experts.down.parts)
        gemms = through_down + needed.x * halves + written
    rows, device = int(counts.sum()), context.device
    steps = (
        lora.FORWARD
        if needed is None
        else lora.Steps(through_down, through_down and with_pre, needed.x, needed.experts)
    )
    found = experts.gate_up.format or experts.down.format
    shape = MoEShape(rows, *experts.sizes, element_size, format=found.name if found else "", fp8=experts.fp8)
    spared = steps.to_x * _spared(experts.gate_up, halves, shape) + steps.through_down * _spared(experts.down, 1, shape)
    work = Work(shape, gemms + lora.wide_share(experts, steps), written, is_whole, spared)
    thin = lora.thin_charge(experts, steps, rows, element_size, device)
    seconds, moved = _seconds_of(work, counts, needed is not None, context), work.roofline(counts, device)[1]
    copy = _repacked_bytes(experts, shape, needed, chunk, device.tables) if shape.fp8 and rows and device.tables else 0
    unpacked = rows * experts.pre_width * element_size if needed and with_pre and experts.splits_a_block else 0
    return Charge(seconds + thin.seconds, moved + thin.bytes, thin.temporary + copy + unpacked)


def _counts(given: dict[str, Any], experts: int, context: Context) -> Counts:
    """Each expert's rows. Forward's travel to backward on the storage of `offsets`, which may have no values."""
    offsets, indices, (tokens, top_k) = given["offsets"].untyped_storage(), given.get("indices"), given["weights"].shape
    if not hasattr(offsets, "counts"):
        is_known = indices is not None and has_values(indices)
        with unmetered():
            chosen = (given["indices"] if is_known else context.draw(tokens, experts, min(top_k, experts))).numpy()
        offsets.counts = np.bincount(chosen[(chosen >= 0) & (chosen < experts)], minlength=experts)
    counts: Counts = offsets.counts
    return counts


def _row_bytes(width: int, experts: Experts[Tensor], element_size: int) -> int:
    """Of a GEMM's input."""
    return row_bytes(width) if experts.fp8 else width * element_size


def _whole(call: Call, context: Context) -> Charge:
    """The temporaries are those of the Hopper kernels, which hold all of theirs to the end."""
    experts, pre = _experts(given := call.named), given["pre"]
    (count, width, inner), element_size = experts.sizes, pre.element_size()
    needed, columns, rounded = None, width, inner
    if "needed" in given:
        needed = gradients_of(experts, *given["needed"])
        columns, rounded = needed.need_hidden * inner + needed.x * width, needed.need_pre * experts.pre_width
    if needed is not None or not len(pre):  # Or LoRA's low-rank values are among what is kept.
        columns += experts.gate_up.padded_rank + experts.down.padded_rank
    counts, with_pre = _counts(given, count, context), needed is None or needed.need_pre
    seconds, moved, packed = _gemms(experts, counts, element_size, context, needed, with_pre=with_pre)
    plain = [each for matrix in (experts.gate_up, experts.down) if matrix.format is None for each in matrix.parts]
    cast = [each for each in plain if each.dtype != pre.dtype]
    casting = sum(each.numel() * (each.element_size() + element_size) for each in cast)
    tokens, slots = len(given["weights"]), given["weights"].numel()
    temporary = (slots * columns + sum(each.numel() for each in cast)) * element_size
    temporary += slots * _row_bytes(rounded, experts, element_size) + experts.fp8 * tokens * row_bytes(width)
    return Charge(seconds + casting / context.device.memory_bandwidth, moved + casting, temporary + packed)


def _chunk(call: Call, context: Context) -> Charge:
    experts, routing, chunk = _experts(given := call.named), Routing(*given["routing"]), Chunk(*given["chunk"])
    rows, groups, element_size = len(routing.slot_of_row), len(routing.offsets) - 1, experts.dtype.itemsize
    if has_values(routing.offsets):
        with unmetered():
            counts: Any = np.diff(routing.offsets.numpy().astype(np.int64)).reshape(-1, chunk.of)
    else:
        context.note(
            "an ExpertParallel's routing is too large to follow, so a rank's rows are spread evenly over its experts"
        )
        counts = np.full((groups // chunk.of, chunk.of), rows // groups)
    counts = counts[:, chunk.number] if chunk.is_streamed else counts.sum(1)
    if "grads" not in given:
        charge = _gemms(experts, counts, element_size, context, is_whole=False, chunk=chunk)
        return charge._replace(temporary=charge.temporary + rows * _row_bytes(experts.sizes[2], experts, element_size))
    needed = gradients_of(experts, *(each is not None for each in given["grads"]))
    needed = needed._replace(x=given["grad_rows"] is not None)
    steps = {"through_down": chunk.is_streamed, "with_pre": given["grad_pre"] is not None}
    return _gemms(experts, counts, element_size, context, needed, is_whole=False, chunk=chunk, **steps)


def _copying(moved: int, context: Context) -> Charge:
    return Charge(kernel_seconds(context.device, moved), moved)


def _dispatch(call: Call, context: Context) -> Charge:
    """Each token is read once, and each outbound row is written, there or among the inbound ones."""
    return _copying(sum(size_of(call.named[name]) for name in ("values", "places", "outbound")), context)


def _summed_bytes(rows: Tensor | None, table: Tensor, first: int, end: int) -> int:
    """Of the rows that a range of tokens names in `table`, and of their sums."""
    if rows is None or not len(table):
        return 0
    if has_values(table):
        with unmetered():
            read = int((table.numpy()[first:end] >= 0).sum())
    else:  # Those of a large routing: as many as its part of all the tokens would have.
        read = len(rows) * (end - first) // len(table)
    return (read + end - first) * rows.shape[1] * rows.element_size()


def _sum(rows: str, table: str, call: Call, context: Context) -> Charge | None:
    given = call.named
    first, end = given["first"], given["end"]
    return _copying(_summed_bytes(given[rows], given[table], first, end), context) if end > first else None


def _sort(call: Call, context: Context) -> Charge:
    """Three launches, of which two read the indices."""
    moved = 2 * size_of(call.named["indices"]) + sum(map(size_of, call.outputs))
    return Charge(3 * context.device.launch + moved / context.device.memory_bandwidth, moved)


CHARGES: Charges = {
    "moe_forward": _whole,
    "moe_backward": _whole,
    "chunk_forward": _chunk,
    "chunk_backward": _chunk,
    "dispatch_rows": _dispatch,
    "return_rows": partial(_sum, "rows", "row_of_slot"),
    "collect_rows": partial(_sum, "returned", "places"),
    "sort_slots": _sort,
}
