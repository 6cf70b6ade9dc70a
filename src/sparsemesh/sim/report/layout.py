"""Where a picture puts each device and switch. A point is a complex number."""

import cmath
import math

from sparsemesh.sim.mesh.fabric import switch_name
from sparsemesh.sim.mesh.topology import Topology


def lay_out(topology: Topology, devices: int) -> dict[int | str, complex]:
    """For the first so many devices, and the rest of their grid. Members without a grid form a circle."""
    points: dict[int | str, complex] = {}
    spans, radius, offsets = topology.spans, 0.5, []
    for level, span in zip(topology.levels, spans, strict=False):
        count, pitch = min(level.members, -(-devices // span)), 2.2 * radius
        if level.grid:
            rows, columns = level.grid
            own = [
                pitch * complex(at % columns - (columns - 1) / 2, (rows - 1) / 2 - at // columns)
                for at in range(level.members)
            ]
        else:
            reach = 0 if count == 1 and span > 1 else max(pitch / 2 / math.sin(math.pi / max(count, 2)), radius + 0.7)
            own = [cmath.rect(reach, math.pi - 2 * math.pi * at / count) for at in range(count)]
        offsets.append(own)
        radius += max(map(abs, own))

    def put(depth: int, first: int, centre: complex, is_mirrored: bool = False) -> None:
        """A grid's ports are in its first column, so one that stands left of its switch is mirrored."""
        if depth < 0:
            points[first] = centre
            return
        level = topology.levels[depth]
        if level.is_switch and first + spans[depth] < devices:
            points[switch_name(level, first // spans[depth + 1])] = centre
        for member, offset in enumerate(offsets[depth]):
            if (start := first + member * spans[depth]) < devices or (level.grid and depth == 0):
                step = -offset.conjugate() if is_mirrored and level.grid else offset
                put(depth - 1, start, centre + step, level.is_switch and offset.real < -1e-6)

    put(len(offsets) - 1, 0, 0j)
    return points
