// The formats of 8 and 16 bits, and the instructions on floats.
#pragma once
#include "ptx.cuh"

template <class One, class Other>
constexpr bool IS_SAME = std::is_same_v<One, Other>;

template <bool IS_FIRST, class First, class Second>
using Either = std::conditional_t<IS_FIRST, First, Second>;

#define INFINITE INFINITY

inline float fast_exp2(float exponent) { return std::exp2(exponent); }
inline float reciprocal(float value) { return 1 / value; }
inline float fast_tanh(float value) { return std::tanh(value); }
inline float relu(float value) { return value < 0 ? 0 : value; }
inline float __fmul_rn(float one, float other) { return one * other; }
inline float __fdividef(float over, float under) { return over / under; }
#define __expf std::exp
#define __log2f std::log2

template <class Format>
struct Sixteen {
  unsigned short bits;

  static u32 pack(float low, float high) { return Format::rounded(low) | u32(Format::rounded(high)) << 16; }
  static float low(u32 pair) { return Format::widened(pair & 0xffff); }
  static float high(u32 pair) { return Format::widened(pair >> 16); }
  operator float() const { return Format::widened(bits); }
};

struct Brain {
  static float widened(u32 bits) { return std::bit_cast<float>(bits << 16); }
  static unsigned short rounded(float value) {
    u32 bits = std::bit_cast<u32>(value);
    return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

struct Half {
  static float widened(unsigned short bits) { return std::bit_cast<_Float16>(bits); }
  static unsigned short rounded(float value) { return std::bit_cast<unsigned short>(_Float16(value)); }
};

using Bfloat16 = Sixteen<Brain>;
using Float16 = Sixteen<Half>;

inline u32 fma_pairs(u32 one, u32 other, u32 term) {
  auto half = [&](auto of) { return float(double(of(one)) * of(other) + of(term)); };
  return Bfloat16::pack(half(Bfloat16::low), half(Bfloat16::high));
}
inline u32 multiply_pairs(u32 one, u32 other) { return fma_pairs(one, other, 0x80008000); }
inline u32 twice(u32 pair, int half) { return (pair >> 16 * half & 0xffff) * 0x10001; }
inline u32 pick_bytes(u32 low, u32 high, u32 places) {
  u32 word = __byte_perm(low, high, places);
  for (int at = 0; at < 4; ++at) {
    if (places >> 4 * at & 8) word = word >> 8 * at & 128 ? word | 255u << 8 * at : word & ~(255u << 8 * at);
  }
  return word;
}
inline u32 mask_and_set(u32 bits, u32 mask, u32 set) { return (bits & mask) | set; }
inline u32 pick_bits(u32 clear, u32 set, u32 mask) { return (clear & ~mask) | (set & mask); }
inline float __uint_as_float(u32 bits) { return std::bit_cast<float>(bits); }

struct E4m3 {
  unsigned char bits;

  static u32 rounded(float value) {
    if (std::isnan(value)) return 127;
    float size = std::min(std::abs(value), 448.f);
    int exponent = std::max(std::ilogb(size), -6);
    return std::signbit(value) << 7 | (8 * (exponent + 6) + int(std::nearbyint(std::ldexp(size, 3 - exponent))));
  }
  static u32 pack(float first, float second, float third, float fourth) {
    return rounded(first) | rounded(second) << 8 | rounded(third) << 16 | rounded(fourth) << 24;
  }
  operator float() const {
    int exponent = bits >> 3 & 15;
    float size = bits % 128 == 127 ? NAN : (bits % 8 + 8 * (exponent > 0)) * float(1 << max(exponent, 1)) / 1024;
    return bits & 128 ? -size : size;
  }
};

struct E5m2 {
  unsigned char bits;

  operator float() const { return Half::widened(bits << 8); }
};

inline u32 e4m3_to_float16(u32 codes, int half) {
  return Float16::pack(E4m3(codes >> 16 * half), E4m3(codes >> (16 * half + 8)));
}

template <class Number>
Number rounded(float value) {
  if constexpr (sizeof(Number) == sizeof(float)) return value;
  else return {(unsigned short)Number::pack(value, 0)};
}

template <class Number>
struct Eight {
  Number values[8];

  static Eight at(const Number* place) {
    if (u64(place) % 16) fail("a misaligned load");
    return *reinterpret_cast<const Eight*>(place);
  }
  static Eight streamed(const Number* place) { return at(place); }

  static Eight rounded(const float* wide) {
    Eight eight;
    std::transform(wide, wide + 8, eight.values, ::rounded<Number>);
    return eight;
  }

  void store_if(Number* place, bool wanted) const {
    if (wanted && u64(place) % 16) fail("a misaligned store");
    if (wanted) std::copy_n(values, 8, place);
  }

  u32 largest() const {
    u32 found = 0;
    for (float value : values) found = max(found, std::bit_cast<u32>(value) & 0x7fffffff);
    return found;
  }

  float operator[](int index) const { return values[index]; }
};

template <class Number>
void store_eight(Number* place, const float* eight) { Eight<Number>::rounded(eight).store_if(place, true); }

template <class Number>
void store_two(Number* place, float low, float high) {
  if (u64(place) % (2 * sizeof(Number))) fail("a misaligned store");
  if constexpr (sizeof(Number) == sizeof(float)) place[0] = low, place[1] = high;
  else *reinterpret_cast<u32*>(place) = Number::pack(low, high);
}

inline void add_four(float* place, const float (&four)[4]) {
  if (u64(place) % 16) fail("a misaligned addition");
  for (int at = 0; at < 4; ++at) place[at] += four[at];
}
