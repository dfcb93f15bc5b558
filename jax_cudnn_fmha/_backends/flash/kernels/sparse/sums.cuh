// The float32 sums to which the sparse backward kernel adds all gradients.
#pragma once
#include "common/operands.cuh"

// A thread's entries of one row in the k-th 16 columns of an accumulator.
DEVICE float4 four_of(const float* x, int half, int k) {
  x += 8 * k + 2 * half;
  return {x[0], x[1], x[4], x[5]};
}

// The portable kernels add single floats to plain rows. Hopper adds four at a time, so there a
// thread's four of each 16 columns are neighbours. It also interleaves some rows, so that a warp's
// columns of those are one range.
struct SumsLayout {
  u32 width, together = 1;

  // Where a thread's first entry of the 16 columns from `column` on lies.
  DEVICE u64 place(u32 row, u32 column) const {
    if (kIsPortable) return u64{row} * width + column + lane_column();
    const u32 within = column * together + row % together * 16 + 2 * lane_column();
    return u64{row / together} * (together * width) + within;
  }

  // Adds one half of an accumulator to a row, from `column` on.
  template <int kCount>
  DEVICE void add(float* sums, u32 row, int column, const float (&x)[kCount], int half) const {
    float* to = sums + place(row, column);
#pragma unroll
    for (int k = 0; k < kCount / 8; ++k, to += 16 * together) {
      const float4 four = four_of(x, half, k);
      if constexpr (kIsPortable) {
        add_atomically(to, four.x), add_atomically(to + 1, four.y);
        add_atomically(to + 8, four.z), add_atomically(to + 9, four.w);
      } else {
        add_atomically(reinterpret_cast<float4*>(to), four);
      }
    }
  }

  // Reads as much of a row, from `column` on, as one half of an accumulator holds.
  template <int kCount>
  DEVICE void read(const float* sums, u32 row, int column, float (&x)[kCount], int half) const {
    const float* from = sums + place(row, column);
#pragma unroll
    for (int k = 0; k < kCount / 8; ++k, from += 16 * together) {
      if (column + 16 * k >= width) continue;
      const float4 four = kIsPortable ? float4{from[0], from[1], from[8], from[9]}
                                      : __ldcs(reinterpret_cast<const float4*>(from));
      float* const own = x + 8 * k + 2 * half;
      own[0] = four.x, own[1] = four.y, own[4] = four.z, own[5] = four.w;
    }
  }
};
