// Which sorted rows belong to one of several CHUNKS. The others' may not be there yet.
#pragma once

struct ChunkRows {
  const int* offsets;
  alignas(8) int groups, chunk;

  bool has(int row) const {
    if (CHUNKS == 1) return true;
    int low = 0, high = groups + 1;
    while (high - low > 1) (offsets[(low + high) / 2] <= row ? low : high) = (low + high) / 2;
    return low < groups && low % CHUNKS == chunk;
  }
};
