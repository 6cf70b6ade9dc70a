// Addresses for warps that run beside MMAs.
//
// On an H100, each multiplication with a 64-bit result (IMAD.WIDE in SASS) stops its quarter's tensor core for about
// 11 cycles, where other arithmetic costs it nothing. ptxas takes one for most indexing.
#pragma once
#include "numbers.cuh"

// Moves a pointer on by `count` times 2^SHIFT bytes. ptxas would turn a plain shift back into a multiplication.
template <int SHIFT, class Value>
Value* moved_on(Value* pointer, u32 count) {
  return (Value*)((const char*)pointer + (u64(__funnelshift_l(count, 0, SHIFT)) << 32 | count << SHIFT));
}

// A vector is 16 bytes, so this reaches 64 GiB.
template <class Value>
Value* vectors_after(Value* pointer, u32 vectors) { return moved_on<4>(pointer, vectors); }

constexpr int exponent_of(int power) { return power == 1 ? 0 : 1 + exponent_of(power / 2); }

// array + count
template <class Value>
Value* after(Value* array, u32 count) {
  constexpr int SHIFT = exponent_of(sizeof(Value));
  static_assert(sizeof(Value) == 1 << SHIFT);
  return moved_on<SHIFT>(array, count);
}

// array[index]
template <class Value>
Value& nth(Value* array, u32 index) { return *after(array, index); }

// The same for a float4 or a uint4 in registers.
template <class Four>
auto component(Four four, int at) { return at == 0 ? four.x : at == 1 ? four.y : at == 2 ? four.z : four.w; }
