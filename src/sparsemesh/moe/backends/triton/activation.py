"""The activations and their derivatives on the device, in float32.

ACT is an `Activation`, and FLOAT32 says that the results will be kept in float32. Otherwise FORWARD's values have
the bits of hopper/activation.cuh's, so keep the two in step.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
SQRT_HALF = tl.constexpr(0.7071067811865476)
NORMAL_PEAK = tl.constexpr(0.3989422804014327)  # 1 / sqrt(2 pi)
# (1 + tanh z) / 2 is sigmoid(2z), so tanh GELU is x * sigmoid(x * (LINEAR + CUBIC * x * x)).
LINEAR = tl.constexpr(1.5957691216057308)
CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)
# A minimax fit of log2 of the normal distribution's tail, highest power first. The tail errs by at most 1.3e-6, and up
# to 5.5 deviations by 0.004% of itself.
TAIL = tl.constexpr(
    (-1.3809259e-06, 5.3813026e-05, -0.00087885105, 0.008340464, -0.053685233, -0.45867899, -1.1511852, -1.0)
)
RECIPROCAL = tl.constexpr("rcp.approx.ftz.f32 $0, $1;")
TANH = tl.constexpr("tanh.approx.f32 $0, $1;")
ROUND_PAIR = tl.constexpr(
    "{ .reg .b32 both; cvt.rn.bf16x2.f32 both, $3, $2; shl.b32 $0, both, 16; and.b32 $1, both, 0xffff0000; }"
)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def rounded(x, DTYPE: tl.constexpr):
    """Float32 values as DTYPE holds them. A cast would round one at a time, on the unit that exp2 needs too."""
    if INTERPRETED or tl.bfloat16 != DTYPE:
        x = x.to(DTYPE).to(tl.float32)
    else:
        x = tl.inline_asm_elementwise(ROUND_PAIR, "=f,=f,f,f", [x], tl.float32, True, 2)
    return x


@triton.jit
def _sigmoid(x, FLOAT32: tl.constexpr, FORWARD: tl.constexpr):
    """Each step is one instruction. exp and a division add seven, to guard bits that 16-bit floats lack."""
    if FLOAT32:
        s = tl.sigmoid(x)
    elif FORWARD:
        s = 1 + tl.exp2(x * -LOG2_E)
        s = 1 / s if INTERPRETED else tl.inline_asm_elementwise(RECIPROCAL, "=f,f", [s], tl.float32, True, 1)
    else:  # With that assembly, backward's epilogue spills on sm_100.
        root = tl.rsqrt(1 + tl.exp2(x * -LOG2_E))
        s = root * root
    return s


@triton.jit
def _normal_below(x):
    """Triton's and CUDA's own erf differ in their last bits, which would make a token's depend on its batch."""
    exponent = tl.full(x.shape, TAIL[0], tl.float32)
    for power in tl.static_range(1, 8):
        exponent = tl.fma(exponent, tl.abs(x), TAIL[power])
    tail = tl.exp2(exponent)
    return tl.where(x < 0, tail, 1 - tail)


@triton.jit
def _softcap(x, CAP: tl.constexpr, FLOAT32: tl.constexpr):
    """The value and slope of `CAP * tanh(x / CAP)`. The instruction errs by at most 2^-11 of its result."""
    z = x * (1 / CAP)
    if FLOAT32 or INTERPRETED:
        # Near zero the sigmoid's form cancels, and Lambert's continued fraction has converged after five terms.
        is_near = tl.abs(z) < 0.6
        near = tl.where(is_near, z, 0.0)
        square = near * near
        near -= near * square * (315 + 14 * square) / (945 + square * (420 + 15 * square))
        far = 1 - 2 * tl.sigmoid(-2 * tl.abs(z))
        t = tl.where(is_near, near, tl.where(z < 0, -far, far))
    else:
        t = tl.inline_asm_elementwise(TANH, "=f,f", [z], tl.float32, True, 1)
    return t * CAP, 1 - t * t


@triton.jit
def _curve(x, ACT: tl.constexpr, FLOAT32: tl.constexpr, FORWARD: tl.constexpr):
    """The curve's value and slope. The compiler drops the slope where nobody reads it."""
    if ACT.curve == "silu":
        z = x if ACT.slope == 1.0 else x * ACT.slope
        s = _sigmoid(z, FLOAT32, FORWARD)
        value, slope = x * s, s * (1 + z * (1 - s))
    elif ACT.curve == "softcapped_silu":
        capped, by_x = _softcap(x, ACT.caps[0], FLOAT32)
        s = _sigmoid(x, FLOAT32, FORWARD)
        value, slope = capped * s, s * (by_x + capped * (1 - s))
    elif ACT.curve == "gelu_tanh":
        s = _sigmoid(x * tl.fma(x * CUBIC, x, LINEAR), FLOAT32, FORWARD)
        value, slope = x * s, s + x * s * (1 - s) * (LINEAR + 3 * CUBIC * x * x)
    elif ACT.curve == "gelu":
        s = 0.5 + 0.5 * tl.erf(x * SQRT_HALF) if FLOAT32 else _normal_below(x)
        value, slope = x * s, s + x * NORMAL_PEAK * tl.exp(-0.5 * x * x)
    else:
        positive = tl.where(x < 0, 0.0, x)  # unlike tl.maximum, this keeps a NaN
        value, slope = positive * positive, 2 * positive
    return value, slope


@triton.jit
def activate(gate, up, ACT: tl.constexpr, FLOAT32: tl.constexpr, FORWARD: tl.constexpr):
    """The activation, and its derivatives by gate and by up. An ungated kind reads only `gate`."""
    gate, up = gate.to(tl.float32), up.to(tl.float32)
    if ACT.clamp is not None:
        gate_clamped, up_clamped = gate > ACT.clamp, tl.abs(up) > ACT.clamp
        if not ACT.clamps_after:
            gate = tl.where(gate_clamped, ACT.clamp, gate)
        up = tl.where(up_clamped, tl.where(up < 0, -ACT.clamp, ACT.clamp), up)
    if ACT.shifted:
        up += 1
    by_up, by_gate = _curve(gate, ACT, FLOAT32, FORWARD)
    if ACT.clamps_after:
        gate_clamped = by_up > ACT.clamp
        by_up = tl.where(gate_clamped, ACT.clamp, by_up)
    value = by_up
    if ACT.caps is not None:
        up, up_slope = _softcap(up, ACT.caps[1], FLOAT32)
        by_up *= up_slope
    if ACT.gated:
        value, by_gate = value * up, by_gate * up
    if ACT.clamp is not None:
        by_gate, by_up = tl.where(gate_clamped, 0.0, by_gate), tl.where(up_clamped, 0.0, by_up)
    return value, by_gate, by_up


@triton.jit
def deinterleave(both):
    """The even and the odd columns of a tile."""
    return both.reshape(both.shape[0], both.shape[1] // 2, 2).split()
