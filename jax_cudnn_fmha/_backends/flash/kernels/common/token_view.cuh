// Arrays of [B, tokens, heads, size] in global memory.
#pragma once

#include "ptx/fragments.cuh"

// Where a tile starts, but for its column.
struct Corner {
  int batch, token, head;
};

// For threads that move their own entries.
template <typename T>
struct TokenArray {
  T* data;
  int tokens, heads, size;

  DEVICE T* row(Corner at) const {
    return data + ((u64(at.batch) * tokens + at.token) * heads + at.head) * size;
  }

  // Of an accumulator's entry i and the next, or null past the array's end. `at` has the warp's
  // first row.
  DEVICE T* pair(Corner at, int i) const {
    const int token = at.token + lane_row(half_of(i)), column = lane_column() + column_step(i);
    if (token >= tokens || column >= size) return nullptr;
    return row({at.batch, token, at.head}) + column;
  }
};

// For TMA.
struct alignas(128) OpaqueMap {
  char opaque[128];
};

// Of 16-bit elements. Out of range, loads give zeros and stores do nothing.
using TensorMap = Either<kIsPortable, TokenArray<unsigned short>, OpaqueMap>;
