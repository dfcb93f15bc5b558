// The forward kernel, as both families run it around a main loop: arguments, masks and epilogue.
//
// A task is a stationary tile of queries of one head, with 16 rows for each consumer warp. K and V
// stream past it. In shared memory, the ring `tasks` guards the slots of Q, and the main loop's
// `rings` guard those of K and V.
#pragma once
#include "common/operands.cuh"
#include "common/softmax.cuh"
#include "epilogue/remainder.cuh"
#include "epilogue/store.cuh"
#include "mask/block_mask.cuh"
#include "mask/tile_mask.cuh"
#include "passes/main_loop.cuh"
#include "scheduler/schedule.cuh"
#include "score/bias.cuh"
#include "score/dropout.cuh"
#include "score/scores.cuh"

#ifdef FMHA_BY_QUERY
#include "by_query/loader.cuh"
using ForwardSchedule = ListSchedule;
#else
using KeyMap = TensorMap;
using ValueMap = TensorMap;
using ForwardSchedule = Schedule;
#endif

struct ForwardArguments {
  TensorMap query;
  KeyMap key;
  ValueMap value;
  ResultMap out;
  Remainders remainders;
  float *lse, *offset;  // [B, N, T]
  AllScales scales;
  Grid<const float> key_units;  // [B, K, 1, 1]: the scales of fp8 keys.
  ForwardSchedule schedule;
  int group;
  int first_column;  // Of V. Values above 512 take two launches.
  ScoreArguments scores;
  BiasMap bias;
};

struct Shared {
  Ring<Task, Spec::kStationaryStages> tasks;
  Rings rings;
  MaskNote<> mask_notes[Spec::kStages];  // These arrive with a step's first load.
  BiasRing<> bias;
  Survivors<> survivors;
  QueryTile queries[Spec::kStationaryStages];
  Slots slots;
  Staging staging[kConsumerWarps + kFollowerWarps];
  static constexpr int kUnusedBytes = kHasStaging ? 0 : sizeof(staging);

  DEVICE void init() {
    tasks.init(kConsumerWarps + kFollowerWarps);
    rings.init(Spec::kGathers ? kProducerWarps : 1), bias.init(), survivors.init();
  }
};

// One warp's 16 queries of a task, as the main loop's View.
struct Queries : TileMask<false> {
  const ForwardArguments& a;
  Shared& shared;
  const Task& task;
  const int warp;
  const u32 task_index;

  DEVICE Queries(const ForwardArguments& a, Shared& shared, const Task& task, int warp,
                 u32 task_index)
      : TileMask(a.schedule, task, warp),
        a(a),
        shared(shared),
        task(task),
        warp(warp),
        task_index(task_index) {}

  DEVICE void look_ahead(const Step& step, u32 stage) {
    TileMask::look_ahead(step, shared.mask_notes[stage], task.corner.head);
  }

  DEVICE Kept kept(u32 pipe_index, Step step) const {
    return TileMask::kept(step, shared.mask_notes[pipe_index % Spec::kStages]);
  }

  DEVICE Kept survivors(u32 pipe_index, Step step) const {
    return shared.survivors.take(pipe_index, a.scores.dropout, task.corner, warp, step);
  }

  DEVICE void modify(float (&scores)[kColumns / 2], u32 pipe_index, Step step) const {
    Scores(a.scores, a.schedule, task.corner, warp, step)
        .modify(scores, shared.bias.wait(pipe_index));
    shared.bias.release(pipe_index);
  }

  DEVICE void weigh(float (&)[kColumns / 2], OnlineSoftmax&) const {}

  DEVICE Scales key_scales(Step step) const {
    return Scales(a.scales.query, a.scales.key, a.schedule, task.corner, warp, step);
  }

  DEVICE Scales value_scales(Step step) const {
    return Scales(a.scales.query, a.scales.value, a.schedule, task.corner, warp, step);
  }

  DEVICE float key_unit() const {
    const int key_head = u32(task.corner.head) / a.group;
    return __ldg(a.key_units.at(task.corner.batch, key_head, 0, 0));
  }

  // Releases the slot of Q, once the last QK GEMM has read it.
  DEVICE void free_queries() const {
    if (kFreesStationaryEarly) shared.tasks.release(task_index);
  }

  DEVICE bool never() const { return a.group == 0; }
};

// The main loop's state for those queries, with the epilogue.
struct Rows : Attention<Queries> {
  const ForwardArguments& a;
  Shared& shared;
  const Task& task;
  const QueryTile& query_tile;
  const int warp;

  DEVICE Rows(Queries& view, const QueryTile& tile)
      : Attention(view, tile, view.warp),
        a(view.a),
        shared(view.shared),
        task(view.task),
        query_tile(tile),
        warp(view.warp) {}

  DEVICE void store_logsumexp() {
    const int tokens = a.schedule.band.rows;
    const u64 first = u64(task.corner.batch * a.schedule.heads + task.corner.head) * tokens;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = view.row(half);
      softmax.finish(half, !kHasIds && view.is_padding(token));
      if (lane_column() != 0 || token >= tokens || is_follower()) continue;
      a.lse[first + token] = softmax.log_sum(half);
      a.offset[first + token] = softmax.offset(half);
    }
  }

  DEVICE void store_output() {
    const RowFactors factors = softmax.normalizers(a.scores.survivors_factor());
    const int column = kFollowerWarps ? a.first_column + is_follower() * kOutColumns : 0;
    const Staging* const staging = shared.staging + is_follower() * kConsumerWarps;
    send(out, factors, a.out, task, warp, staging, query_tile, column);
    const Corner first = corner_of(task, warp);
    const auto of_row = [&](int row) { return Corner{first.batch, first.token + row, first.head}; };
    if (kKeepsRemainder) a.remainders.store(out, factors, of_row, column);
  }
};
