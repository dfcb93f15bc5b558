// The loop of the portable backward kernels. passes/gradients.cuh has the algorithm.
//
// Shared memory holds the stationary tile and two slots of streamed tiles. If the launch sums dQ,
// the warps exchange dS there too, and each adds its share of dQ with atomics from registers.
#pragma once
#include "passes/backward_rows.cuh"
#include "sm80/block.cuh"

// The dS of two steps, side by side, with the keys as rows.
using Exchange = Tile<kRows, 2 * kColumns>;
// Once registers hold all of the stationary V, the exchange can take its shared memory.
constexpr bool kReusesValues =
    16 * Spec::kHeldValues == kValueSize && sizeof(Exchange) <= sizeof(Tokens<kRows>::vo);

struct Shared : SharedStart {
  Ring<StepNote, 2> steps;
  BiasRing<> bias;
  Survivors<> survivors;
  Tokens<kRows> stationary;
  Tokens<kColumns> streamed[2];
  Exchange spare;
  static constexpr int kUnusedBytes = kSumsDq && !kReusesValues ? 0 : sizeof(spare);

  DEVICE Exchange& exchange() {
    return kReusesValues ? reinterpret_cast<Exchange&>(stationary.vo) : spare;
  }
};

struct Rows : BackwardRows<Shared> {
  QueryPlace place;  // Of the last step.

  // One warpgroup adds the last step's dQ first, and the other last. So each computes P and dS
  // while the other's GEMMs run.
  template <typename LoadNext>
  DEVICE void step(u32 pipe_index, LoadNext load_next) {
    const StepNote& note = shared.steps.notes[pipe_index % 2];
    const bool lags = kSumsDq && pipe_index > 0;
    if (lags && warp < 4) add_d_query(pipe_index - 1);
    load_next();
    if (!kSumsDq && __all_sync(kWholeWarp, mask.is_empty(note.step))) return;
    LeftOperand probs, d_scores;
    compute_p_and_ds(shared.streamed[pipe_index % 2], note, pipe_index, probs, d_scores);
    if (kSumsDq) exchange(d_scores.pairs, pipe_index);
    accumulate(shared.streamed[pipe_index % 2], probs, d_scores);
    if (lags && warp >= 4) add_d_query(pipe_index - 1);
    place = place_of(note);
  }

  DEVICE void exchange(const u32 (&d_scores)[kColumns / 4], u32 pipe_index) const {
    const u32 row = warp * kWarpRows + lane_row(0);
    const u32 origin =
        shared.exchange().eight(row, pipe_index % 2 * kColumns / 8) + 2 * lane_column();
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      store_shared_word((origin ^ i / 2 * 16) + i % 2 * 8 * kRowBytes, d_scores[i]);
    }
  }

  // Adds a warp's share of dS K to the sums. All warps must have written that step's dS.
  DEVICE void add_d_query(u32 pipe_index) const {
    const Share share(warp);
    float sums[kShareColumns / 2];
#pragma unroll
    for (int k = 0; k < kRows / 16; ++k) {
      u32 left[4];
      shared.exchange().rows(k, pipe_index % 2 * kColumns + share.row).load<true>(left, 0, 0);
      mma(sums, left, stationary.qk.rows(k, share.column), k > 0);
    }
    add_share(sums, place);
  }

  // Runs a task of at least one step, whose stationary tile is on its way. `load(pipe_index)`
  // starts a step's loads.
  template <typename Load>
  DEVICE void run(Load load) {
    ParkedSums<kHeadSize / 2> parked_qk;
    ParkedSums<kValueSize / 2> parked_values;
    for_each_step(
        task.steps, load, [&] { begin(); },
        [&](u32 pipe_index, auto load_next) {
          step(pipe_index, load_next), park(parked_qk, parked_values);
        });
    unpark(parked_qk, parked_values);
    if (kSumsDq) add_d_query(task.steps - 1), __syncthreads();
  }
};
