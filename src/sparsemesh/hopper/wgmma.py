"""The one header that is generated: wgmma names each accumulator register, so every width is another instruction."""

# ptxas refuses an instruction with more registers than the kernel starts with. So with 512 threads, 128 is the widest.
WIDTHS = range(8, 257, 8)


def _accumulator(width: int) -> tuple[str, str]:
    """Its registers, as the instruction names them and as its outputs."""
    indices = range(width // 2)
    return ", ".join(f"%{index}" for index in indices), ", ".join(f'"+f"(total[{index}])' for index in indices)


def _instruction(width: int, kind: str) -> str:
    count, (registers, outputs) = width // 2, _accumulator(width)
    a, b, add, a_across, b_across = (f"%{count + index}" for index in range(5))
    return f"""
template <bool A_ACROSS, bool B_ACROSS>
__forceinline__ void wgmma(float (&total)[{count}], u32 a, u32 b, bool add) {{
  asm volatile("{{ .reg .pred p; setp.ne.u32 p, {add}, 0;"
               "wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{kind}.{kind}"
               " {{{registers}}}, {a}, {b}, p, 1, 1, {a_across}, {b_across}; }}"
               : {outputs}
               : "l"(whole_descriptor(a)), "l"(whole_descriptor(b)), "r"((u32)add),
                 "n"((int)A_ACROSS), "n"((int)B_ACROSS));
}}"""


def _from_registers(width: int, kind: str) -> str:
    count, (registers, outputs) = width // 2, _accumulator(width)
    *a, b, add, b_across = (f"%{count + index}" for index in range(7))
    return f"""
template <bool B_ACROSS>
__forceinline__ void wgmma(float (&total)[{count}], const u32 (&a)[4], u32 b, bool add) {{
  asm volatile("{{ .reg .pred p; setp.ne.u32 p, {add}, 0;"
               "wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{kind}.{kind}"
               " {{{registers}}}, {{{", ".join(a)}}}, {b}, p, 1, 1, {b_across}; }}"
               : {outputs}
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(whole_descriptor(b)), "r"((u32)add),
                 "n"((int)B_ACROSS));
}}"""


def header(kind: str) -> str:
    """Overloads of `wgmma(total, a, b, add)` for 64 x N x 16 products of "bf16" or "f16", chosen by `total`'s size.

    An operand lies across if its 64 or N side is the contiguous one, not the side that is summed over. For N = 48
    and 64, `a` can also be the four registers that `load_matrices` fills.
    """
    overloads = [
        *(_instruction(width, kind) for width in WIDTHS),
        *(_from_registers(width, kind) for width in (48, 64)),
    ]
    return '#pragma once\n#include "tensor_cores.cuh"\n' + "".join(overloads)
