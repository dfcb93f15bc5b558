// The forward pass on Hopper.
//
// A producer thread loads a task's queries, then the keys and values of each step. The consumers
// run the loop of attention.cuh.
#pragma once

#include "attention.cuh"

struct ForwardArguments {
  TensorMap query, key, value;
  ResultMap out;
  Either<kIsAccurate, TensorMap, const void*> remainder;  // What rounding takes from the output.
  float *lse, *offset;                                    // [B, N, T]
  AllScales scales;
  Schedule schedule;
  int group;
  ScoreArguments scores;
  Variant::BiasMap bias;
};

struct Shared {
  Ring<Task, Variant::kOwnStages> tasks;
  Ring<Step, Variant::kStages> key_ring, value_ring;
  MaskNote<> mask_notes[Variant::kStages];  // These belong to the keys' ring.
  BiasRing<> bias;
  Survivors<> survivors;
  QueryTile queries[Variant::kOwnStages];
  TokenTile<kColumns, kHeadSize> keys[Variant::kStages];
  TokenTile<kColumns, kValueSize> values[Variant::kStages];
  Staging staging[kConsumerWarps];
  static constexpr int kUnusedBytes = kHasStaging ? 0 : sizeof(staging);

  DEVICE void init() {
    tasks.init(), key_ring.init(), value_ring.init(), bias.init(), survivors.init();
  }
};

// Into a slot that has been acquired.
template <typename Note, typename Slot, int kStages>
DEVICE void load(Ring<Note, kStages>& ring, Slot (&slots)[kStages], u32 stage, const Note& note,
                 const TensorMap& map, Corner at, int more_bytes = 0) {
  ring.notes[stage] = note;
  ring.filled[stage].arrive_expecting(sizeof(Slot) + more_bytes);
  slots[stage].load(map, at, ring.filled[stage]);
}

DEVICE void produce(const ForwardArguments& a, Shared& shared) {
  u32 round = 0, turn = 0;
  for_each_task(a.schedule, [&](const Task& task, Walk& walk) {
    if (task.steps == 0) return announce(shared.tasks, round++, task);
    QueryTile::prefetch(a.query, task.corner);
    load(shared.tasks, shared.queries, shared.tasks.acquire(round++), task, a.query, task.corner);
    const int key_head = u32(task.corner.head) / a.group;
#pragma unroll 1
    for (const u32 end = turn + task.steps; turn != end; ++turn) {
      const Step step = walk.next();
      shared.survivors.ask(turn, task.corner, step);
      const Corner at = {key_copy(a.schedule, task.corner.batch), step.column, key_head};
      const u32 stage = shared.key_ring.acquire(turn);
      const int mask_bytes = shared.mask_notes[stage].load(
          a.schedule.masks, task.corner, step, task.corner.head, shared.key_ring.filled[stage]);
      load(shared.key_ring, shared.keys, stage, step, a.key, at, mask_bytes);
      if (kBiasStages > 0) {
        const Position tile = {task.corner.batch, task.corner.head, task.corner.token, step.column};
        shared.bias.load(turn, a.bias, in_bias(a.schedule, a.scores.bias, tile));
      }
      load(shared.value_ring, shared.values, shared.value_ring.acquire(turn), step, a.value, at);
    }
  });
  announce(shared.tasks, round, {{}, -1});
  shared.survivors.end(turn);
}

// One warp's 16 queries of a task, as attention.cuh takes them.
struct Queries : TileMask<false> {
  const ForwardArguments& a;
  Shared& shared;
  const Task& task;
  const int warp;
  const u32 round;

  DEVICE Queries(const ForwardArguments& a, Shared& shared, const Task& task, int warp, u32 round)
      : TileMask(a.schedule, task, warp),
        a(a),
        shared(shared),
        task(task),
        warp(warp),
        round(round) {}

  DEVICE void look_ahead(const Step& step, u32 stage) {
    TileMask::look_ahead(step, shared.mask_notes[stage], task.corner.head);
  }

  DEVICE Kept kept(u32 turn, Step step) const {
    return TileMask::kept(step, shared.mask_notes[turn % Variant::kStages]);
  }

  DEVICE Kept survivors(u32 turn, Step step) const {
    return shared.survivors.take(turn, a.scores.dropout, task.corner, warp, step);
  }

  DEVICE void modify(float (&scores)[kColumns / 2], u32 turn, Step step) const {
    Scores(a.scores, a.schedule, task.corner, warp, step).modify(scores, shared.bias.wait(turn));
    shared.bias.release(turn);
  }

  DEVICE Scales key_scales(Step step) const {
    return Scales(a.scales.query, a.scales.key, a.schedule, task.corner, warp, step);
  }

  DEVICE Scales value_scales(Step step) const {
    return Scales(a.scales.query, a.scales.value, a.schedule, task.corner, warp, step);
  }

  // Once the last product has read their slot.
  DEVICE void free_queries() const {
    if (kFreesRowsEarly) shared.tasks.release(round);
  }

  DEVICE bool never() const { return a.group == 0; }
};

// Their results.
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
      if (lane_column() != 0 || token >= tokens) continue;
      a.lse[first + token] = softmax.log_sum(half);
      a.offset[first + token] = softmax.offset(half);
    }
  }

  DEVICE void store_output() {
    const RowFactors factors = softmax.normalizers(a.scores.survivors_factor());
    send(out, factors, a.out, task, warp, shared.staging, query_tile);
    store_remainder(factors, a.remainder);
  }

  DEVICE void store_remainder(const RowFactors&, const void*) {}

  DEVICE void store_remainder(const RowFactors& factors, const TensorMap& map) {
#pragma unroll
    for (int i = 0; i < kValueSize / 2; i += 2) {
      const float factor = factors.values[half_of(i)];
      const float2 exact = {__fmul_rn(out[i], factor), __fmul_rn(out[i + 1], factor)};
      const float2 rounded = unpack(pack(exact.x, exact.y), Variant::Element{});
      out[i] = exact.x - rounded.x, out[i + 1] = exact.y - rounded.y;
    }
    const RowFactors live = {{1, 1}, {factors.is_live[0], factors.is_live[1]}};
    send(out, live, map, task, warp, shared.staging, query_tile);
  }
};

DEVICE void consume(const ForwardArguments& a, Shared& shared, int warp) {
  for (u32 round = 0, turn = 0;; ++round) {
    const u32 stage = shared.tasks.wait(round);
    const Task task = read_task(shared.tasks.notes[stage]);
    if (task.steps < 0) return;
    Queries queries(a, shared, task, warp, round);
    Rows rows(queries, shared.queries[stage]);
    if (task.steps > 0) {
      rows.attend(turn, task.steps, [&] { rows.store_logsumexp(); });
    } else {
      queries.free_queries();
      rows.store_logsumexp();
    }
    turn += task.steps;
    rows.store_output();
    if (!kFreesRowsEarly) wait_until_stores_have_read(), shared.tasks.release(round);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    flash_forward(const __grid_constant__ ForwardArguments a) {
  run_block<Shared>(a);
}
