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

  // Adds one half of a warp's accumulator to the lanes' rows, from `column` on. A negative row is
  // left out. No rows may be interleaved.
  template <int kCount>
  DEVICE void add(float* sums, int row, int column, const float (&x)[kCount], int half) const {
    if constexpr (kIsPortable) {
#pragma unroll
      for (int i = 0; i < kCount / 2 && row >= 0; ++i) {
        add_atomically(sums + place(row, column) + i / 2 * 8 + i % 2,
                       x[i / 2 * 4 + 2 * half + i % 2]);
      }
    } else {
      // Neighbouring quads trade, so that they add to a whole cache line at once. On an H200, that
      // takes a fifth off the backward pass for latents.
      const bool is_odd = lane_index() & 4;
      const auto traded = [](auto own) { return __shfl_xor_sync(kWholeWarp, own, 4); };
      const auto to = [&](int row, int k) {
        return reinterpret_cast<float4*>(sums + place(row, column)) + 4 * k;
      };
      const int other = traded(row), even_row = is_odd ? other : row,
                odd_row = is_odd ? row : other;
#pragma unroll
      for (int k = 0; k + 1 < kCount / 8; k += 2) {
        const float4 first = four_of(x, half, k), second = four_of(x, half, k + 1);
        const float4 given = is_odd ? first : second;
        const float4 taken = {traded(given.x), traded(given.y), traded(given.z), traded(given.w)};
        if (even_row >= 0) add_atomically(to(even_row, k + is_odd), is_odd ? taken : first);
        if (odd_row >= 0) add_atomically(to(odd_row, k + is_odd), is_odd ? second : taken);
      }
      constexpr int kLast = kCount / 8 - 1;
      if (kLast % 2 == 0 && row >= 0) add_atomically(to(row, kLast), four_of(x, half, kLast));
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
