"""Finding a known fault of ptxas in a kernel's machine code.

A wgmma may take A from registers, and reads them until it has been waited for. Before CUDA 13.3, ptxas can reuse them
sooner in a loop (triton-lang/triton#9433). That is a race, so no run can show that a kernel is free of it.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([\w.]+)\s*(.*?)\s*;")


class Instruction(NamedTuple):
    """One line of `cuobjdump -sass`."""

    address: int
    is_conditional: bool
    name: str
    operands: list[str]

    @property
    def written(self) -> range:
        """The registers. A result comes first, or after one predicate."""
        first, second, *_ = *self.operands, ""
        after_predicate = self.name.startswith(("SHFL", "ATOM", "LOP3")) and first.startswith("P")
        found = re.fullmatch(r"R(\d+)", second if after_predicate else first)
        if not found or self.name.startswith(("WARPSYNC", "NANOSLEEP", "BAR", "RET")):
            return range(0)
        if "GMMA" in self.name:
            count = int(self.name.split("x")[1]) // 2
        elif self.name.startswith("LDSM"):
            count = int(self.name[-1]) if self.name[-2] == "." else 1
        else:
            count = 4 if ".128" in self.name else 2 if re.search(r"\.64|\.WIDE|^CS2R$", self.name) else 1
        return range(int(found[1]), int(found[1]) + count)

    @property
    def commits(self) -> bool:
        """Whether it is the last MMA of a group."""
        return "GMMA" in self.name and self.operands[-1] == "gsb0"


def _next(code: list[Instruction], at: int, places: dict[int, int]) -> Iterator[int]:
    each = code[at]
    if each.name.startswith(("BRA", "CALL")):
        yield places[int(each.operands[-1].split()[-1], 16)]
    ends = (each.name in ("BRA", "EXIT", "BPT.TRAP") and len(each.operands) == 1) or each.name.startswith("RET")
    if (each.is_conditional or not ends) and at + 1 < len(code):
        yield at + 1


def overwritten_operand(listing: str) -> str | None:
    """Where a register is written, on any path, while an MMA may still read it as A."""
    code = [
        Instruction(int(address, 16), bool(guard), name, operands.split(", "))
        for address, guard, name, operands in _LINE.findall(listing)
    ]
    places = {each.address: at for at, each in enumerate(code)}
    for start, mma in enumerate(code):
        if "GMMA" not in mma.name or not (first := re.fullmatch(r"R(\d+)", mma.operands[1])):
            continue
        read = set(range(int(first[1]), int(first[1]) + 4))
        # With each place, the groups that have been committed since, its own included.
        pending, seen = [(start, int(mma.commits))], set()
        while pending:
            before, groups = pending.pop()
            for at in _next(code, before, places):
                each = code[at]
                if each.name.startswith("WARPGROUP.DEPBAR") and groups > int(each.operands[-1], 16):
                    continue
                if read.intersection(each.written):
                    return f"{each.name} at {each.address:#x} overwrites an operand of the MMA at {mma.address:#x}"
                if (state := (at, min(groups + each.commits, 8))) not in seen:
                    seen.add(state)
                    pending.append(state)
    return None
