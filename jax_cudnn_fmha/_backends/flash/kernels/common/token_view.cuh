// Strided views of Q, K, V and results in global memory. _core/token_view.py makes them.
#pragma once

#include "ptx/fragments.cuh"

// The first row of a tile, in an array [batch, tokens, heads, size].
struct Corner {
  int batch, token, head;
};

// An array [batch, tokens, heads, size] with contiguous rows, for threads that move it without TMA.
// In a pool of pages, the batch index is the page.
template <typename T>
struct TokenView {
  T* data;
  u64 batch_stride, head_stride;
  int token_stride;
  int tokens, heads, size;

  // Only computes an address, so the token may lie outside the array, on either side.
  DEVICE T* row(Corner at) const {
    return data + u32(at.batch) * batch_stride + u32(at.head) * head_stride +
           static_cast<long long>(at.token) * token_stride;
  }

  // The same rows from a column on.
  DEVICE TokenView from(int column) const {
    TokenView rest = *this;
    rest.data += column, rest.size -= column;
    return rest;
  }

  // Where an accumulator's entries i and i + 1 belong, or null past the array's end. `at` is the
  // warp's first row.
  DEVICE T* pair(Corner at, int i) const {
    const int token = at.token + lane_row(half_of(i)), column = lane_column() + column_step(i);
    if (token >= tokens || column >= size) return nullptr;
    return row({at.batch, token, at.head}) + column;
  }
};

// A CUtensorMap, for TMA.
struct alignas(128) OpaqueMap {
  char opaque[128];
};

// How each family addresses 16-bit tokens. Out of range, loads give zeros and stores do nothing.
using TensorMap = Either<kIsPortable, TokenView<unsigned short>, OpaqueMap>;
