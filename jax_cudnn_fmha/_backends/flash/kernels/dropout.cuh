// Which weights of a warp's 16 rows survive dropout. Its tiles start at multiples of 16.
#pragma once

#include "mask.cuh"
#include "philox.cuh"

constexpr bool kDraws = Variant::kDraws, kHasDropoutMask = Variant::kHasDropoutMask;
constexpr bool kDrops = kDraws || kHasDropoutMask;

struct Dropout {
  Grid<const CellBits> bits;  // With the block's own side as rows.
  const DropoutKey* keys;     // [B, N]
  int heads;
  float factor;  // For the survivors.
};

// Of 64 columns from `column` on, as CellBits has it. A lane draws one word, for its row of the
// quad's and its own 16 columns, and the warp deals the bits out.
DEVICE u32 draw_cell(DropoutKey key, int row, int column) {
  const int lane = lane_index(), own = lane / 4, other = column + lane % 4 * 16;
  u32 word = 0;
  if constexpr (!kOwnsKeys) {
    const u32 drawn = drawn_word(key, Variant::kKept, row + own, other);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      word |= (__shfl_sync(kWholeWarp, drawn, i, 4) >> lane % 4 * 4 & 0x000F000F) << 4 * i;
    }
    return word;
  } else {
    const u32 drawn = drawn_word(key, Variant::kKept, other + own, row);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u32 theirs = __shfl_sync(kWholeWarp, drawn, 4 * (lane_column() + i % 2) + i / 2);
      word |= (theirs >> (own / 2 * 4 + own % 2) & 0x00050005) << (i / 2 * 4 + i % 2);
    }
    // The halves are still those of the queries.
    const u32 differing = (word >> 2 ^ word >> 16) & 0x3333;
    return word ^ differing << 2 ^ differing << 16;
  }
}

// `rows` has the warp's first row and the query's head.
DEVICE Kept survivors_of(const Dropout& dropout, Corner rows, Step step) {
  if constexpr (kHasDropoutMask) {
    return by_cells<2>(step, [&](u32 i) {
      const CellBits& cell = *dropout.bits.at(rows.batch, rows.head, u32(rows.token) / kCell,
                                              u32(step.column) / kCell + i);
      return __ldg(&cell.words[u32(rows.token) / kWarpRows % kCellWarps][lane_index()]);
    });
  } else if constexpr (kDraws) {
    const u32 stream = rows.batch * dropout.heads + rows.head;
    const auto key =
        bit_cast<DropoutKey>(__ldg(reinterpret_cast<const u64*>(dropout.keys) + stream));
    Kept kept = {{0, 0}};
#pragma unroll
    for (int i = 0; i < ceil_div(kColumns, kCell); ++i) {
      kept.add_cell(i, draw_cell(key, rows.token, step.column + i * kCell));
    }
    return kept;
  } else {
    return {};
  }
}

// Zero for the entries that are dropped.
template <int kCount>
DEVICE void drop(float (&weights)[kCount], Kept survivors) {
#pragma unroll
  for (int i = 0; i < kCount * kDrops; ++i) weights[i] = survivors(i) ? weights[i] : 0;
}

// What multiplies a weight in its score's gradient. `mean` is the row's delta.
DEVICE float centred(float d_weight, float mean, const Dropout& dropout, bool survives) {
  return kDrops ? fmaf(survives ? d_weight : 0, dropout.factor, -mean) : d_weight - mean;
}
