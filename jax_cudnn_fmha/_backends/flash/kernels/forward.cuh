// The forward pass on Hopper.
//
// A producer thread loads a task's queries, then the keys and values of each step. Each consumer
// warpgroup owns 64 queries, and holds their scores and their output in registers. While it works
// out one tile's softmax, the tensor cores multiply the weights of the tile before by its values.
#pragma once

#include "scores.cuh"
#include "softmax.cuh"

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

using QueryTile = TokenTile<kRows, kHeadSize>;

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

// One warp's share of a task.
struct Rows {
  using Queries = OwnRows<kHeadSize, Variant::kHeld>;

  const ForwardArguments& a;
  Shared& shared;
  const Task& task;
  const QueryTile& query_tile;
  const int warp;

  TileMask<false> mask{a.schedule, task, warp};
  Queries queries{query_tile, warp};
  OnlineSoftmax softmax{a.scores.unit()};
  float out[kValueSize / 2] = {};

  DEVICE Step start_scores(float (&scores)[kColumns / 2], u32 turn) {
    const u32 stage = shared.key_ring.wait(turn);
    mask.look_ahead(shared.key_ring.notes[stage], shared.mask_notes[stage], task.corner.head);
    mma_fence();
    queries.start_product(scores, shared.keys[stage]);
    return shared.key_ring.notes[stage];
  }

  DEVICE Scales scales(const TokenScales& of_keys, Step step) const {
    return Scales(a.scales.query, of_keys, a.schedule, task.corner, warp, step);
  }

  // Waits for the scores, and turns them into weights.
  template <int kStillRunning>
  DEVICE void weigh(float (&scores)[kColumns / 2], u32 turn, Step step, const Scales& of_scores) {
    const bool is_full = mask.is_full(step);
    const Kept kept =
        is_full ? Kept{} : mask.kept(step, shared.mask_notes[turn % Variant::kStages]);
    const Scores tile(a.scores, a.schedule, task.corner, warp, step);
    const Kept survivors = shared.survivors.take(turn, a.scores.dropout, task.corner, warp, step);
    mma_wait<kStillRunning>();
    pin(scores);
    shared.key_ring.release(turn);
    of_scores.apply(scores);
    tile.modify(scores, shared.bias.wait(turn));
    shared.bias.release(turn);
    if (!is_full) {
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) scores[i] = kept(i) ? scores[i] : -infinity();
    }
    softmax.absorb(scores);
    drop(scores, survivors);
    pin(scores);
  }

  DEVICE void start_output(Left& weights, u32 turn, Step step) {
    auto& values = shared.values[shared.value_ring.wait(turn)];
    if (mask.has_padding(step)) {
      clear_rows(threadIdx.x % 128, mask.is_padding(step, threadIdx.x % 128), values);
    }
    pin(out), weights.pin_registers();
    mma_fence();
    weights.start_adding(out, values);
    mma_commit();
  }

  DEVICE void finish_output(Left& weights, u32 turn) {
    mma_wait<0>();
    pin(out), weights.pin_registers();
    shared.value_ring.release(turn);
  }

  // The queries' slot is free once the last product has read it.
  DEVICE void attend(u32 round, u32 turn) {
    float scores[kColumns / 2];
    Left weights;
    queries.hold();
    Step step = start_scores(scores, turn);
    const Scales of_first_values = scales(a.scales.value, step);
    weigh<0>(scores, turn, step, scales(a.scales.key, step));
    if (kFreesRowsEarly && Queries::kIsAllHeld) shared.tasks.release(round);
    weights.round(scores, of_first_values);
#pragma unroll 1
    for (const u32 last = turn + task.steps - 1; turn != last; ++turn) {
      const Step next = start_scores(scores, turn + 1);
      const Scales of_scores = scales(a.scales.key, next), of_values = scales(a.scales.value, next);
      start_output(weights, turn, step);
      weigh<1>(scores, turn + 1, step = next, of_scores);
      finish_output(weights, turn);
      weights.round(scores, of_values);
      softmax.rescale(out);
    }
    queries.let_go(a.group == 0);
    if (kFreesRowsEarly && !Queries::kIsAllHeld) shared.tasks.release(round);
    start_output(weights, turn, step);
    store_logsumexp();
    finish_output(weights, turn);
  }

  DEVICE void store_logsumexp() {
    const int tokens = a.schedule.band.rows;
    const u64 first = u64(task.corner.batch * a.schedule.heads + task.corner.head) * tokens;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = mask.row(half);
      softmax.finish(half, !kHasIds && mask.is_padding(token));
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
    Rows rows{a, shared, task, shared.queries[stage], warp};
    if (task.steps > 0) {
      rows.attend(round, turn);
    } else {
      if (kFreesRowsEarly) shared.tasks.release(round);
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
