// The backward pass on Hopper.
#pragma once

#include "passes/backward.cuh"
#include "sm90/block.cuh"
#include "sm90/dq_semaphore.cuh"

struct Shared {
  Ring<Passing, Spec::kStages> steps;
  Ring<Task, Spec::kStationaryStages> tasks;
  Exchange exchange;
  Handover handovers[2];
  BiasRing<> bias;
  Survivors<> survivors;
  Tokens<kRows> own[Spec::kStationaryStages];
  Tokens<kColumns> passing[Spec::kStages];
  Staging staging[kConsumerWarps];
  Exchange::Tiles d_scores;
  Ones ones;
  static constexpr int kUnusedBytes = (kHasStaging ? 0 : sizeof(staging)) +
                                      (kSumsDq ? 0 : sizeof(d_scores)) +
                                      (kSumsDq && kIsAccurate ? 0 : sizeof(ones));

  DEVICE void init() {
    steps.init(), tasks.init(kConsumerWarps + kAdderWarps), exchange.init(), bias.init(),
        survivors.init();
    for (int i = 0; i < kAdderWarps; ++i) handovers[i].init();
    if (kSumsDq && kIsAccurate) ones.init();
  }
};

DEVICE void load_own(const BackwardArguments& a, Shared& shared, u32 round, const Task& task,
                     Corner at) {
  const u32 stage = shared.tasks.acquire(round);
  Tokens<kRows>& own = shared.own[stage];
  Barrier& done = shared.tasks.filled[stage];
  shared.tasks.notes[stage] = task;
  done.arrive_expecting(kGivesQk ? sizeof(own) : sizeof(own.qk));
  own.qk.load(a.own.qk, at, done);
  if (kGivesQk) own.vo.load(a.own.vo, at, done);
}

DEVICE void produce(const BackwardArguments& a, Shared& shared) {
  u32 round = 0, turn = 0;
  for_each_task(a.schedule, [&](Task task, Walk& walk) {
    if (task.steps == 0) return announce(shared.tasks, round++, task);
    Passers passers(a, task, walk);
    shared.own[0].qk.prefetch(a.own.qk, passers.own);
    if (kGivesQk) shared.own[0].vo.prefetch(a.own.vo, passers.own);
    passers.load(shared, turn++, true);
    // Only now, since the consumers may still be using this slot.
    load_own(a, shared, round++, task, passers.own);
#pragma unroll 1
    for (const u32 end = turn + task.steps - 1; turn != end; ++turn)
      passers.load(shared, turn, false);
  });
  announce(shared.tasks, round, {{}, -1});
  shared.survivors.end(turn);
}

DEVICE void add_in_turns(const BackwardArguments& a, Shared& shared, int warpgroup) {
  for (u32 round = 0, turn = 0;; ++round) {
    const Task task = read_task(shared.tasks.notes[shared.tasks.wait(round)]);
    shared.tasks.release(round);
    if (task.steps < 0) return;
    const auto [batch, key, head] = task.corner;
    // Each tile of keys starts from the last query.
    const u32 first_head = in_workspace(a, {batch, 0, head * a.schedule.members});
#pragma unroll 1
    for (u32 i = 0; i < task.steps; ++i) {
      const u32 place =
          first_head + (i % a.schedule.members + 1) * a.query_tiles - 1 - i / a.schedule.members;
      shared.handovers[warpgroup].add(turn++, a.sums[place].warps + 4 * warpgroup,
                                      shared.staging + 4 * warpgroup,
                                      a.stats[place].turns + warpgroup, u32(key) / kRows);
    }
  }
}

struct Rows : BackwardRows<Shared> {
  DEVICE void start_d_query(QueryShare& share, u32 turn) const {
    shared.exchange.start_product(share, shared.d_scores, turn, own.qk, shared.ones, warp / 4);
  }

  DEVICE void add_d_query(QueryShare& share, u32 turn, u32 in_workspace) const {
    pin(share.d_query);
    if (kUsesSemaphore)
      return shared.handovers[warp / 4].give(turn, share.d_query, shared.staging[warp]);
    add_sums(a.sums[in_workspace].warps + warp, share.d_query, shared.staging[warp]);
    if (!kIsAccurate) return;
    pin(share.row_sums);
    const int half = lane_index() % 4, row = Share(warp).row + lane_row(half);
    if (half >= 2) return;
    add_atomically(a.row_sums + u64{in_workspace} * kQueries + row,
                   half ? share.row_sums[2] : share.row_sums[0]);
  }

  // With kLags, also adds dQ of the step before at `place`. Leaves this step's place there.
  template <bool kLags>
  DEVICE void step(u32 turn, u32& place) {
    const u32 stage = shared.steps.wait(turn);
    Tokens<kColumns>& passing = shared.passing[stage];
    const Passing& note = shared.steps.notes[stage];
    if (!kSumsDq && __all_sync(kWholeWarp, mask.is_empty(note.step))) {
      shared.bias.wait(turn), shared.bias.release(turn);
      shared.survivors.take(turn, a.scores.dropout, task.corner, warp, note.step);
      return shared.steps.release(turn);
    }
    Left weights, d_scores;
    QueryShare d_query;
    find_factors(passing, note, turn, weights, d_scores);

    const auto pin_operands = [&] {
      if (kGivesValues) weights.pin_registers(), pin(d_value);
      if (kGivesQk) d_scores.pin_registers(), pin(d_qk);
    };
    pin_operands();
    kLags ? start_d_query(d_query, turn - 1) : mma_fence();
    start_adding(passing, weights, d_scores);
    if (kSumsDq) shared.exchange.write(shared.d_scores, turn, warp, d_scores.pairs);
    if (kLags) mma_wait<1>(), add_d_query(d_query, turn - 1, place);
    place = note.in_workspace;
    mma_wait<0>();
    pin_operands();
    shared.steps.release(turn);
  }
};

DEVICE void consume(const BackwardArguments& a, Shared& shared, int warp) {
  for (u32 round = 0, turn = 0;; ++round) {
    const u32 stage = shared.tasks.wait(round);
    const Task task = read_task(shared.tasks.notes[stage]);
    if (task.steps < 0) return;
    Rows rows{{a, shared, task, shared.own[stage], warp}};
    if (task.steps > 0) {
      const u32 end = turn + task.steps;
      u32 place;
      ParkedSums<kHeadSize / 2> parked_qk;
      ParkedSums<kValueSize / 2> parked_values;
      rows.begin();
      if (kSumsDq) rows.step<false>(turn++, place);
#pragma unroll 1
      for (; turn != end; ++turn) {
        rows.step<kSumsDq>(turn, place), rows.park(parked_qk, parked_values);
      }
      rows.unpark(parked_qk, parked_values);
      rows.own_qk.let_go(a.schedule.members == 0), rows.own_vo.let_go(a.schedule.members == 0);
      if (kSumsDq) {
        QueryShare d_query;
        rows.start_d_query(d_query, turn - 1);
        mma_wait<0>();
        shared.tasks.release(round);
        rows.add_d_query(d_query, turn - 1, place);
        if (kUsesSemaphore) shared.handovers[warp / 4].wait_until_free(turn);
      }
    }
    if (kFreesRowsEarly && !(kSumsDq && task.steps > 0)) shared.tasks.release(round);
    rows.store(shared.staging);
    if (!kFreesRowsEarly) wait_until_stores_have_read(), shared.tasks.release(round);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    flash_backward(const __grid_constant__ BackwardArguments a) {
  run_block<Shared>(a);
}
