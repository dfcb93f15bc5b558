// The sparse forward kernel, as both families run it around the dense main loop.
//
// A task is a tile of gathered queries that all chose one block, and its steps are that block's
// keys. Each row gives a partial result, and sparse/merge.cuh joins those of a query. Going by
// queries instead would read a whole block for each query, and be bound by the L2 cache.
#pragma once
#include "passes/main_loop.cuh"
#include "score/bias.cuh"
#include "score/scores.cuh"
#include "sparse/gather.cuh"
#include "sparse/masks.cuh"
#include "sparse/merge.cuh"
#include "sparse/partials.cuh"
#include "sparse/runs.cuh"

struct SparseForwardArguments {
  GatherMap query;
  TensorMap key, value;
  Partials partials;
  RunSchedule schedule;
  ScoreArguments scores;
  BiasMap bias;
};

struct Shared : RunSlots {
  Ring<RunTask, Spec::kStationaryStages> tasks;
  Rings rings;
  BiasRing<> bias;
  u32 places[Spec::kStationaryStages][kIsPortable ? 1 : kRows];  // Of each gathered row's entry.
  QueryTile queries[Spec::kStationaryStages];
  Slots slots;
  static constexpr int kUnusedBytes = 0;

  DEVICE void init() { tasks.init(kConsumerWarps, kGatheringWarps), rings.init(1); }
};

DEVICE void gather_queries(const SparseForwardArguments& a, QueryTile& tile, int batch,
                           const OwnRows& rows, Barrier& done) {
  rows.for_each([&](int first, int index) { gather(tile, a.query, batch, first, index, done); });
}

// One warp's 16 queries of a task, as the main loop's View.
struct Queries : GatheredRowsMask {
  const SparseForwardArguments& a;
  Shared& shared;
  const u32 task_index;

  DEVICE Queries(const SparseForwardArguments& a, Shared& shared, const RunTask& task, int warp,
                 u32 task_index, const u32* places)
      : GatheredRowsMask(a.schedule, task, warp, places),
        a(a),
        shared(shared),
        task_index(task_index) {}

  DEVICE Kept kept(u32, Step step) const { return GatheredRowsMask::kept(step); }
  DEVICE Kept survivors(u32, Step) const { return {}; }

  DEVICE void modify(float (&scores)[kColumns / 2], u32, Step) const {
    // This follows the QK GEMM at once, and so gives the next load more time than `free_queries`.
    if (kKeyTiles == 1) shared.tasks.release(task_index);
#pragma unroll
    for (float& x : scores) x = a.scores.hook(x).value;
  }

  DEVICE void weigh(float (&)[kColumns / 2], OnlineSoftmax&) const {}
  DEVICE Scales key_scales(Step) const { return {}; }
  DEVICE Scales value_scales(Step) const { return {}; }
  DEVICE void free_queries() const {
    if (kKeyTiles > 1) shared.tasks.release(task_index);
  }
  DEVICE bool never() const { return a.schedule.pieces_in_all == 0; }
};

// The main loop's state for those queries, with the epilogue.
struct Rows : Attention<Queries> {
  using Attention::Attention;

  DEVICE void store_stats() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      softmax.finish(half, false);
      if (lane_column() != 0 || view.rows[half].token < 0) continue;
      view.a.partials.stats[view.rows[half].partial] = {softmax.offset(half), softmax.total(half)};
    }
  }

  DEVICE void store_output() const {
    const RowFactors factors = softmax.normalizers(1);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!factors.is_live[half]) continue;
      view.a.partials.store(view.rows[half].partial,
                            PartialWords::of(out, half, factors.values[half]));
    }
  }
};
