"""The one header that is generated: wgmma names each accumulator register, so every width is another instruction."""

# ptxas refuses an instruction with more registers than the kernel starts with, and 512 threads start with 128.
WIDTHS = range(8, 129, 8)


def _instruction(width: int, kind: str) -> str:
    count = width // 2
    registers = ", ".join(f"%{index}" for index in range(count))
    outputs = ", ".join(f'"+f"(total[{index}])' for index in range(count))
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


def header(kind: str) -> str:
    """Overloads of `wgmma(total, a, b, add)` for 64 x N x 16 products of "bf16" or "f16", chosen by `total`'s size.

    An operand lies across if its 64 or N side is the contiguous one, not the side that is summed over.
    """
    return '#pragma once\n#include "tensor_cores.cuh"\n' + "".join(_instruction(width, kind) for width in WIDTHS)
