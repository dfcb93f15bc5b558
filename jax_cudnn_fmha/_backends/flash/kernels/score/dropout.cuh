// Which weights of a warp's 16 rows survive dropout. Its tiles start at multiples of 16.
#pragma once

#include "common/operands.cuh"
#include "mask/tile_mask.cuh"
#include "score/philox.cuh"

constexpr bool kHasDropoutMask = Spec::kHasDropoutMask;
constexpr bool kDrops = kDraws || kHasDropoutMask;

struct Dropout {
  Grid<const CellBits> bits;  // With the block's own side as rows.
  const u64* keys;            // [B, N]
  int heads;
  float factor;  // For the survivors.
};

// Of 64 columns from `column` on, as CellBits has it. A lane draws one word, for its row of the
// quad's and its own 16 columns, and the warp deals the bits out.
DEVICE u32 draw_cell(DropoutKey key, int row, int column) {
  const int lane = lane_index(), own = lane / 4, other = column + lane % 4 * 16;
  u32 word = 0;
  if constexpr (!kIsKeyStationary) {
    const u32 drawn = drawn_word(key, Spec::kKept, row + own, other);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      word |= (__shfl_sync(kWholeWarp, drawn, i, 4) >> lane % 4 * 4 & 0x000F000F) << 4 * i;
    }
    return word;
  } else {
    const u32 drawn = drawn_word(key, Spec::kKept, other + own, row);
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

// The producer's idle warps draw each step's bits ahead, as the consumers have no registers for it.
template <bool kIsUsed = kDraws && !kIsPortable>
class Survivors {
 public:
  DEVICE void init() {
    ring_.init();
    for (Barrier& barrier : drawn_) barrier.init(kDrawingWarps);
  }

  // For the producer, before it waits for a slot of the step. `own` has the query's head.
  DEVICE void ask(u32 turn, Corner own, Step step) {
    const u32 stage = ring_.acquire(turn);
    ring_.notes[stage] = {own, step.column};
    ring_.filled[stage].arrive();
  }

  DEVICE void end(u32 turn) { ask(turn, {-1}, {}); }

  // For each drawing warp. They take the consumers' words in rotation, through all steps.
  DEVICE void draw(const Dropout& dropout, u32 word) {
    for (u32 turn = 0;; ++turn, word -= kConsumerWarps * kCells) {
      const u32 stage = ring_.wait(turn);
      const auto [own, column] = ring_.notes[stage];
      if (__any_sync(kWholeWarp, own.batch < 0)) return;
      const u32 stream = own.batch * dropout.heads + own.head;
      const u64 key = __shfl_sync(kWholeWarp, __ldg(dropout.keys + stream), 0);
#pragma unroll 1
      for (; word < kConsumerWarps * kCells; word += kDrawingWarps) {
        words_[stage][word][lane_index()] =
            draw_cell(bit_cast<DropoutKey>(key), own.token + word / kCells * kWarpRows,
                      column + word % kCells * kCell);
      }
      __syncwarp();
      if (lane_index() == 0) drawn_[stage].arrive();
    }
  }

  // For each consumer warp, once in every step.
  DEVICE Kept take(u32 turn, const Dropout&, Corner, int warp, Step) {
    drawn_[turn % kStages].wait(turn / kStages);
    Kept kept = {{0, 0}};
#pragma unroll
    for (int i = 0; i < kCells; ++i) {
      kept.add_cell(i, words_[turn % kStages][warp * kCells + i][lane_index()]);
    }
    ring_.release(turn);
    return kept;
  }

 private:
  static constexpr int kStages = 3, kCells = ceil_div(kColumns, kCell);

  struct Request {
    Corner own;
    int column;
  };

  Ring<Request, kStages> ring_;
  Barrier drawn_[kStages];
  u32 words_[kStages][kConsumerWarps * kCells][32];
};

// A mask's bits are needed late enough for a load from global memory. Portable warps draw their
// own.
template <>
struct Survivors<false> {
  DEVICE void init() {}
  DEVICE void ask(u32, Corner, Step) {}
  DEVICE void end(u32) {}

  DEVICE Kept take(u32, const Dropout& dropout, Corner own, int warp, Step step) {
    if constexpr (kDraws) {
      const auto key =
          bit_cast<DropoutKey>(__ldg(dropout.keys + u32(own.batch * dropout.heads + own.head)));
      Kept kept = {{0, 0}};
#pragma unroll
      for (int i = 0; i < ceil_div(kColumns, kCell); ++i) {
        kept.add_cell(i, draw_cell(key, own.token + warp * kWarpRows, step.column + i * kCell));
      }
      return kept;
    }
    if (!kHasDropoutMask) return {};
    const int row = u32(own.token) / kCell + warp / kCellWarps, column = u32(step.column) / kCell;
    return by_cells<2>(step, [&](u32 i) {
      const CellBits& cell = *dropout.bits.at(own.batch, own.head, row, column + i);
      return __ldg(&cell.words[warp % kCellWarps][lane_index()]);
    });
  }
};

// Zero for the entries that are dropped.
template <int kCount>
DEVICE void drop(float (&weights)[kCount], Kept survivors) {
#pragma unroll
  for (int i = 0; i < kCount * kDrops; ++i) weights[i] = survivors(i) ? weights[i] : 0;
}

// The same once they are rounded.
DEVICE void drop(u32 (&pairs)[kColumns / 4], Kept survivors) {
#pragma unroll
  for (int i = 0; i < kColumns / 4 * kDrops; ++i) {
    if (!survivors(2 * i)) pairs[i] &= 0xFFFF0000;
    if (!survivors(2 * i + 1)) pairs[i] &= 0xFFFF;
  }
}

DEVICE void drop(Left& weights, Kept survivors) {
  drop(weights.pairs, survivors);
  if (kParts == 2 || kSplitsP) drop(weights.second_parts, survivors);
}

// What multiplies a weight in its score's gradient. `mean` is the row's delta.
DEVICE float centred(float d_weight, float mean, const Dropout& dropout, bool survives) {
  return kDrops ? fmaf(survives ? d_weight : 0, dropout.factor, -mean) : d_weight - mean;
}
