// The float32 sums to which the sparse backward kernel adds all gradients. features/sums.py reads
// them.
//
// The portable kernels add single floats to plain rows. Hopper adds four at a time, so it keeps
// together the four entries that a thread has of a row's 16 columns. It also interleaves kTogether
// rows, so that a warp's columns of them are one range.
#pragma once
#include "common/operands.cuh"

// A thread's entries of one row in the k-th 16 columns of an accumulator.
DEVICE float4 four_of(const float* x, int half, int k) {
  x += 8 * k + 2 * half;
  return {x[0], x[1], x[4], x[5]};
}

// Where those lie among Hopper's rows of kWidth columns, counted in fours.
template <int kWidth, int kTogether>
DEVICE u64 four_place(u32 row, int k) {
  const u32 within = (k * kTogether + row % kTogether) * 4 + lane_index() % 4;
  return u64{row / kTogether} * (kTogether * kWidth / 4) + within;
}

// Adds one half of an accumulator to a row of the sums, from `column` on.
template <int kWidth, int kTogether = 1, int kCount>
DEVICE void add_row(float* sums, u32 row, int column, const float (&x)[kCount], int half) {
#pragma unroll
  for (int k = 0; k < kCount / 8; ++k) {
    const float4 four = four_of(x, half, k);
    if constexpr (kIsPortable) {
      float* const to = sums + u64{row} * kWidth + column + 16 * k + lane_column();
      add_atomically(to, four.x), add_atomically(to + 1, four.y);
      add_atomically(to + 8, four.z), add_atomically(to + 9, four.w);
    } else {
      const u64 place = four_place<kWidth, kTogether>(row, column / 16) + 4 * kTogether * k;
      add_atomically(reinterpret_cast<float4*>(sums) + place, four);
    }
  }
}
