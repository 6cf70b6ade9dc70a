#include "mma.h"

template <class Value>
const CodeTable& table_of() {
  static const CodeTable table = [] {
    CodeTable made{sizeof(Value)};
    for (u32 code = 0; code < 1 << 8 * sizeof(Value); ++code) made.values.push_back(Value(code));
    return made;
  }();
  return table;
}

template const CodeTable& table_of<Bfloat16>();
template const CodeTable& table_of<Float16>();
template const CodeTable& table_of<E4m3>();
template const CodeTable& table_of<E5m2>();

constexpr u32 K_BYTES = 32;

// The terms of two rows of A, or of two columns of B.
struct Terms {
  float of[2][K_BYTES];
};

// Sixteen bytes, which are half of a side's terms.
static void widen(const CodeTable& table, const void* from, int half, float* terms) {
  const float* values = table.values.data();
  if (table.bytes == 1) {
    for (int at = 0; at < 16; ++at) terms[16 * half + at] = values[static_cast<const unsigned char*>(from)[at]];
  } else {
    for (int at = 0; at < 8; ++at) terms[8 * half + at] = values[static_cast<const unsigned short*>(from)[at]];
  }
}

static Terms terms_of(const MmaOperand& operand, u32 first_side, u32 second_side) {
  u32 start = operand.descriptor % 0x4000 * 16, panel = (operand.descriptor >> 16) % 0x4000 * 16;
  u32 group = (operand.descriptor >> 32) % 0x4000 * 16;
  auto address = [&](u32 row, u32 byte) {
    return swizzled(start + byte / 128 * panel + row / 8 * group + row % 8 * 128 + byte % 128);
  };
  Terms terms;
  for (int which = 0; which < 2; ++which) {
    u32 side = which ? second_side : first_side;
    if (operand.is_mn_major) {
      for (u32 term = 0; term < K_BYTES / 2; ++term) {
        terms.of[which][term] = operand.table->values[*in_shared<unsigned short>(address(term, 2 * side))];
      }
    } else {
      for (int half = 0; half < 2; ++half) {
        widen(*operand.table, in_shared<char>(address(side, 16 * half), 16), half, terms.of[which]);
      }
    }
  }
  return terms;
}

static Terms terms_of(const CodeTable& table, const u32 (&a)[4]) {
  Terms rows;
  for (int at = 0; at < 4; ++at) widen(table, exchange(a[at]) + lane() / 4 * 4, at / 2, rows.of[at % 2]);
  return rows;
}

// A thread's four sums of eight columns.
static void add_products(float* acc, const Terms& rows, const Terms& columns, u32 length, bool add) {
  double sums[4];
  for (int at = 0; at < 4; ++at) sums[at] = add ? acc[at] : 0.0;
  for (u32 term = 0; term < length; ++term) {
    for (int at = 0; at < 4; ++at) sums[at] += rows.of[at / 2][term] * columns.of[at % 2][term];
  }
  std::copy_n(sums, 4, acc);
}

static void accumulate(float* acc, int count, const Terms& rows, const MmaOperand& b, bool add) {
  for (int at = 0, column = lane() % 4 * 2; at < count; at += 4, column += 8) {
    add_products(acc + at, rows, terms_of(b, column, column + 1), K_BYTES / b.table->bytes, add);
  }
}

void start_mma(float* acc, int count, MmaOperand a, MmaOperand b, bool add) {
  current->mmas.push_back([=] {
    u32 row = current->thread % 128 / 32 * 16 + lane() / 4;
    accumulate(acc, count, terms_of(a, row, row + 8), b, add);
  });
}

void start_mma(float* acc, int count, const CodeTable& table, const u32 (&a)[4], MmaOperand b, bool add) {
  current->mmas.push_back([=, rows = terms_of(table, a)] { accumulate(acc, count, rows, b, add); });
}

void wgmma_commit() {
  current->last_group = current->mmas.queued.size() - current->committed;
  current->committed = current->mmas.queued.size();
}

void finish_mmas(int running) {
  __syncwarp();
  current->committed = current->last_group *= running;
  current->mmas.finish(current->committed);
  __syncwarp();
}

void warp_mma(float (&acc)[4], const CodeTable& table, const u32 (&a)[4], u32 early, u32 late) {
  Terms rows = terms_of(table, a), columns;
  for (int half = 0; half < 2; ++half) {
    const u32* lanes = exchange(half ? late : early);
    for (int at = 0; at < 2; ++at) widen(table, lanes + 4 * (lane() % 4 * 2 + at), half, columns.of[at]);
  }
  add_products(acc, rows, columns, K_BYTES / table.bytes, true);
}

// One of the two values that this lane has of a matrix of 8 x 8.
static unsigned short& in_matrix(const u32* rows, int matrix, int half, bool transpose) {
  int down = lane() / 4, along = lane() % 4 * 2 + half;
  if (transpose) std::swap(down, along);
  return in_shared<unsigned short>(rows[8 * matrix + down], 16)[along];
}

void load_matrices(u32 (&to)[4], u32 row, bool transpose) {
  const u32* rows = exchange(row);
  for (int at = 0; at < 4; ++at) to[at] = in_matrix(rows, at, 0, transpose) | in_matrix(rows, at, 1, transpose) << 16;
}

void store_matrices(u32 row, const u32 (&from)[4], bool transpose) {
  const u32* rows = exchange(row);
  for (int at = 0; at < 8; ++at) in_matrix(rows, at / 2, at % 2, transpose) = from[at / 2] >> at % 2 * 16;
}
