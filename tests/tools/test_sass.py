"""The search of machine code for an MMA's operand that is overwritten too soon."""

import pytest

from sparsemesh.core.devices import TYPICAL_GPUS
from sparsemesh.tools.check.compile_only import Binary
from sparsemesh.tools.check.sass import overwritten_operand


def loop(write, running):
    lines = [
        write,
        "HGMMA.64x16x16.F32.BF16 R24, R40, gdesc[UR12], R24, gsb0",
        f"WARPGROUP.DEPBAR.LE gsb0, {running:#x}",
        "@P0 BRA 0x0",
        "WARPGROUP.DEPBAR.LE gsb0, 0x0",
        "MOV R40, RZ",
        "EXIT",
    ]
    return "\n".join(f"  /*{16 * at:04x}*/  {line} ;  /* 0x0 */" for at, line in enumerate(lines))


@pytest.mark.parametrize(
    "write", ["LDS.U8 R43, [R2]", "@P1 LDS.64 R39, [R2]", "LDSM.16.M88.4 R37, [R2]", "SHFL.IDX PT, R40, R1"]
)
def test_a_write_in_the_next_turn_is_found_unless_the_mma_was_waited_for(write):
    race = overwritten_operand(loop(write, 1))
    assert "at 0x0 overwrites an operand of the MMA at 0x10" in race
    assert "is miscompiled" in Binary("up", "", 0, 0, 0, (), race).misfit(TYPICAL_GPUS["sm_90"])
    assert overwritten_operand(loop(write, 0)) is None


@pytest.mark.parametrize("other", ["LDS.U8 R44, [R40]", "STS [R2], R40", "LDSM.16.M88.2 R38, [R2]"])
def test_reads_and_other_registers_are_no_fault(other):
    assert overwritten_operand(loop(other, 1)) is None
