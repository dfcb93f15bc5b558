// The portable main loop of the forward pass, with the names of sm90/attention.cuh.
//
// Keys and values take turns. As soon as one slot has been read, it gets its next load, so even a
// single stage overlaps loads with products. A `Source` starts those loads, step by step.
#pragma once

#include "common/softmax.cuh"
#include "score/scores.cuh"
#include "sm80/block.cuh"

using QueryTile = TokenTile<kRows, kHeadSize>;

constexpr int kOutColumns = kValueSize, kStages = Spec::kStages;
static_assert(kStrips == 1 || !(kIsSplit || kSplitsP));

struct Rings {
  Step steps[kStages];

  DEVICE void init(int) {}
};

struct Slots {
  TokenTile<kColumns, kHeadSize> keys[kStages];
  TokenTile<kColumns, kValueSize> values[kStages];
};

// Of one strip of 16 rows.
template <typename View>
struct Attention {
  View& view;
  const QueryTile& tile;
  const int strip;
  OwnRows<kHeadSize, Spec::kHeld> queries{tile, strip};
  OnlineSoftmax softmax{view.a.scores.unit()};
  float out[kOutColumns / 2] = {};
  // Of the step at hand.
  float scores[kColumns / 2];
  Left weights;

  DEVICE Attention(View& view, const QueryTile& tile, int strip)
      : view(view), tile(tile), strip(strip) {}

  DEVICE void weigh(u32 turn, Step step) {
    const bool is_full = view.is_full(step);
    view.key_scales(step).apply(scores);
    view.modify(scores, turn, step);
    if (!is_full) hide(scores, view.kept(turn, step));
    softmax.absorb(scores);
    weights.round(scores, view.value_scales(step));
    softmax.add_rounded(weights.pairs);
    drop(weights, view.survivors(turn, step));
    softmax.rescale(out);
  }
};

// The strips of a warp. With only one, both are the same.
template <typename View>
struct Strips {
  Attention<View>&first, &second;

  DEVICE Attention<View>& strip(int i) { return i == 0 ? first : second; }

  // Over at least one step. The queries' load has been started.
  template <typename Source>
  DEVICE void attend(Source source, int steps) {
    constexpr int kUnderWay = 2 * kStages - 2;
    const View& view = first.view;
    Slots& slots = view.shared.slots;
    const auto load_keys = [&](u32 turn) {
      if (turn < steps) view.shared.rings.steps[turn % kStages] = source.load_keys(turn % kStages);
      commit_copies();
    };
    const auto load_values = [&](u32 turn) {
      if (turn < steps) source.load_values(turn % kStages);
      commit_copies();
    };
    const auto await = [&](auto& slot) {
      wait_for_copies<kUnderWay>(), source.finish(slot), __syncthreads();
    };
    ParkedSums<kOutColumns / 2> parked[kStrips];
    Parking parkings[kStrips];
    load_keys(0);
#pragma unroll 1
    for (int i = 1; i < kStages; ++i) load_values(i - 1), load_keys(i);
    await_copies<kUnderWay>();
    first.queries.hold();
#pragma unroll 1
    for (u32 turn = 0; turn < steps; ++turn) {
      const u32 stage = turn % kStages;
      await(slots.keys[stage]);
      load_values(turn + kStages - 1);
      const Step step = view.shared.rings.steps[stage];
      const bool is_seen = !__all_sync(kWholeWarp, view.is_empty(step));
      if (is_seen) weigh(slots.keys[stage], turn, step);
      await(slots.values[stage]);
      load_keys(turn + kStages);
      if (view.has_padding(step)) {
        clear_rows(threadIdx.x % 128, view.is_padding(step, threadIdx.x % 128),
                   slots.values[stage]);
      }
      if (is_seen) add(slots.values[stage]);
#pragma unroll
      for (int i = 0; i < kStrips * kParks; ++i) {
        if (is_seen) parkings[i].decay(strip(i).softmax.decay());
        if ((turn + 1) % max(kParkSteps, 1) == 0) parkings[i].park(strip(i).out, parked[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kStrips; ++i) parkings[i].finish(strip(i).out, parked[i]);
    __syncthreads();
  }

  template <typename Keys>
  DEVICE void weigh(const Keys& keys, u32 turn, Step step) {
    first.view.look_ahead(step, turn % kStages);
    if constexpr (kStrips == 1) {
      first.queries.start_product(first.scores, keys);
    } else {
      second.view.look_ahead(step, turn % kStages);
#pragma unroll
      for (int k = 0; k < kHeadSize / 16; ++k) {
        const Operand<false> own = first.tile.columns(k, first.strip * kWarpRows);
        u32 upper[4], lower[4];
        own.load<true>(upper, 0, 0), own.load<true>(lower, kWarpRows, 0);
        mma_strips<kColumns / 2, 2>({first.scores, second.scores}, {upper, lower}, keys.columns(k),
                                    k > 0);
      }
      second.weigh(turn, step);
    }
    first.weigh(turn, step);
  }

  template <typename Values>
  DEVICE void add(const Values& values) {
    if constexpr (kStrips == 1) {
      first.weights.start_adding(first.out, values);
    } else {
#pragma unroll
      for (int k = 0; k < kColumns / 16; ++k) {
        mma_strips<kOutColumns / 2, 2>({first.out, second.out},
                                       {first.weights.pairs + 4 * k, second.weights.pairs + 4 * k},
                                       values.rows(k), true);
      }
    }
  }
};
