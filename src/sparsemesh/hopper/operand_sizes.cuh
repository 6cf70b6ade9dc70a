// What follows from the operands' types, and from BLOCK_M.
#pragma once
#include "layouts.cuh"

#ifdef Quantized
constexpr bool QUANTIZED = true;
#else
constexpr bool QUANTIZED = false;
#endif
constexpr bool FP8 = QUANTIZED && IS_SAME<ElementB, E4m3>;

static_assert(FP8 ? sizeof(ElementA) == 1 : IS_SAME<ElementA, ElementB> && sizeof(ElementA) == 2,
              "no mainloop for these operand types: A and B must both be bfloat16, or both float16");

constexpr int BLOCK_K = SWIZZLE_BYTES / sizeof(ElementB);  // one stage holds a K tile of this length
constexpr int MMA_K = MMA_K_BYTES / sizeof(ElementB);      // and one MMA takes a K step of this

// Operands lie in swizzled panels of MMA_M x BLOCK_K.
template <class Value>
constexpr int PANEL_BYTES = MMA_M * BLOCK_K * sizeof(Value);

// A consumer warpgroup has the panel of A with its own number, and every second after it.
constexpr int PANELS = BLOCK_M / MMA_M / 2;

constexpr int SLAB_ARRIVALS = 1 + 32;  // that fill a slab of a quantized A: for its codes, and for each lane's scales
