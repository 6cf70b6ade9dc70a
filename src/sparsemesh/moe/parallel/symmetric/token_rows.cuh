// Whole rows of tokens, each moved by one warp with several loads in flight: a peer's memory is microseconds away.
#pragma once
#include "numbers.cuh"
#include "peers.cuh"

inline void copy_row(Element* to, const Element* from, int width) {
  constexpr int BATCH = 8;
  int pieces = width * sizeof(Element) / sizeof(uint4);
  for (int first = lane(); first < pieces; first += 32 * BATCH) {
    uint4 held[BATCH];
#pragma unroll
    for (int at = 0; at < BATCH; ++at) {
      held[at] = first + 32 * at < pieces ? reinterpret_cast<const uint4*>(from)[first + 32 * at] : uint4{};
    }
#pragma unroll
    for (int at = 0; at < BATCH; ++at) {
      if (first + 32 * at < pieces) reinterpret_cast<uint4*>(to)[first + 32 * at] = held[at];
    }
  }
}

struct alignas(16) EightFloats {
  float values[8];
  float operator[](int index) const { return values[index]; }
};

template <class Number>
auto load_eight(const Number* place, bool wanted) {
  if constexpr (sizeof(Number) == sizeof(float)) {
    return wanted ? *reinterpret_cast<const EightFloats*>(place) : EightFloats{};
  } else {
    return wanted ? Eight<Number>::at(place) : Eight<Number>{};
  }
}

// A weighted sum of rows, in float32 and in the order of the lanes that name them. It has SPAN columns at a time.
struct Sum {
  static constexpr int BATCH = 6 / sizeof(Element), SPAN = 256 * BATCH;

  int column, width;
  float total[BATCH][8] = {};

  Sum(int first, int width) : column(first + 8 * lane()), width(width) {}

  // Each lane gives a row of `rows`, or -1.
  void add(const Element* rows, int row, float weight) {
    for (u32 left = __ballot_sync(ALL_LANES, row >= 0); left; left &= left - 1) {
      const Element* from = rows + (u64)from_lane(row, lowest_bit(left)) * width + column;
      float factor = from_lane(weight, lowest_bit(left));
      decltype(load_eight(from, true)) values[BATCH];
#pragma unroll
      for (int at = 0; at < BATCH; ++at) values[at] = load_eight(from + 256 * at, column + 256 * at < width);
#pragma unroll
      for (int at = 0; at < 8 * BATCH; ++at) total[at / 8][at % 8] += factor * values[at / 8][at % 8];
    }
  }

  template <class Number>
  void store(Number* row) const {
#pragma unroll
    for (int at = 0; at < BATCH; ++at) {
      if (column + 256 * at < width) store_eight(row + column + 256 * at, total[at]);
    }
  }
};

// What a destination has computed for the tokens that it holds.
struct Results {
  const Element* rows;  // null if only the routing weights' gradients are wanted
  const int* row_of_slot;
  const float* weights;           // by slot, or null for a plain sum
  const float* weight_gradients;  // by row, or null
  alignas(8) int width;
  alignas(8) int top_k;

  // A lane has one choice of the token.
  int row_of(int dispatched) const { return lane() < top_k ? row_of_slot[dispatched * top_k + lane()] : -1; }
  float weight_of(int dispatched) const { return weights && lane() < top_k ? weights[dispatched * top_k + lane()] : 1; }
};
