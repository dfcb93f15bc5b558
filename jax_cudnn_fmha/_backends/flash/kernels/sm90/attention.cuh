// The forward pass's main loop, for one warp's 16 rows.
//
// Each consumer warpgroup owns 64 rows, and holds their scores and their output in registers. While
// it works out one tile's softmax, the tensor cores multiply the weights of the tile before by its
// values. A kernel's `View` says what the rows are: what they see, and how their scores change.
#pragma once

#include "common/softmax.cuh"
#include "score/scores.cuh"
#include "sm90/fp8.cuh"

using QueryTile = TokenTile<kRows, kHeadSize>;

// Those of the output that a warp holds.
constexpr int kOutColumns = kValueSize;
constexpr int kLoads = 2;

// A slot holds all of a step's keys, or all of its values.
struct Rings {
  Ring<Step, Spec::kStages> keys, values;

  DEVICE void init(int writers) {
    keys.init(kConsumerWarps, writers), values.init(kConsumerWarps, writers);
  }
};

struct Slots {
  TokenTile<kColumns, kHeadSize / (1 + kIsFp8), Spec::kInterleaves> keys[Spec::kStages];
  TokenTile<kColumns, kValueSize, Spec::kInterleaves> values[Spec::kStages];

  // Calls `visit(ring, slots, load)` for one of a step's kLoads.
  template <typename Visit>
  DEVICE void with_load(Rings& rings, u32 turn, int index, Visit visit) {
    if (index == 0) {
      visit(rings.keys, keys, Load{turn, false, 0, 0});
    } else {
      visit(rings.values, values, Load{turn, true, 0, 1});
    }
  }
};

template <typename View>
struct Attention {
  using Own = Either<kIsFp8, RoundedRows, OwnRows<kHeadSize, Spec::kHeld>>;

  View& view;
  Own queries;
  OnlineSoftmax softmax;
  float out[kOutColumns / 2] = {};

  DEVICE Attention(View& view, const QueryTile& tile, int warp)
      : view(view), queries(tile, warp), softmax(view.a.scores.unit()) {}

  // Over at least one step. The softmax is ready for `meanwhile`, and the output only afterwards.
  template <typename Meanwhile>
  DEVICE void attend(u32 turn, int steps, Meanwhile meanwhile) {
    float scores[kColumns / 2];
    Left weights;
    ParkedSums<kOutColumns / 2> parked;
    Parking parking;
    queries.hold();
    if constexpr (kIsFp8) softmax.scale_units(view.key_unit(), queries);
    Step step = start_scores(scores, turn);
    const Scales of_first_values = view.value_scales(step);
    Kept survivors = weigh<0>(scores, turn, step, view.key_scales(step));
    if (Own::kIsAllHeld) view.free_queries();
    weights.round(scores, of_first_values);
    // A test for parking inside the inner loop would slow that down.
#pragma unroll 1
    for (const u32 last = turn + steps - 1;; parking.park(out, parked)) {
      const u32 stop = kParks ? turn + min(last - turn, u32{kParkSteps}) : last;
#pragma unroll 1
      for (; turn != stop; ++turn) {
        const Step next = start_scores(scores, turn + 1);
        const Scales of_scores = view.key_scales(next), of_values = view.value_scales(next);
        start_output(weights, survivors, turn, step);
        survivors = weigh<1>(scores, turn + 1, step = next, of_scores);
        finish_output(weights, turn);
        weights.round(scores, of_values);
        softmax.rescale(out);
        parking.decay(softmax.decay());
      }
      if (!kParks || turn == last) break;
    }
    queries.let_go(view.never());
    if (!Own::kIsAllHeld) view.free_queries();
    start_output(weights, survivors, turn, step);
    meanwhile();
    finish_output(weights, turn);
    parking.finish(out, parked);
  }

 private:
  DEVICE Step start_scores(float (&scores)[kColumns / 2], u32 turn) {
    const u32 stage = view.shared.rings.keys.wait(turn);
    view.look_ahead(view.shared.rings.keys.notes[stage], stage);
    mma_fence();
    queries.start_product(scores, view.shared.slots.keys[stage]);
    return view.shared.rings.keys.notes[stage];
  }

  // Waits for the scores, and turns them into weights. Returns those that survive dropout.
  template <int kStillRunning>
  DEVICE Kept weigh(float (&scores)[kColumns / 2], u32 turn, Step step, const Scales& of_scores) {
    const bool is_full = view.is_full(step);
    const Kept kept = is_full ? Kept{} : view.kept(turn, step);
    const Kept survivors = view.survivors(turn, step);
    mma_wait<kStillRunning>();
    pin(scores);
    view.shared.rings.keys.release(turn);
    of_scores.apply(scores);
    view.modify(scores, turn, step);
    if (!is_full) hide(scores, kept);
    softmax.absorb(scores);
    pin(scores);
    return survivors;
  }

  // The work on the weights comes here, where the tensor cores have the next scores to do.
  DEVICE void start_output(Left& weights, Kept survivors, u32 turn, Step step) {
    softmax.add_rounded(weights.pairs);
    drop(weights, survivors);
    auto& values = view.shared.slots.values[view.shared.rings.values.wait(turn)];
    if (view.has_padding(step)) {
      clear_rows(threadIdx.x % 128, view.is_padding(step, threadIdx.x % 128), values);
    }
    pin(out), weights.pin_registers();
    mma_fence();
    weights.start_adding(out, values);
    mma_commit();
  }

  DEVICE void finish_output(Left& weights, u32 turn) {
    mma_wait<0>();
    pin(out), weights.pin_registers();
    view.shared.rings.values.release(turn);
  }
};
