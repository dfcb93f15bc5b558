// A mask on the grid of 64 x 64 cells, which the examining kernels write and the passes read.
#pragma once

#include "common/scalar.cuh"
#include "ptx/fragments.cuh"

constexpr int kMaskBlock = 64, kMaskBlockWarps = 4;

enum MaskBlockKind : i8 { kEmpty, kPartial, kFull };

// A word for each thread of a warpgroup, with a bit for each entry that it holds of an accumulator.
struct MaskBlockBits {
  u32 words[kMaskBlockWarps][32];
};

// Of a word, the low half is for a thread's first row.
DEVICE constexpr int bit_in_half(int i) { return i / 4 * 2 + i % 2; }

// `keeps` takes a row of the warp's 16 and a column.
template <typename Keeps>
DEVICE u32 word_of(Keeps keeps) {
  u32 word = 0;
#pragma unroll
  for (int i = 0; i < kMaskBlock / 2; ++i) {
    if (keeps(lane_row(half_of(i)), lane_column() + column_step(i))) {
      word |= 1u << (16 * half_of(i) + bit_in_half(i));
    }
  }
  return word;
}

// An index past an axis reads its last entry, so an axis of size 1 broadcasts.
template <typename T>
struct Grid {
  T* data;
  int batch, heads, rows, columns;

  DEVICE T* at(int batch_index, int head, int row, int column) const {
    const u32 matrix = min(batch_index, batch - 1) * heads + min(head, heads - 1);
    return data + (u64{matrix} * u32(rows) + u32(min(row, rows - 1))) * u32(columns) +
           u32(min(column, columns - 1));
  }
};

// What the passes read of a mask array and a mask_mod.
struct Masks {
  Grid<const i8> kinds;            // With queries as rows.
  Grid<const MaskBlockBits> bits;  // With the block's own side as rows.
  Grid<const u8> real_keys;        // [B, 1, 1, S]. Those that no query sees are padding.
  Term terms[kMaskTerms];
};
