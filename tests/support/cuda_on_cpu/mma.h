// What wgmma.cuh leaves to the runtime.
#pragma once
#include "numbers.cuh"

struct CodeTable {
  u32 bytes;
  std::vector<float> values;  // of every code
};

template <class Value>
const CodeTable& table_of();

// A matrix in shared memory.
struct MmaOperand {
  const CodeTable* table;
  u64 descriptor;
  bool is_mn_major;
};

void start_mma(float* acc, int count, MmaOperand a, MmaOperand b, bool add);
void start_mma(float* acc, int count, const CodeTable& table, const u32 (&a)[4], MmaOperand b, bool add);
void wgmma_commit();
void finish_mmas(int running);
void warp_mma(float (&acc)[4], const CodeTable& table, const u32 (&a)[4], u32 early, u32 late);

void load_matrices(u32 (&to)[4], u32 row, bool transpose);
void store_matrices(u32 row, const u32 (&from)[4], bool transpose);
