// Q, K, V and results in global memory. _core/token_view.py makes the views.
#pragma once

#include "ptx/fragments.cuh"

// Where a tile starts, but for its column.
struct Corner {
  int batch, token, head;
};

// Rows of `size` neighbouring entries, for threads that move them without TMA. In a pool, the batch
// counts the pages.
template <typename T>
struct TokenView {
  T* data;
  u64 batch_stride, head_stride;
  int token_stride;
  int tokens, heads, size;

  // The token may lie outside the array, on either side.
  DEVICE T* row(Corner at) const {
    return data + u32(at.batch) * batch_stride + u32(at.head) * head_stride +
           static_cast<long long>(at.token) * token_stride;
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
using TensorMap = Either<kIsPortable, TokenView<unsigned short>, OpaqueMap>;
