// A warp's work in the kernels for small calls: 16 packed rows, and every kSplits-th step of keys.
//
// Such calls spend their time on launches and on padding. So here each warp works alone, finds its
// work by arithmetic, and reads a mask array in place.
//
// A packed tile's rows are queries times the query heads of a group, as in the decode kernel. With
// very few queries and keys, it has several key heads, whose keys then alternate in the columns.
#pragma once
#include "common/softmax.cuh"
#include "decode/rule.cuh"
#include "mask/tile_mask.cuh"
#include "score/scores.cuh"
#include "small/tiles.cuh"

constexpr int kWarps = kThreads / 32, kSplits = Spec::kSplits, kStages = Spec::kStages;
constexpr u32 kGroup = Spec::kGroup, kTileHeads = Spec::kTileHeads;
constexpr bool kIsOneStep = Spec::kIsOneStep;
constexpr u32 kRowsPerToken = kGroup * kTileHeads;

struct SmallInputs {
  TokenView<const Stored> query, key, value;
  const Band* bands;       // [B], with kHasBands.
  const int* bias_copies;  // [B]: which copy of the bias an example reads, with kSharesBias.
  Band band;
  Grid<const u8> mask;
  Rule rule;
  int packed_tiles, row_tiles;  // In all, and for one example's key head.
};

// The bits of the first `count` of a tile's rows or columns.
DEVICE u32 first_bits(int count) { return (1u << max(min(count, kWarpRows), 0)) - 1; }

class WarpRows {
 public:
  const int split;
  // The last block may have warps to spare. Their band is empty.
  const bool exists;

  DEVICE WarpRows(const SmallInputs& in, const ScoreArguments& scores, u32 warp)
      : split(warp % kSplits), exists(warp / kSplits < in.packed_tiles), in_(in), scores_(scores) {
    const u32 tile = exists ? warp / kSplits : 0, row_tiles = kIsOneStep ? 1 : in.row_tiles;
    const u32 head = tile / row_tiles * kTileHeads;
    batch_ = head / Spec::kKeyHeads, key_head_ = head % Spec::kKeyHeads;
    first_row_ = tile % row_tiles * kWarpRows;
    band_ = !exists ? Band{} : kHasBands ? in.bands[batch_] : in.band;
#pragma unroll
    for (int half = 0; half < kLiveHalves; ++half) {
      const Corner own = query(lane_row(half));
      at_[half] = {batch_, own.head, min(own.token, in.query.tokens - 1)};
      first_[half] = own.token + band_.low;
      last_[half] = own.token < band_.rows ? min(own.token + band_.high, band_.columns - 1) : -1;
      if (kHasBits) masks_[half] = in.mask.at(batch_, own.head, own.token, 0);
      head_scales_[half] = scores.head_scale(batch_, own.head);
    }
  }

  DEVICE Corner query(u32 row) const {
    row += first_row_;
    return {batch_, int(row / kRowsPerToken), int(key_head_ * kGroup + row % kRowsPerToken)};
  }

  DEVICE Corner key(int step, u32 column) const {
    column += step * kColumns;
    return {batch_, int(column / kTileHeads), int(key_head_ + column % kTileHeads)};
  }

  // Which rows, and which of a step's columns, lie within their arrays.
  DEVICE u32 real_rows() const {
    return exists ? first_bits(in_.query.tokens * kRowsPerToken - first_row_) : 0;
  }

  DEVICE u32 real_columns(int step) const {
    return first_bits(in_.key.tokens * kTileHeads - step * kColumns);
  }

  // The first and the end of the steps that the band leaves.
  DEVICE int2 steps_in_reach() const {
    if (kIsOneStep) return {0, 1};
    const int top = query(0).token, bottom = min(query(kWarpRows - 1).token, band_.rows - 1);
    const int first = max(top + band_.low, 0), end = min(bottom + band_.high + 1, band_.columns);
    if (top > bottom || first >= end) return {};
    return {int(first * kTileHeads / kColumns), ceil_div(end * kTileHeads, kColumns)};
  }

  // Calls `visit(step, slot, kept, seen)` for this warp's steps. `seen` has a bit for each column
  // that some row keeps. Only those are read, so the mask runs a step ahead of the copies. `begin`
  // may start copies of its own.
  template <typename Begin, typename Visit>
  DEVICE void for_each_step(int2 steps, KeySlot (&slots)[kStages], Begin begin, Visit visit) const {
    constexpr int kAhead = (kStages - 1) * kSplits;
    int step = steps.x + split;
    Kept kept = find_kept(step), next = find_kept(step + kAhead);
    begin();
    if (kStages == 2) fetch(step, kept, slots[0]);
#pragma unroll 1
    for (int stage = 0; step < steps.y; step += kSplits, stage ^= kStages - 1) {
      fetch(step + kAhead, next, slots[stage ^ (kStages - 1)]);
      const int later = step + kAhead + kSplits;
      const Kept after = later < steps.y ? find_kept(later) : Kept{{0, 0}};
      wait_for_copies<kStages - 1>(), __syncwarp();
      visit(step, slots[stage], kept, seen_by(kept));
      __syncwarp();
      kept = kStages == 2 ? next : after, next = after;
    }
    commit_copies(), wait_for_copies<0>(), __syncwarp();
  }

  // Multiplies by the run-time scale of entry i's head.
  DEVICE float scaled(float x, int i) const {
    return kHasHeadScales ? __fmul_rn(x, head_scales_[half_of(i)]) : x;
  }

  // The logit of entry i, over ScoreArguments::unit().
  DEVICE Modified modified(float qk, int step, int i) const {
    const Position at = position(step, i);
    Position in_bias = at;
    if (Spec::kSharesBias) in_bias.batch = __ldg(in_.bias_copies + batch_);
    const float bias = kHasBias ? load_bias(scores_.bias, in_bias, in_bias) : 0;
    return scores_.modified(scaled(qk, i), bias, at, {at.query, at.key, at.key - at.query});
  }

 private:
  DEVICE Position position(int step, int i) const {
    Position at = at_[half_of(i)];
    at.key = key(step, lane_column() + column_step(i)).token;
    return at;
  }

  DEVICE Kept find_kept(int step) const {
    Kept kept = {{0, 0}};
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      const int half = half_of(i);
      if (half >= kLiveHalves) continue;
      const Position at = position(step, i);
      bool keeps = first_[half] <= at.key && at.key <= last_[half];
      if (kTileHeads > 1)
        keeps &= key(step, lane_column() + column_step(i)).head == at.head / kGroup;
      if (kHasBits) keeps &= __ldg(masks_[half] + u32(min(at.key, in_.mask.columns - 1))) != 0;
      if (kHasIds) keeps &= in_.rule.shares_segment(at);
      if (kHasMaskMod) keeps = keeps && mask_mod(in_.rule.terms, at);
      kept.bits[half] |= keeps << bit_in_half(i);
    }
    return kept;
  }

  DEVICE static u32 seen_by(Kept kept) {
    const u32 own = kept.bits[0] | kept.bits[1];
    return __reduce_or_sync(kWholeWarp, ((own & 3) | (own & 12) << 6) << lane_column());
  }

  DEVICE void fetch(int step, Kept kept, KeySlot& slot) const {
    if (const u32 seen = seen_by(kept)) {
      const auto corner_of = [&](int column) { return key(step, column); };
      slot.keys.copy(in_.key, corner_of, seen), slot.values.copy(in_.value, corner_of, seen);
    }
    commit_copies();
  }

  const SmallInputs& in_;
  const ScoreArguments& scores_;
  int batch_, key_head_, first_row_;
  Band band_;
  // For each of a thread's two rows.
  Position at_[2];
  int first_[2], last_[2];
  const u8* masks_[2];
  float head_scales_[2];
};
