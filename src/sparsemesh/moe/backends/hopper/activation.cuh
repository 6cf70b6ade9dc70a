// The activations and their derivatives, in float32. The values have the bits of triton/activation.py's.
#pragma once
#include "packing.cuh"

inline float sigmoid(float x) { return reciprocal(1 + fast_exp2(x * -1.4426950408889634f)); }

// A curve gives its value and its slope. The compiler drops the slope where nobody reads it.
inline float2 silu(float x) {
  float z = SLOPE == 1 ? x : x * SLOPE, s = sigmoid(z);
  return {x * s, s + z * s * (1 - s)};
}

inline float2 softcap(float x, float cap, float inverse) {
  float t = fast_tanh(x * inverse);
  return {t * cap, 1 - t * t};
}

inline float2 softcapped_silu(float x) {
  auto [capped, by_x] = softcap(x, GATE_CAP, GATE_CAP_INVERSE);
  float s = sigmoid(x);
  return {capped * s, s * (by_x + capped * (1 - s))};
}

// (1 + tanh z) / 2 is sigmoid(2z).
inline float2 gelu_tanh(float x) {
  constexpr float LINEAR = 1.5957691216057308, CUBIC = 1.5957691216057308 * 0.044715;
  float s = sigmoid(x * fmaf(CUBIC * x, x, LINEAR));
  return {x * s, s + x * s * (1 - s) * (LINEAR + 3 * CUBIC * x * x)};
}

// The normal distribution's tail is a power of two, and triton/activation.py says how its exponent was fitted.
inline float2 gelu(float x) {
  constexpr float TAIL[] = {5.3813026e-05, -0.00087885105, 0.008340464, -0.053685233, -0.45867899, -1.1511852, -1};
  constexpr float NORMAL_PEAK = 0.3989422804014327;
  float exponent = -1.3809259e-06;
#pragma unroll
  for (float term : TAIL) exponent = fmaf(exponent, fabsf(x), term);
  float tail = fast_exp2(exponent), s = x < 0 ? tail : 1 - tail;
  return {x * s, s + x * NORMAL_PEAK * __expf(-0.5f * x * x)};
}

inline float2 relu2(float x) {
  float positive = x < 0 ? 0 : x;  // Unlike fmaxf, this keeps a NaN.
  return {positive * positive, 2 * positive};
}

struct Activated {
  float value, by_gate, by_up;
};

// An ungated kind reads only `gate`.
inline Activated activate(float gate, float up) {
  bool gate_clamped = CLAMPED && gate > LIMIT, up_clamped = CLAMPED && fabsf(up) > LIMIT;
  if (gate_clamped && !CLAMPS_AFTER) gate = LIMIT;
  if (up_clamped) up = copysignf(LIMIT, up);
  if (SHIFTED) up += 1;
  auto [value, slope] = CURVE(gate);
  if (!GATED) return {value, slope, 0};
  if constexpr (CLAMPS_AFTER) {
    gate_clamped = value > LIMIT;
    if (gate_clamped) value = LIMIT;
  }
  if constexpr (CAPPED) {
    auto [capped, by_up] = softcap(up, UP_CAP, UP_CAP_INVERSE);
    return {value * capped, slope * capped, value * by_up};
  }
  return {value * up, gate_clamped ? 0 : slope * up, up_clamped ? 0 : value};
}

// The pre-activation of eight units, as it lies in memory: in two vectors, of which an ungated kind has the first.
struct Pre {
  Eight<ElementD> first, second;

  // Where the vectors begin in a row of this many units.
  static int first_column(int unit) { return INTERLEAVED ? 2 * unit : unit; }
  static int second_column(int unit, int units) { return INTERLEAVED ? 2 * unit + 8 : units + unit; }

  // Where a unit's gate and up lie among the 16 values.
  static constexpr int gate_at(int unit) { return INTERLEAVED ? 2 * unit : unit; }
  static constexpr int up_at(int unit) { return INTERLEAVED ? 2 * unit + 1 : 8 + unit; }

  float operator[](int at) const { return at < 8 ? first[at] : second[at - 8]; }

  Activated activated(int unit) const { return activate((*this)[gate_at(unit)], GATED ? (*this)[up_at(unit)] : 0); }

  static Pre staged(const ElementD* row, int unit, int units) {
    return {Eight<ElementD>::at(row + first_column(unit)),
            GATED ? Eight<ElementD>::at(row + second_column(unit, units)) : Eight<ElementD>{}};
  }

  static Pre streamed(const ElementD* row, int unit, int units) {
    return {Eight<ElementD>::streamed(after(row, first_column(unit))),
            GATED ? Eight<ElementD>::streamed(after(row, second_column(unit, units))) : Eight<ElementD>{}};
  }

  static Pre rounded(const float* values) {
    return {Eight<ElementD>::rounded(values), Eight<ElementD>::rounded(values + 8)};
  }

  template <class Stored>
  void store_if(Stored* row, int unit, int units, bool wanted) const {
    int width = (GATED ? 2 : 1) * units;
    if constexpr (INTERLEAVED) {
      store_input<2, ElementD>({first, second}, row, first_column(unit), width, wanted);
    } else {
      store_input<1, ElementD>({first}, row, first_column(unit), width, wanted);
      if (GATED) store_input<1, ElementD>({second}, row, second_column(unit, units), width, wanted);
    }
  }
};
