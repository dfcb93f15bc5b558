// The forward pass's main loop, for one warp's 16 rows.
//
// Each consumer warpgroup owns 64 rows, and holds their scores and their output in registers. While
// it works out one tile's softmax, the tensor cores multiply the weights of the tile before by its
// values. A kernel's `View` says what the rows are: what they see, and how their scores change.
#pragma once

#include "scores.cuh"
#include "softmax.cuh"

using QueryTile = TokenTile<kRows, kHeadSize>;

template <typename View>
struct Attention {
  using Own = OwnRows<kHeadSize, Variant::kHeld>;

  View& view;
  Own queries;
  OnlineSoftmax softmax;
  float out[kValueSize / 2] = {};

  DEVICE Attention(View& view, const QueryTile& tile, int warp)
      : view(view), queries(tile, warp), softmax(view.a.scores.unit()) {}

  // Over at least one step. The softmax is ready for `meanwhile`, and the output only afterwards.
  template <typename Meanwhile>
  DEVICE void attend(u32 turn, int steps, Meanwhile meanwhile) {
    float scores[kColumns / 2];
    Left weights;
    queries.hold();
    Step step = start_scores(scores, turn);
    const Scales of_first_values = view.value_scales(step);
    weigh<0>(scores, turn, step, view.key_scales(step));
    if (Own::kIsAllHeld) view.free_queries();
    weights.round(scores, of_first_values);
#pragma unroll 1
    for (const u32 last = turn + steps - 1; turn != last; ++turn) {
      const Step next = start_scores(scores, turn + 1);
      const Scales of_scores = view.key_scales(next), of_values = view.value_scales(next);
      start_output(weights, turn, step);
      weigh<1>(scores, turn + 1, step = next, of_scores);
      finish_output(weights, turn);
      weights.round(scores, of_values);
      softmax.rescale(out);
    }
    queries.let_go(view.never());
    if (!Own::kIsAllHeld) view.free_queries();
    start_output(weights, turn, step);
    meanwhile();
    finish_output(weights, turn);
  }

 private:
  DEVICE Step start_scores(float (&scores)[kColumns / 2], u32 turn) {
    const u32 stage = view.shared.key_ring.wait(turn);
    view.look_ahead(view.shared.key_ring.notes[stage], stage);
    mma_fence();
    queries.start_product(scores, view.shared.keys[stage]);
    return view.shared.key_ring.notes[stage];
  }

  // Waits for the scores, and turns them into weights.
  template <int kStillRunning>
  DEVICE void weigh(float (&scores)[kColumns / 2], u32 turn, Step step, const Scales& of_scores) {
    const bool is_full = view.is_full(step);
    const Kept kept = is_full ? Kept{} : view.kept(turn, step);
    const Kept survivors = view.survivors(turn, step);
    mma_wait<kStillRunning>();
    pin(scores);
    view.shared.key_ring.release(turn);
    of_scores.apply(scores);
    view.modify(scores, turn, step);
    if (!is_full) {
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) scores[i] = kept(i) ? scores[i] : -infinity();
    }
    softmax.absorb(scores);
    drop(scores, survivors);
    pin(scores);
  }

  DEVICE void start_output(Left& weights, u32 turn, Step step) {
    auto& values = view.shared.values[view.shared.value_ring.wait(turn)];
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
    view.shared.value_ring.release(turn);
  }
};
