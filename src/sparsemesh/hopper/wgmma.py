"""The one header that is generated: wgmma names each accumulator register, so every width is another instruction."""

from functools import cache

# ptxas refuses an instruction with more registers than the kernel starts with. So with 512 threads, 128 is the widest.
WIDTHS = range(8, 257, 8)
_INSTRUCTIONS = {
    ("Bfloat16", "Bfloat16"): "k16.f32.bf16.bf16",
    ("Float16", "Float16"): "k16.f32.f16.f16",
    ("E4m3", "E4m3"): "k32.f32.e4m3.e4m3",
    ("E5m2", "E4m3"): "k32.f32.e5m2.e4m3",
    ("E4m3", "E5m2"): "k32.f32.e4m3.e5m2",
}
"""By the types of A and B, how the instruction's name ends."""


def _overload(width: int, a_in_registers: bool) -> str:
    count = width // 2
    if a_in_registers:
        majors, a_parameter, a_inputs = ["B_MN_MAJOR"], "const u32 (&a)[4]", [f'"r"(a[{at}])' for at in range(4)]
    else:
        majors, a_parameter, a_inputs = ["A_MN_MAJOR", "B_MN_MAJOR"], "u32 a", ['"l"(whole_descriptor(a))']
    outputs = [f'"+f"(acc[{at}])' for at in range(count)]
    inputs = [*a_inputs, '"l"(whole_descriptor(b))', '"r"((u32)accumulate)', *(f'"n"((int){each})' for each in majors)]

    numbers = (f"%{at}" for at in range(count + len(inputs)))
    acc, a = (", ".join(next(numbers) for _ in each) for each in (outputs, a_inputs))
    b, accumulate, *transposes = numbers
    operands = [f"{{{acc}}}", f"{{{a}}}" if a_in_registers else a, b, "p, 1, 1"]
    branches = ""
    for (a_type, b_type), ending in _INSTRUCTIONS.items():
        conditions, is_bytes = [f"IS_SAME<A, {a_type}>", f"IS_SAME<B, {b_type}>"], ending.startswith("k32")
        conditions += [f"!{each}" for each in majors if is_bytes]
        listed = ", ".join(operands if is_bytes else operands + transposes)
        branches += f"""if constexpr ({" && ".join(conditions)}) {{
    asm volatile("{{ .reg .pred p; setp.ne.u32 p, {accumulate}, 0;"
                 "wgmma.mma_async.sync.aligned.m64n{width}{ending} {listed}; }}"
                 : {", ".join(outputs)} : {", ".join(inputs)});
  }} else """
    return f"""
template <class A, class B, {", ".join(f"bool {each}" for each in majors)}>
__forceinline__ void wgmma(float (&acc)[{count}], {a_parameter}, u32 b, bool accumulate) {{
  {branches}static_assert(sizeof(A) == 0, "no wgmma for these operand types");
}}"""


@cache
def header() -> str:
    """Overloads of `wgmma<A, B, ...>(acc, a, b, accumulate)`. The types choose the instruction, and `acc` its N.

    An operand is MN-major if M or N is its contiguous side, and not K; one of 8 bits cannot be. For N up to 128,
    `a` can also be the four registers that `ldmatrix` fills.
    """
    overloads = [*(_overload(width, False) for width in WIDTHS), *(_overload(width, True) for width in WIDTHS[:16])]
    return '#pragma once\n#include "tensor_cores.cuh"\n' + "".join(overloads)
