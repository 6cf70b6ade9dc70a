// The formats of 8 and 16 bits, and eight values at a time, which is what one thread moves in one access.
#pragma once
#include "ptx.cuh"

template <class, class>
constexpr bool IS_SAME = false;
template <class Type>
constexpr bool IS_SAME<Type, Type> = true;

template <bool IS_FIRST, class First, class Second>
struct Choice {
  using Type = First;
};
template <class First, class Second>
struct Choice<false, First, Second> {
  using Type = Second;
};
template <bool IS_FIRST, class First, class Second>
using Either = typename Choice<IS_FIRST, First, Second>::Type;

#define INFINITE __int_as_float(0x7f800000)

inline float fast_exp2(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}

inline float reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// It errs by at most 2^-11 of its result.
inline float fast_tanh(float value) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(value));
  return value;
}

// A NaN stays one, as in torch.
inline float relu(float value) {
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(value));
  return value;
}

struct Bfloat16 {
  unsigned short bits;

  static u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
  }
  static float low(u32 pair) { return __uint_as_float(pair << 16); }
  static float high(u32 pair) { return __uint_as_float(pair & 0xffff0000); }
  operator float() const { return low(bits); }
};

struct Float16 {
  unsigned short bits;

  static u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
  }
  static float low(u32 pair) { return Float16{(unsigned short)pair}; }
  static float high(u32 pair) { return Float16{(unsigned short)(pair >> 16)}; }
  operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

struct E4m3 {
  unsigned char bits;

  // To the nearest, the first in the lowest byte. What is too large becomes the largest, and NaN stays.
  static u32 pack(float first, float second, float third, float fourth) {
    u32 four;
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
        "  mov.b32 %0, {low, high}; }"
        : "=r"(four) : "f"(first), "f"(second), "f"(third), "f"(fourth));
    return four;
  }
};

struct E5m2 {
  unsigned char bits;
};

// Arithmetic on pairs of bfloat16. Each rounds once, and flushes no subnormal.
inline u32 multiply_pairs(u32 one, u32 other) {
  u32 result;
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(one), "r"(other));
  return result;
}

inline u32 fma_pairs(u32 one, u32 other, u32 term) {
  u32 result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(one), "r"(other), "r"(term));
  return result;
}

// One half of a pair, in both. Beside that arithmetic, it takes no instruction.
inline u32 twice(u32 pair, int half) {
  if (half) asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high}; }" : "+r"(pair));
  else asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low}; }" : "+r"(pair));
  return pair;
}

// The two codes in a half of a word.
inline u32 e4m3_to_float16(u32 codes, int half) {
  if (half) asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; cvt.rn.f16x2.e4m3x2 %0, high; }" : "+r"(codes));
  else asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; cvt.rn.f16x2.e4m3x2 %0, low; }" : "+r"(codes));
  return codes;
}

// `__byte_perm` without its mask. A place of 8 or more gives eight times the top bit of the byte that it names.
inline u32 pick_bytes(u32 low, u32 high, u32 places) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(places));
  return result;
}

// bits & mask | set, in one instruction, where two constants would make two.
inline u32 mask_and_set(u32 bits, u32 mask, u32 set) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(set));
  return bits;
}

// `set`'s bits where the mask has a one, and `clear`'s elsewhere, also in one instruction.
inline u32 pick_bits(u32 clear, u32 set, u32 mask) {
  asm("lop3.b32 %0, %0, %1, %2, 0xd8;" : "+r"(clear) : "r"(set), "r"(mask));
  return clear;
}

template <class Number>
struct Eight {
  uint4 pairs;

  static Eight rounded(const float* v) {
    return {{Number::pack(v[0], v[1]), Number::pack(v[2], v[3]), Number::pack(v[4], v[5]), Number::pack(v[6], v[7])}};
  }

  static Eight at(const Number* place) { return {*reinterpret_cast<const uint4*>(place)}; }

  // From global memory that nobody reads again soon.
  static Eight streamed(const Number* place) { return {__ldcs(reinterpret_cast<const uint4*>(place))}; }

  // Without a branch, so that the compiler can interleave the work on several rows.
  void store_if(Number* place, bool wanted) const {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.u32 [%0], {%1, %2, %3, %4}; }"
                 ::"l"(place), "r"(pairs.x), "r"(pairs.y), "r"(pairs.z), "r"(pairs.w), "r"((u32)wanted));
  }

  // The largest magnitude of bfloat16 values, as the bits of a float32. So a NaN is the largest.
  u32 largest() const {
    auto larger = [](u32 one, u32 other) {
      asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(one) : "r"(other));
      return one;
    };
    u32 two = larger(larger(pairs.x, pairs.y), larger(pairs.z, pairs.w));
    return larger(two, two << 16) & 0x7fff0000;
  }

  float operator[](int index) const {
    u32 pair = index < 2 ? pairs.x : index < 4 ? pairs.y : index < 6 ? pairs.z : pairs.w;
    return index % 2 ? Number::high(pair) : Number::low(pair);
  }
};

template <class Number>
Number rounded(float value) {
  if constexpr (sizeof(Number) == sizeof(float)) return value;
  else return {(unsigned short)Number::pack(value, 0)};
}

template <class Number>
void store_two(Number* place, float low, float high) {
  if constexpr (sizeof(Number) == sizeof(float)) *reinterpret_cast<float2*>(place) = {low, high};
  else *reinterpret_cast<u32*>(place) = Number::pack(low, high);
}

template <class Number>
void store_eight(Number* place, const float* v) {
  if constexpr (sizeof(Number) == sizeof(float)) {
    reinterpret_cast<float4*>(place)[0] = {v[0], v[1], v[2], v[3]};
    reinterpret_cast<float4*>(place)[1] = {v[4], v[5], v[6], v[7]};
  } else {
    Eight<Number>::rounded(v).store_if(place, true);
  }
}

// Atomically.
inline void add_four(float* place, const float (&v)[4]) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
               ::"l"(place), "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]));
}
