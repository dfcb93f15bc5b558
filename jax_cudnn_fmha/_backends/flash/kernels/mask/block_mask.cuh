// The block mask of _core/block_mask.py, which mask/examine.cuh writes and the passes read.
//
// Tiles are chosen at lowering, but the shapes of residuals at tracing. So a mask is examined on
// one fixed grid of 64 x 64 mask blocks, and each pass coarsens those to its tiles.
#pragma once

#include "common/scalar.cuh"
#include "ptx/fragments.cuh"

constexpr int kMaskBlock = 64, kMaskBlockWarps = 4;

enum MaskBlockKind : i8 { kEmpty, kPartial, kFull };

// One mask block as bits, with a word for each thread of a warpgroup in the order of an
// accumulator: row 16 w + 8 h + r and column 8 g + 2 c + j is bit 16 h + 2 g + j of words[w][4 r +
// c].
struct MaskBlockBits {
  u32 words[kMaskBlockWarps][32];
};

// The bit of accumulator entry i, within the 16 bits of its row.
DEVICE constexpr int bit_in_half(int i) { return i / 4 * 2 + i % 2; }

// This thread's word of MaskBlockBits, from `keeps(row among the warp's 16, column)`.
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

// A contiguous array of four axes. An index past an axis reads its last entry, so an axis of size 1
// broadcasts.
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
  Grid<const i8> kinds;            // With queries as rows, and with spans by diagonals.
  Grid<const MaskBlockBits> bits;  // With the stationary side as rows.
  Grid<const u8> real_keys;        // [B, 1, 1, S]: whether any query sees a key.
  Term terms[kMaskTerms];
};
